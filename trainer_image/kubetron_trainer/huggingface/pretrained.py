"""`initFrom.huggingface`: fetches a model's weights, and checks it against the recipe.

Its config, its tokenizer and its tensors are each checked. Under `initFrom.strict` a difference is refused,
and otherwise it is a warning.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers

from kubetron.huggingface.architectures.registry import architecture_for
from kubetron.huggingface.comparison import has_shorter_reach, rope_as_yaml, rope_changes
from kubetron.huggingface.config import ConfigError, parse_config, read_config
from kubetron.huggingface.hub import HubRefusedError, Repository
from kubetron.recipe.schema import data
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import hub
from kubetron_trainer.data.readers.remote import RemoteFiles
from kubetron_trainer.data.tokenizer import TextTokenizer, load_tokenizer
from kubetron_trainer.data.tokenizer.files import with_files_here
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.huggingface.weights import (
    CONFIG,
    INDEX,
    SINGLE_FILE,
    SafetensorsReader,
    config_differences,
    grown_vocabularies,
    read_index,
    surplus_tensors,
    unfilled_tensors,
)
from kubetron_trainer.storage.run_dir import RunDir

TOKENIZER_JSON = "tokenizer.json"

_VOCAB_TXT = "vocab.txt"
_MATCH_THE_MODEL = "match `model` to it (`kubetron new --from-hf` prints it)"

type Warn = Callable[[str], None]


@dataclass(frozen=True)
class Pretrained:
    """A model from Hugging Face, all of whose weights are in a folder."""

    path: Path


def fetch_weights(repository: Repository) -> Pretrained:
    """Downloads the safetensors that are not on the disk yet."""
    if SINGLE_FILE not in repository.files and INDEX not in repository.files:
        raise HubRefusedError(
            f"{repository.name} has neither {SINGLE_FILE} nor its index; give a whole model and no adapter, "
            "and convert any other format with transformers' save_pretrained"
        )
    names = [SINGLE_FILE] if SINGLE_FILE in repository.files else read_index(repository.fetch(INDEX)).values()
    hub.fetch_all(repository, names)
    return Pretrained(repository.fetch(CONFIG).parent)


def check_config(repository: Repository, recipe: Recipe, warn: Warn) -> None:
    """Compares the config with `model`, which needs no weights. No shape would show another rope."""
    try:
        theirs = read_config(parse_config(repository.fetch(CONFIG).read_bytes()))
    except ConfigError as error:
        raise HubRefusedError(
            f"the {CONFIG} of {repository.name} {error}; check that it is the right model"
        ) from None
    with_our_rope = replace(theirs, model=theirs.model.model_copy(update={"rope": recipe.model.rope}))
    if config_differences(with_our_rope, recipe):
        found = ", ".join(config_differences(theirs, recipe))
        _refuse_or_warn(f"{repository.name} is another model: {found}", recipe, warn)
    else:
        check_rope(repository.name, theirs.model, recipe, warn)


def check_rope(source: str, theirs: Model, recipe: Recipe, warn: Warn) -> None:
    """Names any change of `rope` from that of the weights in `source`. `strict` refuses a shorter reach."""
    has_rope = not (theirs.traits.has_learned_positions or recipe.model.traits.has_learned_positions)
    if not has_rope or not (changes := ", ".join(rope_changes(theirs, recipe.model))):
        return
    if has_shorter_reach(theirs.rope, recipe.model.rope):
        message = f"{source} was trained for a longer context than model.rope reaches: {changes}"
        _refuse_or_warn(message, recipe, warn, f"set model.rope to {rope_as_yaml(theirs.rope)}")
    else:
        warn(f"initFrom: model.rope is not that of {source}, and reaches no less far: {changes}")


def describe_new_tokens(kept: int, model: Model) -> str:
    """Says what becomes of the embedding and the output layer, where `model` has more tokens than `kept`."""
    return (
        f"initFrom: the first {kept} tokens keep their rows in the embedding and the output layer; "
        f"the {model.vocab_size - kept} that model.vocabSize adds get random rows, drawn with model.initStd"
    )


def check_weights(pretrained: Pretrained, recipe: Recipe, warn: Warn) -> None:
    """Compares the names and shapes of the model's tensors with those that the recipe's `model` has."""
    architecture = architecture_for(recipe.model)
    reader = SafetensorsReader(pretrained.path, architecture)
    shapes = reader.shapes()
    unfilled = unfilled_tensors(recipe.model, shapes)
    found = [
        reason
        for name, reason in unfilled.items()
        if name in shapes or not name.startswith(architecture.optional_prefixes)
    ]
    found += surplus_tensors(recipe.model, reader, shapes)
    if found:
        _refuse_or_warn(f"the weights in {pretrained.path} do not fit: {abridged(found)}", recipe, warn)
    if unfilled and recipe.peft.is_on:
        raise HubRefusedError(
            f"{abridged(list(unfilled.values()))}, and LoRA would leave that random; "
            "match `model` to the weights, or set peft.method to none"
        )
    if grown := grown_vocabularies(recipe.model, shapes):
        warn(describe_new_tokens(min(grown.values()), recipe.model))
    if fresh := [name for name in unfilled if name not in grown]:
        warn(f"initFrom: {len(fresh)} weights start afresh: {abridged(fresh)}")


def check_tokenizer(folder: Path, recipe: Recipe, warn: Warn) -> None:
    """Compares `data.tokenizer` with the model's own, which is in `folder`, a run's `origin/`.

    Under other token ids the weights would train without an error, and badly.
    """
    chosen, name = recipe.data.tokenizer, recipe.init_from.huggingface
    if chosen.type == "none" or chosen.path == name or not (theirs := _own_tokenizer(folder, recipe)):
        return
    chosen = with_files_here(chosen, RemoteFiles.of_run(RunDir(folder.parent), recipe), "data.tokenizer.path")
    if token := _mismatched_token(theirs, load_tokenizer(chosen)):
        message = f"{name} has another vocabulary than data.tokenizer, as its token {token!r} shows"
        _refuse_or_warn(message, recipe, warn, "remove data.tokenizer")


def check_prepared_vocabulary(folder: Path, recipe: Recipe, vocabulary: str, warn: Warn) -> None:
    """Like `check_tokenizer`, for a recipe that has none, and whose files record that `vocabulary`."""
    if (theirs := _own_tokenizer(folder, recipe)) and not theirs.covers(vocabulary):
        message = f"{recipe.init_from.huggingface} has another vocabulary than the data was prepared with"
        _refuse_or_warn(message, recipe, warn, "prepare it with the model's tokenizer")


def add_vocab_txt(folder: Path) -> None:
    """Writes a WordPiece tokenizer's vocab.txt, which the `wordpiece` type reads and transformers 5 omits."""
    tokenizer = None if (folder / _VOCAB_TXT).exists() else _tokenizer_in(folder)
    if tokenizer and isinstance(tokenizer.model, tokenizers.models.WordPiece):
        tokenizer.model.save(str(folder), None)


