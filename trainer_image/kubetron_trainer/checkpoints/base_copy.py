"""A run's `init-from/`: its own copy of the checkpoint that `initFrom.checkpoint` chose. It imports no torch.

The files are hard links where they can be, which take no time, and no room until the other run prunes.
So the other folder bears no trace, nothing there has to be released, and deleting this run frees the room.
An adapter keeps the copy for good, and any other run until it has a healthy checkpoint.
An adapter also keeps a base that is an export of Kubetron's, which the next export there replaces.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from kubetron.recipe.launch import digest
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, VersionedRecord
from kubetron_trainer.checkpoints.index import Archive, CheckpointIndex
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic, history, pins
from kubetron_trainer.storage.checkpoint_store import MARKER, CommittedCheckpoint, remove_files
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

COPY_THREADS = 8
_BLOCK_BYTES = 2**24
_EXPORT_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("config.json", "generation_config.json", MARKER),
)


class BaseCopyMarker(VersionedRecord):
    """The `kubetron.json` in `init-from/`, which is written last."""

    names: list[str]
    """Each value of `initFrom.checkpoint` or `initFrom.huggingface` that has led to these weights."""
    step: int
    """As the recipe asked for it, so 0 stands for whichever was the newest."""
    is_for_adapter: bool
    """Then the optimizer's state may be left out."""


def find(run_dir: RunDir, recipe: Recipe, step: int) -> CommittedCheckpoint | None:
    """The run's copy, if it is whole and of what the recipe names. Step 0 is the one that was chosen."""
    marker = _read_marker(run_dir)
    if marker is None or recipe.init_from.checkpoint not in marker.names:
        return None
    if marker.is_for_adapter and not recipe.peft.is_on:
        return None
    copy = _intact_copy(run_dir)
    return copy if copy and step in (copy.step, marker.step) else None


def find_export(run_dir: RunDir, name: str | None) -> Path | None:
    """An adapter's copy of the export that `initFrom.huggingface` names so."""
    marker, copy = _read_marker(run_dir), run_dir.base.export
    return copy if marker and name in marker.names and (copy / MARKER).exists() else None


def is_replaced(run_dir: RunDir, name: str) -> bool:
    """Whether only the adapter's copy still holds the export that was at `name`."""
    if (copy := find_export(run_dir, name)) is None:
        return False
    with suppress(OSError):
        return (run_dir.root / name / MARKER).read_bytes() != (copy / MARKER).read_bytes()
    return True


def keep(run_dir: RunDir, recipe: Recipe, source: CommittedCheckpoint) -> CommittedCheckpoint:
    """Makes `source` the run's copy, and returns that. Raises FileNotFoundError if it is pruned meanwhile."""
    base = run_dir.base
    path = base.checkpoints.path / source.path.name
    if source.path == path:
        return source
    release(run_dir)
    path.mkdir(parents=True, exist_ok=True)
    marker = (source.path / MARKER).read_text(encoding="utf-8")
    ready = _ready_folder(run_dir, recipe, source)
    _bring(
        recipe, source, [name for name in source.marker.files if not _link(ready / name, path / name)], path
    )
    atomic.sync(path)
    atomic.sync(path.parent)
    atomic.write_atomically(path / MARKER, marker)
    if not source.state.recipe:
        with suppress(TrainingError):  # only `initFrom.strict` needs it, and has refused the source
            earlier = history.RunHistory(earlier_recipe=history.trained_spec(source))
            atomic.write_atomically(base.history, earlier.model_dump_json())
    init_from = recipe.init_from
    names = [init_from.checkpoint or ""]
    _write_marker(run_dir, BaseCopyMarker(names=names, step=init_from.step, is_for_adapter=recipe.peft.is_on))
    shutil.rmtree(ready.parent, ignore_errors=True)
    return CommittedCheckpoint(path, source.marker)


def make_ready(run_dir: RunDir, recipe: Recipe, source: CommittedCheckpoint) -> None:
    """Brings the files into the run's cache, so that `keep` only links them. It needs no generation."""
    if source.path.is_relative_to(run_dir.path):
        return
    ready = _ready_folder(run_dir, recipe, source)
    ready.mkdir(parents=True, exist_ok=True)
    for earlier in {*ready.parent.iterdir()} - {ready}:
        shutil.rmtree(earlier, ignore_errors=True)
    atomic.remove_drafts(ready)
    with suppress(FileNotFoundError):  # it is pruned, or a training pod has taken over
        _bring(recipe, source, [name for name in source.marker.files if not (ready / name).exists()], ready)


def keep_export(run_dir: RunDir, recipe: Recipe, source: Path) -> Path:
    """The folder to read an adapter's base from: the run's copy of `source`, if that is an export."""
    if not (source / MARKER).exists():
        return source
    release(run_dir)
    copy = run_dir.base.export
    copy.mkdir(parents=True, exist_ok=True)
    unlinked = [file for file in _export_files(source) if not _link(file, copy / file.name)]
    with ThreadPoolExecutor(COPY_THREADS) as pool:
        list(pool.map(lambda file: _copy(file, copy / file.name, []), unlinked))
    atomic.sync(copy)
    names = [recipe.init_from.huggingface or ""]
    _write_marker(run_dir, BaseCopyMarker(names=names, step=0, is_for_adapter=True))
    return copy


