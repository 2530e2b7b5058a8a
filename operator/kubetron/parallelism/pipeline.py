"""Which layers each pipeline stage holds.

A stage is a string in the letters of Megatron's layouts: `E` the embedding, `t` a layer, `L` the loss.
Stage i is chunk i // PP of pipeline rank i % PP.
"""

from kubetron.recipe import layout_string
from kubetron.recipe.spec import Recipe


def model_parts(recipe: Recipe) -> str:
    return "E" + "t" * recipe.model.layers + "L"


def stages(recipe: Recipe) -> list[str]:
    sizes = recipe.parallelism
    if sizes.pipeline_layout != "auto":
        return layout_string.expand(sizes.pipeline_layout)
    return balanced_stages(model_parts(recipe), sizes.pipeline, sizes.virtual_pipeline)


def stages_of_rank(recipe: Recipe, pipeline_rank: int) -> list[str]:
    return stages(recipe)[pipeline_rank :: recipe.parallelism.pipeline]


def balanced_stages(parts: str, ranks: int, chunks: int) -> list[str]:
    """Cuts `parts` so that no two stages, and no two ranks, differ by more than one part."""
    count = ranks * chunks
    size, spare = divmod(len(parts), count)
    # Spare parts go round the ranks. The first rank holds the most activations and the last the logits,
    # so those two come last in each round; the last stage, with the loss, never gets one.
    rank_order = [*range(ranks - 2, 0, -1), 0, ranks - 1][-ranks:]
    longer = {
        chunk * ranks + rank
        for chunk in range(chunks)
        for rank in rank_order[: max(0, spare - chunk * ranks)]
    }
    result, start = [], 0
    for stage in range(count):
        end = start + size + (stage in longer)
        result.append(parts[start:end])
        start = end
    return result
