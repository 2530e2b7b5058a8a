"""The loss on held-out samples."""

import time
from collections.abc import Callable, Iterator

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.loader import Batches, MicroBatch
from kubetron_trainer.data.types import Samples
from kubetron_trainer.distributed import Tally, World
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.measures import agree_on_loss

BRIEF_SECONDS = 10  # an evaluation that takes no longer is finished, whatever is asked


class CutShortError(Exception):
    """Raised on all ranks at once."""


def evaluate(
    recipe: Recipe,
    world: World,
    engine: Engine,
    samples: Samples,
    count: int,
    is_asked_to_stop: Callable[[], bool] | None,
) -> float:
    size, began = recipe.training.global_batch_size, time.monotonic()
    batches = Batches(samples, recipe, world.device)
    is_cut_short = False

    def until_asked_to_stop() -> Iterator[list[MicroBatch]]:
        nonlocal is_cut_short
        for index in range(count):
            if is_asked_to_stop and index:
                is_asked = time.monotonic() - began >= BRIEF_SECONDS and is_asked_to_stop()
                if is_cut_short := world.sum(Tally(stop_requests=is_asked)).stop_requests > 0:
                    return
            yield batches.starting_at(index * size)

    mine = engine.evaluate(until_asked_to_stop())
    if is_cut_short:
        raise CutShortError
    return agree_on_loss(world, mine)
