"""Which layers each pipeline stage holds.

A stage is a string in the letters of Megatron's layouts: `E` the embedding, `t` a layer, `m` a
multi-token prediction layer, `L` the loss. Stage i is chunk i // PP of pipeline rank i % PP.
"""

from functools import lru_cache
from itertools import accumulate, pairwise

from kubetron.recipe import layout_string
from kubetron.recipe.schema.spec import Recipe


def model_parts(recipe: Recipe) -> str:
    return "E" + "t" * recipe.model.layers + "m" * recipe.model.mtp.layers + "L"


def stages(recipe: Recipe) -> list[str]:
    sizes = recipe.parallelism
    return list(_stages(sizes.pipeline_layout, model_parts(recipe), sizes.pipeline, sizes.virtual_pipeline))


@lru_cache(maxsize=512)  # the search for a layout asks for each split many times
def _stages(layout: str, parts: str, ranks: int, chunks: int) -> list[str]:
    return balanced_stages(parts, ranks, chunks) if layout == "auto" else layout_string.expand(layout)


def stages_of_rank(recipe: Recipe, pipeline_rank: int) -> list[str]:
    return stages(recipe)[pipeline_rank :: recipe.parallelism.pipeline]


def weight(parts: str) -> int:
    """A prediction layer counts twice, since it has a loss of its own."""
    return len(parts) + parts.count("m")


def balanced_stages(parts: str, ranks: int, chunks: int) -> list[str]:
    """Cuts `parts` so that no two stages, and no two ranks, differ in weight by more than one.

    The prediction layers stay with the loss, even where that alone outweighs an even share.
    """
    count = ranks * chunks
    if count == 1:
        return [parts]
    body = len(parts.rstrip("mL"))
    body -= max(0, weight(parts) // count - weight(parts[body:]))
    size, spare = divmod(body, count - 1)
    # Spare layers go round the ranks: first to the one whose embedding costs least, then to those that hold
    # the fewest activations, and last to the one with the logits.
    rank_order = [0, *range(ranks - 2, 0, -1), ranks - 1][:ranks]
    longer = [chunk * ranks + rank for chunk in range(chunks) for rank in rank_order][:spare]
    ends = accumulate((size + (stage in longer) for stage in range(count - 1)), initial=0)
    return [parts[start:end] for start, end in pairwise(ends)] + [parts[body:]]
