"""Which micro-batches a pipeline rank holds at once, under Megatron's two schedules."""

from collections.abc import Iterator

from kubetron.parallelism.grid import microbatches
from kubetron.recipe.schema.spec import Recipe


def in_flight(recipe: Recipe, rank: int) -> Iterator[tuple[list[int], int]]:
    """As each backward pass starts: how many micro-batches each chunk holds, and whose pass it is.

    It ends once the pattern has repeated.
    """
    ranks, chunks = recipe.parallelism.pipeline, recipe.parallelism.virtual_pipeline
    count = microbatches(recipe)
    if chunks == 1:
        yield [min(ranks - rank, count)], 0
        return
    group = recipe.megatron.transformer.get("microbatch_group_size_per_vp_stage", ranks)
    warm_up = 2 * (ranks - rank - 1) + (chunks - 1) * group
    groups = range(0, min(count, warm_up // chunks + 3 * group), group)
    order = [chunk for first in groups for chunk in range(chunks) for _ in range(min(group, count - first))]
    held = [order[:warm_up].count(chunk) for chunk in range(chunks)]
    for done, mirrored in enumerate(order[: chunks * group]):
        if warm_up + done < len(order):
            held[order[warm_up + done]] += 1
        yield list(held), chunks - 1 - mirrored
        held[chunks - 1 - mirrored] -= 1
