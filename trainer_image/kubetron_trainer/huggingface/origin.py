"""A run's `origin/`: the commit that it began from, with a copy of that model's config and tokenizer.

So a branch that moves changes no run, and a restart or an export asks the hub for nothing.
"""

import shutil
from pathlib import Path

from pydantic import ValidationError

from kubetron.huggingface.hub import HubRefusedError, Repository, open_repository
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.finetune import InitFrom
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Record
from kubetron_trainer import hub
from kubetron_trainer.huggingface.pretrained import add_word_list
from kubetron_trainer.storage import atomic

FOLDER, MARKER = "origin", "kubetron.json"
FORMAT_VERSION = 1
GENERATION_CONFIG = "generation_config.json"
COPIED = ("config.json", GENERATION_CONFIG, *hub.TOKENIZER_FILES)


class PinnedRevision(Record):
    format_version: int = FORMAT_VERSION
    name: str
    """As the recipe spelled it."""
    revision: str | None
    commit: str | None
    files: list[str]
    """All that the commit has."""


def read(run_folder: Path) -> PinnedRevision | None:
    path = run_folder / FOLDER / MARKER
    try:
        pin = PinnedRevision.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise HubRefusedError(f"{path} is damaged; restore it, or move {path.parent} away") from None
    if pin.format_version > FORMAT_VERSION:
        raise HubRefusedError(f"{path} was written by a newer Kubetron; use a newer trainer")
    return pin


def repository_of(origin: InitFrom, run_folder: Path) -> Repository:
    """At the run's own commit, unless the recipe now names another model."""
    name, cache, pin = origin.huggingface or "", hub.cache_for(run_folder), read(run_folder)
    if pin and pin.commit and (pin.name, pin.revision) == (name, origin.revision):
        return Repository(name, frozenset(pin.files), pin.commit, cache)
    return open_repository(name, origin.revision, hub.root_for(run_folder), cache)


def write(run_folder: Path, origin: InitFrom, repository: Repository) -> None:
    folder = run_folder / FOLDER
    if any(folder.glob("*.safetensors")):
        raise HubRefusedError(f"{folder} is for the run's own use, and holds a model; move that elsewhere")
    sources = [repository.fetch(name) for name in COPIED if name in repository.files]
    remove(run_folder)
    folder.mkdir(exist_ok=True)
    for source in sources:
        atomic.sync(shutil.copyfile(source, folder / source.name))
    add_word_list(folder)
    pin = PinnedRevision(
        name=origin.huggingface or "",
        revision=origin.revision,
        commit=repository.commit,
        files=sorted(repository.files),
    )
    atomic.write_atomically(folder / MARKER, pin.model_dump_json(indent=1))


def inherit(run_folder: Path, other_run: Path | None) -> None:
    """A later stage keeps the first model's context, token ids and tokenizer for its own export."""
    if other_run and other_run.resolve() == run_folder.resolve():
        return
    if read(run_folder):  # of a start that an edit has replaced before the first save
        remove(run_folder)
    if other_run and read(other_run):
        (run_folder / FOLDER).mkdir(exist_ok=True)
        for name in (*COPIED, MARKER):
            if (source := other_run / FOLDER / name).exists():
                atomic.sync(shutil.copyfile(source, run_folder / FOLDER / name))


def remove(run_folder: Path) -> None:
    for name in (MARKER, *COPIED):
        (run_folder / FOLDER / name).unlink(missing_ok=True)


def with_its_tokenizer(recipe: Recipe, run_folder: Path) -> Recipe:
    """The recipe with the run's own copy, where its tokenizer is that of the pinned model."""
    pin, chosen = read(run_folder), recipe.data.tokenizer
    if pin is None or chosen.path != pin.name:
        return recipe
    if set(pin.files).intersection(hub.TOKENIZER_FILES):
        chosen = chosen.model_copy(update={"path": str(run_folder.absolute() / FOLDER)})
    elif recipe.data.format in ("mock", "indexed", "retro"):
        chosen = Tokenizer()  # weights came without one, and none is needed
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"tokenizer": chosen})})
