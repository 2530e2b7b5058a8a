"""`initFrom.huggingface`: finds the weights and the tokenizer, and refuses those of another model.

`initFrom.huggingface`: finds the weights, and refuses those of another model.

The tokenizer that came with a model, beside the one that a recipe asks for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from kubetron.huggingface.architectures import bert
from kubetron.huggingface.config import ConfigError, parse, read_architecture
from kubetron.huggingface.hub import HubRefusedError, Repository
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import hub
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.huggingface import weights as matching
from kubetron_trainer.huggingface.weights import (
    CONFIG,
    INDEX,
    SINGLE_FILE,
    SafetensorsReader,
    config_differences,
    listed,
    read_index,
    surplus,
)

MATCH_IT = "match `model` to it (`kubetron new --from-hf` prints it)"

RULES, WORD_LIST = "tokenizer.json", "vocab.txt"

type Warn = Callable[[str], None]


@dataclass(frozen=True)
class Pretrained:
    path: Path
    """A folder that holds all of the weights."""


def fetch_weights(repository: Repository) -> Pretrained:
    if SINGLE_FILE not in repository.files and INDEX not in repository.files:
        raise HubRefusedError(
            f"{repository.name} has neither {SINGLE_FILE} nor its index; give a whole model and no adapter, "
            "and convert any other format with transformers' save_pretrained"
        )
    names = [SINGLE_FILE] if SINGLE_FILE in repository.files else read_index(repository.fetch(INDEX)).values()
    hub.fetch_all(repository, names)
    return Pretrained(repository.fetch(CONFIG).parent)


def check_config(repository: Repository, recipe: Recipe, warn: Warn) -> None:
    """Shapes would not show another rope or epsilon, and this needs none of the weights."""
    try:
        theirs = read_architecture(parse(repository.fetch(CONFIG).read_bytes()))
    except ConfigError as error:
        raise HubRefusedError(
            f"the {CONFIG} of {repository.name} {error}; check that it is the right model"
        ) from None
    if found := config_differences(theirs, recipe):
        _object(f"{repository.name} is another model: {', '.join(found)}", recipe, warn)


def check_weights(pretrained: Pretrained, recipe: Recipe, warn: Warn) -> None:
    weights = SafetensorsReader(pretrained.path)
    shapes = weights.shapes()
    unmatched = matching.unmatched(recipe.model, shapes)
    absent_heads = {name for name in unmatched if name.startswith(bert.HEADS) and name not in shapes}
    found = [reason for name, reason in unmatched.items() if name not in absent_heads]
    found += surplus(recipe.model, weights, shapes)
    if found:
        _object(f"the weights in {pretrained.path} do not fit: {listed(found)}", recipe, warn)
    if unmatched and recipe.peft.is_on:
        raise HubRefusedError(
            f"{listed(list(unmatched.values()))}, and LoRA would leave that random; "
            "match `model` to the weights, or set peft.method to none"
        )
    if unmatched:
        warn(f"initFrom: {len(unmatched)} weights start afresh: {listed(list(unmatched))}")


def check_tokenizer(folder: Path, recipe: Recipe, warn: Warn) -> None:
    """`folder` has the model's own. Under other ids its weights would train without an error, and badly."""
    chosen, name = recipe.data.tokenizer, recipe.init_from.huggingface
    if chosen.path != name and (token := misread_token(folder, chosen)):
        message = f"{name} has another vocabulary than data.tokenizer, as its token {token!r} shows"
        _object(message, recipe, warn, "remove data.tokenizer")


def _object(message: str, recipe: Recipe, warn: Warn, fix: str = MATCH_IT) -> None:
    if recipe.init_from.strict:
        raise HubRefusedError(f"{message}; {fix}, or set initFrom.strict to false")
    warn(f"initFrom: {message}")


def add_word_list(folder: Path) -> None:
    """The `wordpiece` type reads a file that transformers 5 no longer writes."""
    rules = None if (folder / WORD_LIST).exists() else _rules_in(folder)
    if rules and isinstance(rules.model, tokenizers.models.WordPiece):
        rules.model.save(str(folder), None)


def misread_token(folder: Path, chosen: data.Tokenizer) -> str | None:
    """A token of theirs that has another id in `chosen`. An instruct model may rename the special ones."""
    if chosen.type == "none" or (theirs := _rules_in(folder)) is None:
        return None
    ours, special = load_tokenizer(chosen), theirs.get_added_tokens_decoder()
    if ours.rules is None:
        return theirs.id_to_token(ours.size)  # bytes have no spelling to compare, and no token this high
    ids = ours.rules.get_vocab()
    misread = [
        token
        for token, number in theirs.get_vocab().items()
        if number not in special and ids.get(token) != number
    ]
    return min(misread, default=None)


def _rules_in(folder: Path) -> tokenizers.Tokenizer | None:
    try:
        return tokenizers.Tokenizer.from_file(str(folder / RULES))
    except Exception:  # which is all that the library raises; a run that needs the file will say so
        return None
