"""Which layers each pipeline stage holds.

A stage's layout is a string in Megatron's letters: `E` the embedding, `t` a transformer layer, `m` a
multi-token prediction (MTP) layer, `L` the loss. Stage i is chunk i // PP of pipeline rank i % PP.
"""

from functools import lru_cache
from itertools import accumulate, pairwise

from kubetron.recipe import layout_string
from kubetron.recipe.schema.spec import Recipe


def whole_model_layout(recipe: Recipe) -> str:
    """The layout of the whole model as one stage."""
    return "E" + "t" * recipe.model.layers + "m" * recipe.model.mtp.layers + "L"


def stages(recipe: Recipe) -> list[str]:
    """The layout of each stage, in the order of the forward pass."""
    sizes, modules = recipe.parallelism, whole_model_layout(recipe)
    return list(_stages(sizes.pipeline_layout, modules, sizes.pipeline, sizes.virtual_pipeline))


def stages_of_rank(recipe: Recipe, pipeline_rank: int) -> list[str]:
    """The layout of each of that rank's chunks."""
    return stages(recipe)[pipeline_rank :: recipe.parallelism.pipeline]


def stage_load(modules: str) -> int:
    """A stage's work, in layers. An MTP layer counts twice, since it has a loss of its own."""
    return len(modules) + modules.count("m")


def balanced_stages(modules: str, ranks: int, chunks: int) -> list[str]:
    """Cuts `modules` so that no two stages, and no two ranks, differ in load by more than one.

    The MTP layers stay with the loss, even where that alone outweighs an even share.
    """
    count = ranks * chunks
    if count == 1:
        return [modules]
    body = len(modules.rstrip("mL"))
    body -= max(0, stage_load(modules) // count - stage_load(modules[body:]))
    size, spare = divmod(body, count - 1)
    # Spare layers go round the ranks: first to the one whose embedding costs least, then to those that hold
    # the fewest activations, and last to the one with the logits.
    rank_order = [0, *range(ranks - 2, 0, -1), ranks - 1][:ranks]
    longer = [chunk * ranks + rank for chunk in range(chunks) for rank in rank_order][:spare]
    ends = accumulate((size + (stage in longer) for stage in range(count - 1)), initial=0)
    return [modules[start:end] for start, end in pairwise(ends)] + [modules[body:]]


@lru_cache(maxsize=512)  # the search for a layout asks for each split many times
def _stages(layout: str, modules: str, ranks: int, chunks: int) -> list[str]:
    return balanced_stages(modules, ranks, chunks) if layout == "auto" else layout_string.expand(layout)
