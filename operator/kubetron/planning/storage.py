"""How much of the volume a run needs."""

from math import ceil

from kubetron.huggingface.hub import is_path
from kubetron.planning.parameters import adapter_parameters, stored_parameters, total_parameters
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import ONE, thousandths
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.rules.base import Problems

GIB = 2**30
SPARE_BYTES = 10 * GIB  # tokenized data, logs, and the file system's own use
TOKEN_BYTES, LEAST_FETCHED_BYTES, MOST_FETCHED_BYTES = 4, 100 * GIB, 1024 * GIB
ASSUMED_KEPT_WITH_ALL = 20
AWAITING_COPY = 2  # the room in which pruning spares a checkpoint for checkpoint.copyTo


def checkpoint_bytes(recipe: Recipe) -> int:
    """The size of one checkpoint: the weights, with an fp32 copy and Adam's two moments."""
    weight = 4 if recipe.training.precision == "fp32" else 2
    moment = 2 if recipe.optimizer.precision_aware else 4
    return stored_parameters(recipe) * (weight + 4 + 2 * moment)


def with_claim_size(recipe: Recipe, trained: Recipe | None) -> Recipe:
    """Fills in storage.size for a new claim. One that holds steps grows only if an edit needs more room."""
    if recipe.storage.claim_name or recipe.storage.size:
        return recipe
    size = _needed_size(recipe, AWAITING_COPY if recipe.checkpoint.copy_to and not trained else 0)
    if trained and (had := trained.storage.size):
        needs_more = thousandths(size) > max(thousandths(had), thousandths(_needed_size(trained)))
        size = size if needs_more else had
    return with_size(recipe, size)


def with_size(recipe: Recipe, size: str) -> Recipe:
    return recipe.model_copy(update={"storage": recipe.storage.model_copy(update={"size": size})})


def claim_holds_the_checkpoints(recipe: Recipe, run_seconds: float | None) -> Problems:
    """A warning if storage.size is too small for the checkpoints that are kept."""
    size, each = recipe.storage.size, checkpoint_bytes(recipe)
    if size is None:
        return
    other, keeps_all = _other_bytes(recipe), recipe.checkpoint.keep_last == "all"
    room = int(max(0, thousandths(size) / ONE - other) // each)
    if room < (_most_saves(recipe, run_seconds) if keeps_all else _checkpoints_at_once(recipe)):
        need = "all are kept" if keeps_all else f"{_checkpoints_at_once(recipe)} are there during a save"
        beside = f" beside {other / GIB:,.1f} GiB of downloads and exports" if other else ""
        yield Problem(
            "storage.size",
            f"{size} holds {room} checkpoints of {each / GIB:,.1f} GiB{beside}, and {need}",
            "make the claim larger, or lower checkpoint.keepLast or keepBest",
            is_warning=True,
        )


def _other_bytes(recipe: Recipe) -> int:
    """A download or an adapter's base, and two exports: an old one goes only after a new one is whole."""
    origin, export, parameters = recipe.init_from.huggingface, recipe.export, total_parameters(recipe)
    is_download = origin is not None and not is_path(origin)
    download = parameters * recipe.model.traits.published_weight_bytes if is_download else 0
    exported = (export.lora == "adapter" and adapter_parameters(recipe)) or parameters
    width = 4 if "fp32" in (recipe.training.precision, export.precision) else 2
    if recipe.peft.is_on and recipe.init_from.checkpoint:  # any other run's copy goes before its second save
        download = parameters * 4  # the base may be in fp32
    return download if export.format == "none" else download + 2 * exported * width


def _fetched_data_bytes(recipe: Recipe) -> int:
    """The tokens of data at URLs, whose size only the pods can ask for: as many as the run trains on."""
    data, training = recipe.data, recipe.training
    paths = (source.path for sources in (data.sources, *data.lists.values()) for source in sources)
    if not any(map(is_url, (data.blend_file, *paths))):
        return 0
    tokens = training.planned_steps * training.global_batch_size * training.sequence_length
    least = (
        LEAST_FETCHED_BYTES if recipe.resources.on_gpu else 0
    )  # a short run may read part of a large corpus
    return min(max(least, tokens * TOKEN_BYTES), MOST_FETCHED_BYTES)


def _checkpoints_at_once(recipe: Recipe) -> int:
    """Those kept and one more, since an old one goes only after a new one is whole."""
    kept = recipe.checkpoint.keep_last
    if kept == 1 and not recipe.recovery.ignores_divergence:
        kept = 2  # the last healthy one, while the loss is high
    return (ASSUMED_KEPT_WITH_ALL if kept == "all" else kept + recipe.checkpoint.keep_best) + 1


def _needed_size(recipe: Recipe, further: int = 0) -> str:
    checkpoints = checkpoint_bytes(recipe) * (_checkpoints_at_once(recipe) + further)
    return f"{ceil((checkpoints + _other_bytes(recipe) + _fetched_data_bytes(recipe) + SPARE_BYTES) / GIB)}Gi"


def _most_saves(recipe: Recipe, run_seconds: float | None) -> int:
    steps, checkpoint = recipe.training.planned_steps, recipe.checkpoint
    if not steps:  # they follow from epochs
        return ASSUMED_KEPT_WITH_ALL
    by_steps = ceil(steps / (checkpoint.every_steps or steps))
    if not checkpoint.every_minutes:
        return by_steps
    if run_seconds is None:  # on the CPU, no one knows how long a step takes
        return steps
    return int(min(steps, by_steps + run_seconds / 60 / checkpoint.every_minutes))
