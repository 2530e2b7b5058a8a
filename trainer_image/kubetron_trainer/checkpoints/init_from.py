"""`initFrom`: a run's first weights, from Hugging Face's files or from another run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.recipe.schema.data import Data
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.checkpoints import other_run
from kubetron_trainer.checkpoints.model_state import base_layout, model_shards
from kubetron_trainer.checkpoints.optimizer_state import optimizer_shards
from kubetron_trainer.contract import Assignment, Link, OnRankZero, TrainingError
from kubetron_trainer.huggingface import loading, pin, pretrained
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn
from kubetron_trainer.huggingface.weights import Weights
from kubetron_trainer.storage import fence
from kubetron_trainer.storage.checkpoint_store import Checkpoint

type Base = Checkpoint | Pretrained

FIELD = "initFrom.huggingface"


def settle(assignment: Assignment, link: Link, on_rank_0: OnRankZero, own: Checkpoint | None) -> Assignment:
    """Pins the model that a run begins from, and gives the recipe its tokenizer. All ranks call it."""
    data = on_rank_0(partial(_pin, assignment, link, own))
    return replace(assignment, recipe=assignment.recipe.model_copy(update={"data": data}))


def _pin(assignment: Assignment, link: Link, own: Checkpoint | None) -> Data:
    recipe, folder = assignment.recipe, assignment.folder
    with hub.blaming(FIELD):
        if own is None and recipe.init_from.huggingface:
            repository = pin.repository_of(recipe.init_from, folder)
            pretrained.check_config(repository, recipe, link.warn)
            fence.ensure_newest(folder, assignment.generation)
            pin.write(folder, recipe.init_from, repository)
            pretrained.check_tokenizer(folder / pin.FOLDER, recipe, link.warn)
        elif own is None:
            other = recipe.init_from.checkpoint
            pin.inherit(folder, hub.root_for(folder) / other if other else None)
        return pin.with_its_tokenizer(recipe, folder).data


def pick(assignment: Assignment, link: Link, own: Checkpoint | None) -> Base | None:
    """What to load before the run's own checkpoint, or in its place. Only rank 0 may call it."""
    recipe = assignment.recipe
    if own and not recipe.peft.is_on:
        return None
    base = find(recipe, assignment.folder, own)
    if isinstance(base, Pretrained):
        with hub.blaming(FIELD):
            pretrained.check_weights(base, recipe, link.warn)
    elif base:
        other_run.check(base, recipe)
    return base


def find(recipe: Recipe, run_folder: Path, own: Checkpoint | None) -> Base | None:
    origin = recipe.init_from
    if origin.huggingface:
        with hub.blaming(FIELD):
            return pretrained.fetch_weights(pin.repository_of(origin, run_folder))
    if origin.checkpoint:
        step = origin.step or (own.marker.position.base_step if own else 0)
        return other_run.find(origin.checkpoint, step, run_folder)
    return None


def load_weights(
    base: Base, recipe: Recipe, chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer, warn: Warn
) -> None:
    if isinstance(base, Pretrained):
        held = base_layout(chunks)
        shards = [*model_shards(chunks, held), *optimizer_shards(optimizer, held)]
        with hub.blaming(FIELD):
            loading.fill(shards, recipe.model, Weights(base.path))
        return
    leftovers = other_run.load_weights(base, chunks, optimizer)
    if not recipe.init_from.strict:
        leftovers = leftovers.of_all_stages()
        if unused := leftovers.unused:
            names = leftovers.named(unused)
            warn(f"initFrom: {len(unused)} weights in {base.path} have no place in this model: {names}")
    if unmatched := leftovers.unmatched:
        message = f"initFrom: {len(unmatched)} weights have no match in {base.path}"
        if recipe.peft.is_on:
            raise TrainingError(
                Cause.BAD_CONFIGURATION,
                f"{message}, and LoRA would leave them random: {leftovers.named(unmatched)}; "
                "match `model` to them, or set peft.method to none",
            )
        warn(f"{message} and start afresh: {leftovers.named(unmatched)}")
