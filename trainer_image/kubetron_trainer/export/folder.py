"""The folder that an export goes to.

An export is written in a hidden draft beside it. Once whole, its files take the place of an earlier export's,
which that one's marker lists. A user's files are never moved, except those in the way: one that the user has
edited, or that has the name of a new one, goes to a folder beside them.

`config.json` goes first and comes back last, so that no kill leaves a mix of two exports that would load.
"""

import filecmp
import hashlib
import os
import re
import shutil
from datetime import datetime
from pathlib import Path

from kubetron.recipe.base import Json
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import VersionedRecord
from kubetron_trainer import hub
from kubetron_trainer.export.plan import ExportPlan, refusal
from kubetron_trainer.huggingface.origin import GENERATION_CONFIG
from kubetron_trainer.huggingface.pretrained import Warn
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

MAX_HASHED_BYTES = 64 * 2**20  # a larger file is known by its size and time, and is not read again
_MARKER = "kubetron.json"
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


class ExportMarker(VersionedRecord):
    """An export's `kubetron.json`, which says what it is of."""

    step: int
    saved: datetime
    """When its checkpoint was saved."""
    settings: Json
    files: dict[str, str] | None = None
    """A fingerprint of each file as it was written. Release 0.1.0 listed none."""
    is_whole: bool = True
    """False while one export replaces another."""


def read_marker(target: Path) -> ExportMarker | None:
    """The marker of the export at `target`, or None if nothing is there. Anything else is refused."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return None
    try:
        return read_record(ExportMarker, target / _MARKER)
    except (FileNotFoundError, NotADirectoryError, DamagedRecordError):
        raise refusal(f"{target} is there, and is not an export of Kubetron's; move it away") from None
    except NewerRecordError as error:
        raise refusal(f"{error}; move {target} away, or export elsewhere") from None


def holds(target: Path, plan: ExportPlan) -> bool:
    """Whether this very export is at `target` already, and lacks no file."""
    marker = read_marker(target)
    if marker is None or marker != _marker_for(plan, marker.files):
        return False
    return all((target / name).exists() for name in marker.files or ())


def ensure_replaceable(target: Path, recipe: Recipe, run_dir: RunDir) -> None:
    """Refuses a `target` that is no export, or that holds the base of the run's adapter."""
    read_marker(target)
    base = recipe.init_from.huggingface
    if recipe.peft.is_on and base and (run_dir.root / base).resolve() == target.resolve():
        raise refusal(f"{target} holds the weights that the adapter needs; move them, or export elsewhere")


def draft_for(target: Path, owner: str) -> Path:
    """The hidden folder in which `owner` writes an export for `target`."""
    return target.with_name(f".{target.name}-draft-{owner}")


def remove_drafts(target: Path, owners: str) -> None:
    """Removes the drafts whose owner matches the regular expression `owners`."""
    pattern = re.escape(draft_for(target, "").name) + owners
    for draft in target.parent.iterdir():
        if re.fullmatch(pattern, draft.name):
            shutil.rmtree(draft, ignore_errors=True)


def publish(plan: ExportPlan, target: Path, warn: Warn) -> None:
    """Puts a finished draft at `target`, in place of an earlier export."""
    names = [str(file.relative_to(plan.draft)) for file in sorted(plan.draft.rglob("*")) if file.is_file()]
    marker = _marker_for(plan, {name: _fingerprint(plan.draft / name) for name in names})
    if (earlier := read_marker(target)) is None:
        _write_marker(plan.draft, marker)
        atomic.publish(plan.draft, target.resolve())
        return
    atomic.sync_all(plan.draft)
    if aside := _clear(target, earlier, plan.draft, names):
        listed = ", ".join(path.name for path in aside)
        warn(f"export: files that were edited or in the way are now in {aside[0].parent}: {listed}")
    _write_marker(target, marker.model_copy(update={"is_whole": False}))
    for name in sorted(names, key=lambda name: name in _CONFIGS):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.move(plan.draft / name, target / name)  # a copy, if `target` is on another volume
        atomic.sync(target / name)
    _write_marker(target, marker)
    shutil.rmtree(plan.draft, ignore_errors=True)


def _clear(target: Path, earlier: ExportMarker, draft: Path, names: list[str]) -> list[Path]:
    """Removes the earlier export's files and frees `names`. Returns what it has set aside."""
    ours = _unlisted_files(target) if earlier.files is None else earlier.files
    _write_marker(target, earlier.model_copy(update={"files": ours, "is_whole": False}))
    aside = []
    for name in sorted({*ours, *names}, key=lambda name: (name not in _CONFIGS, name)):
        file = target / name
        if not os.path.lexists(file) or not file.parent.resolve().is_relative_to(target.resolve()):
            continue
        is_plain = file.is_file() and not file.is_symlink()
        is_same = is_plain and name in names and _is_small(file) and filecmp.cmp(file, draft / name, False)
        if is_same or (is_plain and _fingerprint(file) == ours.get(name)):
            file.unlink()
        else:
            aside.append(atomic.set_aside(file, target / f"kept-from-step-{earlier.step}"))
    return aside


def _unlisted_files(target: Path) -> dict[str, str]:
    """The files of an export that lists none, by their names and times. "" matches no fingerprint."""
    written, files = (target / _MARKER).stat().st_mtime_ns, {}
    for file in filter(Path.is_file, target.iterdir()):
        is_older = file.stat().st_mtime_ns <= written
        if _WEIGHTS.fullmatch(file.name):
            files[file.name] = _fingerprint(file) if is_older else ""
        elif is_older and (file.name in (*_CONFIGS, GENERATION_CONFIG) or hub.tokenizer_files([file.name])):
            files[file.name] = ""  # a copy of the folder has new times, and these are small
    return files


def _fingerprint(file: Path) -> str:
    if _is_small(file):
        return f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    return f"{file.stat().st_size} bytes at {int(file.stat().st_mtime)}"


def _is_small(file: Path) -> bool:
    return file.stat().st_size <= MAX_HASHED_BYTES


def _marker_for(plan: ExportPlan, files: dict[str, str] | None) -> ExportMarker:
    checkpoint, settings = plan.checkpoint, plan.recipe.export.to_json()
    return ExportMarker(step=checkpoint.step, saved=checkpoint.marker.time, settings=settings, files=files)


def _write_marker(folder: Path, marker: ExportMarker) -> None:
    atomic.write_atomically(folder / _MARKER, marker.model_dump_json(indent=2) + "\n")
