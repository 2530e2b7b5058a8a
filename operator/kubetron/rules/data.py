"""The data's sources must be fully named, and its format and options must suit the model."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.data import DATASET_OPTIONS, Data
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def sources_are_named_one_way(recipe: Recipe) -> Problems:
    data = recipe.data
    lists = [name for name, sources in data.lists.items() if sources]
    ways = ["sources"] * bool(data.sources) + lists[:1] + ["blendFile"] * bool(data.blend_file)
    if data.format == "mock" and ways:
        yield Problem(
            "data.format",
            f"mock would ignore data.{ways[0]} and train on noise",
            f"use {'retro' if recipe.model.family == 'retro' else 'text or indexed'}, or remove the sources",
        )
    elif data.format != "mock" and not ways and not data.is_on_the_hub:
        yield Problem(
            "data.sources", f"format {data.format} has nothing to read", "add one, as [{path: /data/web}]"
        )
    elif len(ways) > 1:
        yield Problem(f"data.{ways[1]}", f"data.{ways[0]} names the data too", "keep one of them")
    elif lists and not data.train:
        yield Problem("data.train", f"it is required beside data.{lists[0]}", "list the sources to train on")
    elif (lists or data.has_json_blend) and data.split != Data().split:
        yield Problem("data.split", f"with data.{ways[0]} each split has its own sources", "remove it")


@rule
def each_source_is_one_thing(recipe: Recipe) -> Problems:
    data = recipe.data
    for name, sources in (("sources", data.sources), *data.lists.items()):
        is_weighted = any(source.weight for source in sources)
        for index, source in enumerate(sources):
            field = f"data.{name}[{index}]"
            if bool(source.path) == bool(source.sample):
                yield Problem(field, "it needs either path or sample", "give one of them")
            elif source.sample and data.format == "retro":
                yield Problem(f"{field}.sample", "it has no neighbors", "give the path of an index")
            elif source.sample and data.format not in ("text", "mock"):
                kind = "examples" if data.has_examples else "indexed files"
                yield Problem(f"{field}.sample", f"it is text, not {kind}", "use format text")
            if is_weighted and not source.weight:
                yield Problem(f"{field}.weight", "other sources have a weight", "give all one, or none")


@rule
def retro_and_its_data_go_together(recipe: Recipe) -> Problems:
    family, kind = recipe.model.family, recipe.data.format
    if family == "retro" and kind in ("text", "indexed"):
        yield Problem(
            "data.format",
            f"{kind} data has no neighbors for the retro family to read",
            "index the text with `kubetron data retro-index`, and use retro",
        )
    elif family != "retro" and kind == "retro":
        yield Problem("data.format", f"the {family} family reads no neighbors", "use text or indexed")


@rule
def nemo_sources_are_whole(recipe: Recipe) -> Problems:
    data = recipe.data
    for name, sources in (("sources", data.sources), *data.lists.items()):
        for index, source in enumerate(sources):
            given = ["knnMap"] * bool(source.knn_map) + ["retrievalSet"] * bool(source.retrieval_set)
            field = f"data.{name}[{index}]"
            if given and data.format != "retro":
                yield Problem(f"{field}.{given[0]}", f"format {data.format} has no neighbors", "remove it")
            elif len(given) == 1:
                other = "retrievalSet" if source.knn_map else "knnMap"
                yield Problem(
                    f"{field}.{other}",
                    f"it is required beside {given[0]}",
                    "give both for NeMo's files, or neither for an index of `kubetron data retro-index`",
                )


@rule
def dataset_options_are_honored(recipe: Recipe) -> Problems:
    family, data = recipe.model.family, recipe.data
    for name, value in recipe.megatron.dataset.items():
        field = f"megatron.dataset.{name}"
        if name not in DATASET_OPTIONS[family]:
            offered = " or ".join(DATASET_OPTIONS[family])
            fix = f"use {offered}" if offered else "remove it"
            yield Problem(field, f"the {family} family's data has no such setting", fix)
        elif name != "eod_mask_loss":
            is_share = type(value) in (int, float) and 0 <= value < 1
            if not is_share or (name == "masking_probability" and not value):
                yield Problem(field, f"{value!r} is not a usable probability", "use one such as 0.15")
        elif not isinstance(value, bool):
            yield Problem(field, f"{value!r} is not true or false", "use one of them")
        elif value and data.has_examples:
            yield Problem(field, f"with {data.format} data, only answers are learned", "remove it")
        elif value and (data.format == "mock" or data.tokenizer.type == "none"):
            yield Problem(
                field, "no token is known to end a document", "remove it, or use real data and a tokenizer"
            )
