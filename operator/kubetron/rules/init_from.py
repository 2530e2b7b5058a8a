"""Rules for `initFrom`: it must name one source, and ask for what that source has."""

from kubetron.huggingface.hub import is_path
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import History, is_set
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.finetune import IN_PLACE_OF_NEMO, NO_NEMO, InitFrom
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.rules.base import Problems, rule


@rule
def init_from_names_one_source(recipe: Recipe) -> Problems:
    origin = recipe.init_from
    if origin != InitFrom() and not (origin.checkpoint or origin.huggingface):
        fix = "set initFrom.huggingface, checkpoint or recipe, or remove them"
        yield Problem("initFrom", "its options would have no effect", fix)
    elif origin.checkpoint and origin.huggingface:
        yield Problem("initFrom", "it names both huggingface and checkpoint", "remove one")
    elif origin.load != "weights" and not origin.strict:
        yield Problem(
            "initFrom.strict", "part of a run cannot be continued", "set it to true, or load to weights"
        )


@rule
def init_from_is_no_nemo_archive(recipe: Recipe) -> Problems:
    origin = recipe.init_from
    for field, name in (("checkpoint", origin.checkpoint), ("huggingface", origin.huggingface)):
        if name and name.rstrip("/").lower().endswith(".nemo"):
            yield Problem(f"initFrom.{field}", NO_NEMO, IN_PLACE_OF_NEMO)


@rule
def init_from_options_suit_its_source(recipe: Recipe) -> Problems:
    origin, name = recipe.init_from, recipe.init_from.huggingface
    if origin.revision and (origin.checkpoint or (name and is_path(name)) or is_url(name)):
        yield Problem("initFrom.revision", "only a hub id has revisions", "remove it")
    if not name or origin.checkpoint:
        return
    if origin.step:
        yield Problem("initFrom.step", "Hugging Face's weights have no steps", "remove it, or use revision")
    if origin.load != "weights":
        yield Problem("initFrom.load", "Hugging Face's files hold only weights", "remove it")
    if recipe.model.family == "bert" and recipe.model.bert.style != "huggingface":
        yield Problem("model.bert.style", "Hugging Face's weights are of the other style", "use huggingface")


def mock_data_is_asked_for(recipe: Recipe, spec: Json, history: History) -> Problems:
    """Refuses to train real weights on mock tokens by default. A run that has begun so goes on.

    Unlike a `@rule`, this needs to know who set `data.format`.
    """
    origin, data, earlier = recipe.init_from, recipe.data, history.launched or history.stored
    if data.format != "mock" or is_set(spec, "data.format") or not (origin.huggingface or origin.checkpoint):
        return
    if data.sources or data.blend_file or any(data.lists.values()):  # another rule asks for their format
        return
    if not (earlier and earlier.data.format == "mock" and earlier.init_from == origin):
        yield Problem(
            "data",
            "it names nothing to train on, and mock tokens would spoil the weights of initFrom",
            "give data.format and data.sources, or for a trial write data: {format: mock}",
        )
