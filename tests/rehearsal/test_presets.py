"""Every preset and variant at full size, under the torch kernels."""

from functools import cache

import pytest

from kubetron.recipe.schema.spec import Recipe
from tests.rehearsal.results import check_checkpoint, check_communicators, summary
from tests.rehearsal.variants import SPECS, for_torch_kernels
from tests.rehearsal.workers import under_torch
from tests.support.recipes import recipe_of
from tests.training.harness import in_worker

pytestmark = pytest.mark.long


@cache
def rehearsed(dump):
    """Variants that differ only under Transformer Engine are rehearsed once."""
    return in_worker(under_torch, Recipe.model_validate_json(dump))


@pytest.mark.parametrize("name", SPECS)
def test_a_preset_passes_the_rehearsal(name):
    recipe = for_torch_kernels(recipe_of(SPECS[name]))
    rehearsal = rehearsed(recipe.model_dump_json(by_alias=True, exclude={"preset", "variant"}))
    print(f"{name}: {summary(rehearsal)}")

    check_checkpoint(rehearsal.checkpoint)
    check_communicators(recipe, rehearsal.traces)
