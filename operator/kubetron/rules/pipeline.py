"""The layers must split into the pipeline's stages."""

from kubetron.parallelism.pipeline import whole_model_layout
from kubetron.recipe import layout_string
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, nearest_multiples, rule

LAYOUT = "parallelism.pipelineLayout"


@rule
def interleaving_has_a_pipeline(recipe: Recipe) -> Problems:
    chunks = recipe.parallelism.virtual_pipeline
    if chunks > 1 and recipe.parallelism.pipeline == 1:
        yield Problem(
            "parallelism.virtualPipeline",
            f"{chunks} chunks cannot be interleaved on 1 pipeline rank",
            "set it to 1, or raise parallelism.pipeline",
        )


@rule
def every_stage_has_work(recipe: Recipe) -> Problems:
    ranks, chunks = recipe.parallelism.pipeline, recipe.parallelism.virtual_pipeline
    modules = recipe.model.layers + 2  # the MTP layers share the last stage
    if recipe.parallelism.pipeline_layout != "auto" or ranks * chunks <= modules:
        return
    field, most = ("pipeline", modules) if ranks > modules else ("virtualPipeline", modules // ranks)
    yield Problem(
        f"parallelism.{field}",
        f"pipeline x virtualPipeline = {ranks} x {chunks} = {ranks * chunks} stages is more than"
        f" {recipe.model.layers} layers, the embedding and the loss can fill",
        f"use at most {most}",
    )


@rule
def layout_string_holds_the_model(recipe: Recipe) -> Problems:
    if recipe.parallelism.pipeline_layout == "auto":
        return
    try:
        stages = layout_string.expand(recipe.parallelism.pipeline_layout)
    except ValueError as error:
        fix = "write E, t, m, L and |, with no spaces, repeated as in t*4 or (t*4|)*2; or use auto"
        yield Problem(LAYOUT, str(error), fix)
        return
    yield from _stage_count(recipe, len(stages))
    yield from _contents(recipe, stages)


def _stage_count(recipe: Recipe, count: int) -> Problems:
    ranks, chunks = recipe.parallelism.pipeline, recipe.parallelism.virtual_pipeline
    if count % ranks:
        yield Problem(
            LAYOUT,
            f"{count} stages cannot be shared evenly by {ranks} pipeline ranks",
            f"write {nearest_multiples(ranks, count)} stages, or use auto",
        )
    elif count != ranks * chunks:
        yield Problem(
            LAYOUT,
            f"it has {count} stages, and pipeline x virtualPipeline = {ranks} x {chunks} = {ranks * chunks}",
            f"write {ranks * chunks}, or use auto",
        )


def _contents(recipe: Recipe, stages: list[str]) -> Problems:
    placed, wanted = "".join(stages), whole_model_layout(recipe)
    if placed.count("E") != 1 or not stages[0].startswith("E"):
        yield Problem(LAYOUT, "the embedding must come first, once", "begin it with its only E")
    if placed.count("L") != 1 or not stages[-1].endswith("L"):
        yield Problem(LAYOUT, "the loss must come last, once", "end it with its only L")
    for letter, name in (("t", "layers"), ("m", "multi-token prediction layers")):
        if placed.count(letter) != wanted.count(letter):
            yield Problem(
                LAYOUT,
                f"it places {placed.count(letter)} {name}, and the model has {wanted.count(letter)}",
                f"write {wanted.count(letter)} of {letter}, or use auto",
            )
    if not stages[-1].endswith("m" * placed.count("m") + "L") and stages[-1].endswith("L"):
        yield Problem(LAYOUT, "the prediction layers must come just before the loss", "end it with mL")
