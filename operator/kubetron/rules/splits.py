"""Each split that is used must have data, and held-out data must stay out of training."""

import posixpath
from collections.abc import Iterator

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.data import Data, Source
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def split_has_what_is_used(recipe: Recipe) -> Problems:
    data, evaluation = recipe.data, recipe.evaluation
    if not data.split[0]:
        yield Problem(
            "data.split", "it leaves nothing to train on", "raise its first number, as in [98, 1, 1]"
        )
    for field, is_on, name in (
        ("everySteps", evaluation.every_steps, "validation"),
        ("testBatches", evaluation.test_batches, "test"),
    ):
        if is_on and not data.has_split(name):  # type: ignore[arg-type]
            way_out = f"list data.{name}" if data.train else "give it a share in data.split"
            yield Problem(f"evaluation.{field}", f"there is no {name} data", f"set it to 0, or {way_out}")


@rule
def held_out_data_is_not_trained_on(recipe: Recipe) -> Problems:
    data = recipe.data
    trained = [list(_read_through(source, data)) for source in data.train]
    named = {names[0]: index for index, names in enumerate(trained) if names}
    reached = {name: index for index, names in enumerate(trained) for name in names}
    for split, sources in (("validation", data.validation), ("test", data.test)):
        for index, source in enumerate(sources):
            names = list(_read_through(source, data))
            shared = [reached.get(name) for name in names[:1]] + [named.get(name) for name in names]
            if (other := next((each for each in shared if each is not None), None)) is not None:
                yield Problem(
                    f"data.{split}[{index}]",
                    f"it shares data with data.train[{other}], so the {split} loss would be too low",
                    "keep them apart, or use data.sources with data.split",
                )


def _read_through(source: Source, data: Data) -> Iterator[str]:
    """The source's own name, then each folder that would include it as a source."""
    if not source.path:
        yield from [f"sample: {source.sample}"] * bool(source.sample)
    elif data.format in ("indexed", "retro"):
        path = posixpath.normpath(source.path)
        yield path[:-4] if path.endswith((".bin", ".idx")) else path
    else:
        yield (path := posixpath.normpath(source.path))
        while (name := posixpath.basename(path)) and not name.startswith("."):  # a folder skips hidden names
            yield (path := posixpath.dirname(path))


@rule
def what_is_named_is_read(recipe: Recipe) -> Problems:
    data, evaluation = recipe.data, recipe.evaluation
    for name, sources, switch, is_on in (
        ("validation", data.validation, "everySteps", evaluation.every_steps),
        ("test", data.test, "testBatches", evaluation.test_batches),
    ):
        if sources and not is_on:
            message = f"it is not read while evaluation.{switch} is 0"
            yield Problem(f"data.{name}", message, "raise that, or remove the list", is_warning=True)
    if data.format != "text" and data.text_field != Data().text_field:
        yield Problem("data.textField", f"format {data.format} reads no text", "remove it", is_warning=True)
