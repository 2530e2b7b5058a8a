"""Holds a run to the tokens that its weights were trained on: their vocabulary, and those around a document.

Under other ids the weights would train without an error, and badly.
"""

from kubetron.recipe.schema.data import FORMAT_TRAITS
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.checkpoints.init_from import find_base
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.tokenizer import load_tokenizer, with_documents
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.huggingface.pretrained import Warn, check_prepared_vocabulary
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.history import trained_spec


def check_tokenizer(ctx: WorkerContext, resumed: CommittedCheckpoint | None, warn: Warn) -> Recipe:
    """Checks the tokenizer before anything is tokenized, and gives the recipe its weights' documents.

    Only rank 0 may call it.
    """
    recipe, traits = ctx.recipe, ctx.recipe.data.traits
    if traits.is_tokenized or not traits.has_sources:
        return recipe
    source = _checked_source(ctx, resumed, "", warn)
    return with_trained_documents(recipe, source) if source else recipe


def check_prepared(ctx: WorkerContext, resumed: CommittedCheckpoint | None, of_data: str, warn: Warn) -> None:
    """Checks the vocabulary of data that was tokenized before the run. Only rank 0 may call it."""
    recipe = ctx.recipe
    if not recipe.data.traits.is_tokenized:
        return
    _checked_source(ctx, resumed, of_data, warn)
    # A tokenizer that the recipe names has been compared with both.
    if of_data and recipe.init_from.huggingface and recipe.data.tokenizer.type == "none" and not resumed:
        with hub.wrap_errors("initFrom.huggingface"):
            check_prepared_vocabulary(ctx.run_dir.origin, recipe, of_data, warn)


def _checked_source(
    ctx: WorkerContext, resumed: CommittedCheckpoint | None, of_data: str, warn: Warn
) -> CommittedCheckpoint | None:
    """The checkpoint that the run begins with, if there is one and it has the same vocabulary."""
    recipe = ctx.recipe
    source = resumed or (
        recipe.init_from.checkpoint and find_base(recipe, ctx.run_dir, None, with_tensors=False)
    )
    if not isinstance(source, CommittedCheckpoint):
        return None
    if has_same_vocabulary(source, recipe, of_data, is_own=bool(resumed)):
        return source
    subject = "the prepared data" if recipe.data.tokenizer.type == "none" else "data.tokenizer"
    message = f"{subject} has another vocabulary than {source.path} was trained with"
    if resumed:
        raise TrainingError(Cause.FOLDER_MISMATCH, f"{message}; restore it")
    if recipe.init_from.strict:
        fix = "use that run's tokenizer, or set initFrom.strict to false"
        raise TrainingError(Cause.FOLDER_MISMATCH, f"{message}; {fix}")
    warn(f"initFrom: {message}")
    return None


def has_same_vocabulary(
    checkpoint: CommittedCheckpoint, recipe: Recipe, of_data: str, *, is_own: bool
) -> bool:
    """Whether the checkpoint's ids mean the same under the recipe's tokenizer, as far as that is known.

    `of_data` is what prepared files record, and stands in for a tokenizer that the recipe lacks. A later
    stage may add tokens. The checkpoint's own run may not, unless it is of release 0.1.0, which missed the
    tokens that tokenizer_config.json adds.
    """
    state, data = checkpoint.state, recipe.data
    if state.vocabulary in ("", of_data) or not data.traits.has_sources:
        return True
    if data.tokenizer.type == "none":
        return not of_data
    tokenizer = load_tokenizer(data.tokenizer)
    if is_own and state.documents is not None and not data.traits.is_tokenized:
        return tokenizer.vocabulary() == state.vocabulary
    return tokenizer.covers(state.vocabulary)


def with_trained_documents(recipe: Recipe, checkpoint: CommittedCheckpoint) -> Recipe:
    """The recipe with the checkpoint's documentStart and documentEnd, where it has not chosen its own."""
    data, trained = recipe.data, checkpoint.state.documents
    if trained is None:
        was_text = FORMAT_TRAITS[trained_spec(checkpoint)["data"]["format"]].is_text
        trained = {"documentStart": "none", "documentEnd": "eos"} if was_text else {}
    if data.is_sft:  # whose answers end in the token at which a server stops
        trained = {name: token for name, token in trained.items() if name != "documentEnd"}
    return with_documents(recipe, trained)
