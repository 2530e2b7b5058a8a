"""`initFrom.huggingface`: finds the weights, and refuses those of another model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kubetron.huggingface.architectures import bert
from kubetron.huggingface.config import ConfigError, parse, read_architecture
from kubetron.huggingface.hub import RefusedError, Repository
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import hub
from kubetron_trainer.huggingface import matching
from kubetron_trainer.huggingface.vocabulary import misread_token
from kubetron_trainer.huggingface.weights import CONFIG, INDEX, SINGLE_FILE, Weights, read_index

type Warn = Callable[[str], None]

MATCH_IT = "match `model` to it (`kubetron new --from-hf` prints it)"


@dataclass(frozen=True)
class Pretrained:
    path: Path
    """A folder that holds all of the weights."""


def fetch_weights(repository: Repository) -> Pretrained:
    if SINGLE_FILE not in repository.files and INDEX not in repository.files:
        raise RefusedError(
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
        raise RefusedError(
            f"the {CONFIG} of {repository.name} {error}; check that it is the right model"
        ) from None
    if found := matching.config_differences(theirs, recipe):
        _object(f"{repository.name} is another model: {', '.join(found)}", recipe, warn)


def check_weights(pretrained: Pretrained, recipe: Recipe, warn: Warn) -> None:
    weights = Weights(pretrained.path)
    shapes = weights.shapes()
    unmatched = matching.unmatched(recipe.model, shapes)
    absent_heads = {name for name in unmatched if name.startswith(bert.HEADS) and name not in shapes}
    found = [reason for name, reason in unmatched.items() if name not in absent_heads]
    found += matching.surplus(recipe.model, weights, shapes)
    if found:
        _object(f"the weights in {pretrained.path} do not fit: {matching.listed(found)}", recipe, warn)
    if unmatched and recipe.peft.is_on:
        raise RefusedError(
            f"{matching.listed(list(unmatched.values()))}, and LoRA would leave that random; "
            "match `model` to the weights, or set peft.method to none"
        )
    if unmatched:
        warn(f"initFrom: {len(unmatched)} weights start afresh: {matching.listed(list(unmatched))}")


def check_tokenizer(folder: Path, recipe: Recipe, warn: Warn) -> None:
    """`folder` has the model's own. Under other ids its weights would train without an error, and badly."""
    chosen, name = recipe.data.tokenizer, recipe.init_from.huggingface
    if chosen.path != name and (token := misread_token(folder, chosen)):
        message = f"{name} has another vocabulary than data.tokenizer, as its token {token!r} shows"
        _object(message, recipe, warn, "remove data.tokenizer")


def _object(message: str, recipe: Recipe, warn: Warn, fix: str = MATCH_IT) -> None:
    if recipe.init_from.strict:
        raise RefusedError(f"{message}; {fix}, or set initFrom.strict to false")
    warn(f"initFrom: {message}")