def abridged(items: Sequence[str], limit: int = 6) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def _refuse_or_warn(message: str, recipe: Recipe, warn: Warn, fix: str = _MATCH_THE_MODEL) -> None:
    if recipe.init_from.strict:
        raise HubRefusedError(f"{message}; {fix}, or set initFrom.strict to false")
    warn(f"initFrom: {message}")


def _mismatched_token(theirs: TextTokenizer, ours: TextTokenizer) -> str | None:
    """A token of `theirs` that has another id in `ours`. An instruct model may rename the added ones."""
    assert theirs.backend
    if ours.backend is None:
        return theirs.backend.id_to_token(
            ours.size
        )  # bytes have no spelling to compare, and no token this high
    ids, added = ours.backend.get_vocab(), theirs.backend.get_added_tokens_decoder()
    mismatched = [
        token
        for token, number in theirs.backend.get_vocab().items()
        if ids.get(token, number if number in added else None) != number
    ]
    return min(mismatched, default=None)


def _own_tokenizer(folder: Path, recipe: Recipe) -> TextTokenizer | None:
    """The tokenizer that came with the weights, if they have one that can be loaded."""
    chosen = data.Tokenizer(type=recipe.model.traits.tokenizer_type, path=str(folder.absolute()))
    try:
        return load_tokenizer(chosen)
    except TrainingError:
        return None


def _tokenizer_in(folder: Path) -> tokenizers.Tokenizer | None:
    try:
        return tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_JSON))
    except Exception:  # which is all that the library raises; a run that needs the file will say so
        return None