def keep_proven(run_dir: RunDir, recipe: Recipe, source: CommittedCheckpoint | Path) -> None:
    """Keeps a base whose weights are known to be those that the run's adapter was trained on."""
    marker, init_from = _read_marker(run_dir), recipe.init_from
    name = init_from.checkpoint or init_from.huggingface or ""
    has_copy = _intact_copy(run_dir) if init_from.checkpoint else (run_dir.base.export / MARKER).exists()
    if marker and has_copy:
        if name not in marker.names:
            _write_marker(run_dir, marker.model_copy(update={"names": [*marker.names, name]}))
        return
    with suppress(FileNotFoundError):  # pruned or replaced since it was read
        if isinstance(source, CommittedCheckpoint):
            keep(run_dir, recipe, source)
        else:
            keep_export(run_dir, recipe, source)


def holds_only_weights(checkpoint: Path) -> bool:
    """Whether it is an adapter's copy of its base, which may have holes for the optimizer's state."""
    run_dir = RunDir(checkpoint.parent.parent.parent)
    marker = _read_marker(run_dir) if checkpoint.parent == run_dir.base.checkpoints.path else None
    return marker is not None and marker.is_for_adapter


def release(run_dir: RunDir) -> None:
    """Removes the copy, or what a kill has left of one."""
    base = run_dir.base
    if not (base.checkpoints.path.exists() or base.export.exists()):
        return
    (base.path / MARKER).unlink(missing_ok=True)
    base.history.unlink(missing_ok=True)
    for _, _, path in base.checkpoints.folders():
        (path / MARKER).unlink(missing_ok=True)
        atomic.remove_drafts(path)
        remove_files(path)
    for file in _export_files(base.export):
        file.unlink(missing_ok=True)
    for folder in (base.checkpoints.path, base.export, base.path):
        with suppress(OSError):  # a user's files are there
            folder.rmdir()


@contextmanager
def released_on_refusal(run_dir: RunDir, generation: int) -> Iterator[None]:
    """Has a run that is refused before it has saved choose again, since the cure may be another base."""
    try:
        yield
    except TrainingError as error:
        if error.is_final or error.cause in (Cause.BAD_CONFIGURATION, Cause.FOLDER_MISMATCH):
            with suppress(OSError):
                if not run_dir.checkpoints.folders():
                    run_dir.fence.ensure_newest(generation)
                    release(run_dir)
        raise


def _ready_folder(run_dir: RunDir, recipe: Recipe, source: CommittedCheckpoint) -> Path:
    return run_dir.data_cache / "init-from" / digest([source.marker.to_file(), recipe.peft.is_on])


def _bring(recipe: Recipe, source: CommittedCheckpoint, names: list[str], folder: Path) -> None:
    """Links or copies those of its files. Each appears whole."""
    if not (unlinked := [name for name in names if not _link(source.path / name, folder / name)]):
        return

    def copy(name: str) -> None:
        with atomic.drafting(folder / name) as draft:
            _copy(source.path / name, draft, holes.get(name, []))

    with pins.pinned(source.path), ThreadPoolExecutor(COPY_THREADS) as pool:
        holes = _optimizer_state(source) if recipe.peft.is_on else {}
        list(pool.map(copy, unlinked))


def _intact_copy(run_dir: RunDir) -> CommittedCheckpoint | None:
    return run_dir.checkpoints_of(run_dir.base.path).newest()


def _export_files(folder: Path) -> list[Path]:
    return [file for pattern in _EXPORT_FILES for file in folder.glob(pattern)]


def _link(source: Path, target: Path) -> bool:
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # another mount, another user's file, or a volume without links
        return False
    return True


def _optimizer_state(checkpoint: CommittedCheckpoint) -> dict[str, list[Archive]]:
    archives = defaultdict(list)
    for chunk in CheckpointIndex(checkpoint).chunks():
        if chunk.is_optimizer_state:
            archives[chunk.archive.file].append(chunk.archive)
    return archives


def _copy(source: Path, target: Path, holes: list[Archive]) -> None:
    """Copies a file, as a sparse one with `holes`. The index still holds, and nothing reads them."""
    with source.open("rb") as reader, target.open("xb") as writer:
        size = os.fstat(reader.fileno()).st_size
        for start, length in (*sorted((hole.offset, hole.length) for hole in holes), (size, 0)):
            while block := reader.read(max(0, min(_BLOCK_BYTES, start - reader.tell()))):
                writer.write(block)
            writer.seek(reader.seek(start + length))
        writer.truncate(size)
    atomic.sync(target)


def _read_marker(run_dir: RunDir) -> BaseCopyMarker | None:
    try:
        return read_record(BaseCopyMarker, run_dir.base.path / MARKER)
    except (FileNotFoundError, RecordError):
        return None


def _write_marker(run_dir: RunDir, marker: BaseCopyMarker) -> None:
    atomic.write_atomically(run_dir.base.path / MARKER, marker.model_dump_json(indent=1))
