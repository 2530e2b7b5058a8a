"""The format `mock`: made-up tokens. They need no index, so a run of any length starts at once."""

from kubetron.recipe.schema.data import SPLITS
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data.builder import FamilyDatasets
from kubetron_trainer.data.tokenizer import local_tokenizer_for
from kubetron_trainer.data.types import Splits, dataset_options


def open_splits(ctx: WorkerContext, family: FamilyDatasets, on_rank_0: OnRankZero) -> Splits:
    """Makes the splits on each rank, which need not wait for any other."""
    if ctx.rank == 0:
        local_tokenizer_for(ctx.recipe)  # a trial of a layout should also find a tokenizer that is too large
    return build_splits(ctx.recipe, family)


def build_splits(recipe: Recipe, family: FamilyDatasets) -> Splits:
    seed, length = recipe.training.seed, recipe.training.sequence_length
    train, validation, test = (family.mock(recipe, seeds.derive(seed, split)) for split in SPLITS)
    order, options = f"mock-{seed}-{length}", [float(value) for value in dataset_options(recipe).values()]
    return Splits(
        train=train,
        validation=validation,
        test=test if recipe.evaluation.test_batches else None,
        order=order,
        validation_order=f"{order}-{options}" if recipe.evaluation.every_steps else "",
    )
