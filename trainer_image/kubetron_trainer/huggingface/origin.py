"""A run's `origin/`: the commit that it began from, with a copy of that model's config and tokenizer.

So a branch that moves changes no run, and a restart or an export asks the hub for nothing.
"""

import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kubetron.huggingface.hub import HubRefusedError, Repository, open_repository
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.finetune import InitFrom
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.report import VersionedRecord
from kubetron_trainer import hub
from kubetron_trainer.data.readers.remote import RemoteFiles, naming
from kubetron_trainer.data.tokenizer.files import with_files_here
from kubetron_trainer.huggingface.pretrained import add_vocab_txt
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

_MARKER = "kubetron.json"
GENERATION_CONFIG = "generation_config.json"


class PinnedRevision(VersionedRecord):
    """The `kubetron.json` in `origin/`, which says what `initFrom.huggingface` resolved to."""

    name: str
    """As the recipe spelled it."""
    revision: str | None
    commit: str | None
    files: list[str]
    """All that the commit has."""


def read_revision(run_dir: RunDir) -> PinnedRevision | None:
    """What the run began from, or None if that was no model of Hugging Face's."""
    path = run_dir.origin / _MARKER
    try:
        return read_record(PinnedRevision, path)
    except FileNotFoundError:
        return None
    except DamagedRecordError:
        raise HubRefusedError(f"{path} is damaged; restore it, or move {path.parent} away") from None
    except NewerRecordError as error:
        raise HubRefusedError(f"{error}; use a newer trainer") from None


@dataclass(frozen=True, kw_only=True)
class _StoredRepository(Repository):
    """A model's folder in an object store, whose `name` is its URL."""

    remote: RemoteFiles = field(compare=False)

    def fetch(self, file: str) -> Path:
        super().fetch(file)  # which refuses one that is not there
        # The marker of an export comes too, so that an adapter keeps its base as it does from a volume.
        with naming("initFrom.huggingface"):
            return self.remote.files_in(self.name, {file, _MARKER}) / file


def repository_of(recipe: Recipe, run_dir: RunDir) -> Repository:
    """The model to start from: at the run's pinned commit, unless the recipe names another model."""
    name, revision = recipe.init_from.huggingface or "", recipe.init_from.revision
    if is_url(name):
        remote = RemoteFiles.of_run(run_dir, recipe)
        with naming("initFrom.huggingface"):
            return _StoredRepository(name, frozenset(remote.names_in(name)), remote=remote)
    cache, pinned = hub.cache_for(run_dir), read_revision(run_dir)
    if pinned and pinned.commit and (pinned.name, pinned.revision) == (name, revision):
        return hub.PatientRepository(name, frozenset(pinned.files), pinned.commit, cache)
    found = hub.patiently(partial(open_repository, name, revision, run_dir.root, cache))
    return hub.PatientRepository(found.name, found.files, found.commit, found.cache)


def record(run_dir: RunDir, init_from: InitFrom, repository: Repository) -> None:
    """Fills `origin/` from `repository`. Its marker comes last."""
    folder = run_dir.origin
    if any(folder.glob("*.safetensors")):
        raise HubRefusedError(f"{folder} is for the run's own use, and holds a model; move that elsewhere")
    sources = {name: repository.fetch(name) for name in _copied(repository.files)}
    _remove(run_dir)
    folder.mkdir(exist_ok=True)
    for name, source in sources.items():
        _copy(source, folder / name)
    add_vocab_txt(folder)
    pinned = PinnedRevision(
        name=init_from.huggingface or "",
        revision=init_from.revision,
        commit=repository.commit,
        files=sorted(repository.files),
    )
    atomic.write_atomically(folder / _MARKER, pinned.model_dump_json(indent=1))


def inherit(run_dir: RunDir, other_run: RunDir | None) -> None:
    """Makes `origin/` a copy of that of the run which this one starts from, or empties it if there is none.

    So a later stage keeps the first model's context, token ids and tokenizer for its own export.
    """
    if other_run and other_run.path.resolve() == run_dir.path.resolve():
        return
    inherits = other_run and read_revision(other_run)
    if inherits or read_revision(run_dir):  # of a start that an edit has replaced before the first save
        _remove(run_dir)
    if other_run and inherits:
        run_dir.origin.mkdir(exist_ok=True)
        for name in (*_copied(Repository.in_folder(other_run.origin).files), _MARKER):
            _copy(other_run.origin / name, run_dir.origin / name)


def with_origin_tokenizer(recipe: Recipe, run_dir: RunDir) -> Recipe:
    """The recipe with the tokenizer's copy in `origin/`, if it names that of the pinned model.

    Any other that is in an object store is downloaded.
    """
    pinned, chosen = read_revision(run_dir), recipe.data.tokenizer
    if pinned is None or chosen.path != pinned.name:
        chosen = with_files_here(chosen, RemoteFiles.of_run(run_dir, recipe), "data.tokenizer.path")
    elif hub.tokenizer_files(pinned.files):
        chosen = chosen.model_copy(update={"path": str(run_dir.absolute().origin)})
    elif recipe.data.format in ("mock", "indexed", "retro"):
        chosen = Tokenizer()  # weights came without one, and none is needed
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"tokenizer": chosen})})


def _copied(files: frozenset[str]) -> list[str]:
    return [*files & {"config.json", GENERATION_CONFIG}, *hub.tokenizer_files(files)]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    atomic.sync(shutil.copyfile(source, target))


def _remove(run_dir: RunDir) -> None:
    """Frees the names of the copies. A file that the marker does not account for may be a user's."""
    folder, pinned = run_dir.origin, read_revision(run_dir)
    if not folder.exists():
        return
    ours = {*_copied(frozenset(pinned.files)), "vocab.txt"} if pinned else set()
    (folder / _MARKER).unlink(missing_ok=True)
    for name in _copied(Repository.in_folder(folder).files):
        if name in ours:
            (folder / name).unlink()
        else:
            atomic.set_aside(folder / name, folder / "kept")
