"""A run's `origin/`: the commit that it began from, with a copy of that model's config and tokenizer.

So a branch that moves changes no run, and a restart or an export asks the hub for nothing.
"""

import shutil

from kubetron.huggingface.hub import HubRefusedError, Repository, open_repository
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.finetune import InitFrom
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import VersionedRecord
from kubetron_trainer import hub
from kubetron_trainer.huggingface.pretrained import add_vocab_txt
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

MARKER = "kubetron.json"
GENERATION_CONFIG = "generation_config.json"
COPIED = ("config.json", GENERATION_CONFIG, *hub.TOKENIZER_FILES)


class PinnedRevision(VersionedRecord):
    name: str
    """As the recipe spelled it."""
    revision: str | None
    commit: str | None
    files: list[str]
    """All that the commit has."""


def read(run_dir: RunDir) -> PinnedRevision | None:
    path = run_dir.origin / MARKER
    try:
        return read_record(PinnedRevision, path)
    except FileNotFoundError:
        return None
    except DamagedRecordError:
        raise HubRefusedError(f"{path} is damaged; restore it, or move {path.parent} away") from None
    except NewerRecordError as error:
        raise HubRefusedError(f"{error}; use a newer trainer") from None


def repository_of(origin: InitFrom, run_dir: RunDir) -> Repository:
    """At the run's own commit, unless the recipe now names another model."""
    name, cache, pin = origin.huggingface or "", hub.cache_for(run_dir), read(run_dir)
    if pin and pin.commit and (pin.name, pin.revision) == (name, origin.revision):
        return Repository(name, frozenset(pin.files), pin.commit, cache)
    return open_repository(name, origin.revision, run_dir.root, cache)


def write(run_dir: RunDir, origin: InitFrom, repository: Repository) -> None:
    folder = run_dir.origin
    if any(folder.glob("*.safetensors")):
        raise HubRefusedError(f"{folder} is for the run's own use, and holds a model; move that elsewhere")
    sources = [repository.fetch(name) for name in COPIED if name in repository.files]
    remove(run_dir)
    folder.mkdir(exist_ok=True)
    for source in sources:
        atomic.sync(shutil.copyfile(source, folder / source.name))
    add_vocab_txt(folder)
    pin = PinnedRevision(
        name=origin.huggingface or "",
        revision=origin.revision,
        commit=repository.commit,
        files=sorted(repository.files),
    )
    atomic.write_atomically(folder / MARKER, pin.model_dump_json(indent=1))


def inherit(run_dir: RunDir, other_run: RunDir | None) -> None:
    """A later stage keeps the first model's context, token ids and tokenizer for its own export."""
    if other_run and other_run.path.resolve() == run_dir.path.resolve():
        return
    if read(run_dir):  # of a start that an edit has replaced before the first save
        remove(run_dir)
    if other_run and read(other_run):
        run_dir.origin.mkdir(exist_ok=True)
        for name in (*COPIED, MARKER):
            if (source := other_run.origin / name).exists():
                atomic.sync(shutil.copyfile(source, run_dir.origin / name))


def remove(run_dir: RunDir) -> None:
    for name in (MARKER, *COPIED):
        (run_dir.origin / name).unlink(missing_ok=True)


def with_its_tokenizer(recipe: Recipe, run_dir: RunDir) -> Recipe:
    """The recipe with the run's own copy, where its tokenizer is that of the pinned model."""
    pin, chosen = read(run_dir), recipe.data.tokenizer
    if pin is None or chosen.path != pin.name:
        return recipe
    if set(pin.files).intersection(hub.TOKENIZER_FILES):
        chosen = chosen.model_copy(update={"path": str(run_dir.absolute().origin)})
    elif recipe.data.format in ("mock", "indexed", "retro"):
        chosen = Tokenizer()  # weights came without one, and none is needed
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"tokenizer": chosen})})
