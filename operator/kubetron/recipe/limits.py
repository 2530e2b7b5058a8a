"""How large a recipe may be. Each limit is far above real use, and bounds the work of checking one.

They are not in the schema, so that a stored recipe opens whatever they become.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from kubetron.recipe.base import Json, Section
from kubetron.recipe.problems import Problem, RecipeError

MAX_FILE_BYTES = 16 * 2**20  # a list of a thousand recipes, saved from a cluster
MAX_FILE_DEPTH = 100
# Keys and values. A file has this many for each recipe or profile, and as many for all else in it together.
MAX_OBJECT_NODES = 120_000  # the largest spec, with a key for each value, and its metadata and status
MAX_FILE_OBJECTS = 5_000
MAX_SPEC_BYTES = 512 * 2**10  # a launch must fit a ConfigMap, with its preset and profile
MAX_SPEC_VALUES = 50_000
MAX_SPEC_DEPTH = 32
MAX_NODE_CONDITIONS = 256  # each is held against every node of the cluster

# The most that a field, or a product of fields, may be.
MAXIMA: dict[tuple[str, ...], int] = {
    ("resources.nodes",): 16_384,
    ("resources.nodes", "resources.devicesPerNode"): 131_072,
    ("model.layers",): 1_024,
    ("model.hiddenSize",): 2**20,
    ("model.ffnHiddenSize",): 2**22,
    ("model.attentionHeads",): 8_192,
    ("model.vocabSize",): 2**24,
    ("model.moe.experts",): 65_536,
    ("model.moe.capacityFactor",): 65_536,
    ("model.retro.neighbors",): 1_024,
    ("parallelism.pipeline",): 128,
    ("parallelism.virtualPipeline",): 32,
    ("parallelism.pipeline", "parallelism.virtualPipeline"): 512,
    ("training.globalBatchSize",): 2**24,
    ("training.microBatchSize",): 65_536,
    ("training.sequenceLength",): 2**24,
    ("megatron.transformer.microbatch_group_size_per_vp_stage",): 256,
}


def check_size(spec: Json) -> None:
    """Raises RecipeError if the spec is too large or too deep. It stops reading at the first limit."""
    size = 0
    for count, (value, depth, section) in enumerate(_values_in(spec)):
        size += _own_bytes(value)
        if depth > MAX_SPEC_DEPTH:
            problem = Problem(section, f"it is nested more than {MAX_SPEC_DEPTH} levels deep", "flatten it")
        elif size > MAX_SPEC_BYTES or count > MAX_SPEC_VALUES:
            excess = f"{MAX_SPEC_BYTES >> 10} KiB" if size > MAX_SPEC_BYTES else f"{MAX_SPEC_VALUES:,} values"
            fix = "move a long list of sources to data.blendFile, and long text to a ConfigMap"
            problem = Problem("", f"it holds more than {excess}", fix)
        elif isinstance(value, int) and value.bit_length() > 64:
            problem = Problem(section, "it holds an integer of more than 64 bits", "use a smaller one")
        else:
            continue
        raise RecipeError([problem])


def count_values(spec: Json) -> int:
    """The maps, lists and scalars in a spec, as a measure of the work to check it."""
    return sum(1 for _ in _values_in(spec))


def _values_in(spec: Json) -> Iterator[tuple[Any, int, str]]:
    """Each with its depth and the field of the spec that holds it."""
    yield spec, 0, ""
    pending = [(value, 1, str(name)) for name, value in spec.items()]
    while pending:
        value, depth, section = pending.pop()
        yield value, depth, section
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending += [(child, depth + 1, section) for child in children]


def _own_bytes(value: Any) -> int:
    """About what it adds to compact JSON, apart from its children."""
    if isinstance(value, dict):
        return 2 + sum(map(_own_bytes, value))
    return 3 + len(value.encode(errors="replace")) if isinstance(value, str) else 4


def check_numbers(recipe: Section) -> None:
    """Raises RecipeError for each number, or product of numbers, that is above its maximum."""
    sections = {field.partition(".")[0] for fields in MAXIMA for field in fields}
    values = recipe.model_dump(by_alias=True, include=sections)
    problems: dict[str, Problem] = {}
    for fields, most in MAXIMA.items():
        numbers = [_number_at(values, field) for field in fields]
        if prod(numbers) <= most or problems.keys() & fields:
            continue
        amount = f"{prod(numbers):,}".removesuffix(".0")
        if len(fields) > 1:
            names = " x ".join(field.rpartition(".")[2] for field in fields)
            amount = f"{names} = {' x '.join(map(str, numbers))} = {amount}"
        problems[fields[0]] = above_limit(fields[0], amount, most, most // prod(numbers[1:]))
    if problems:
        raise RecipeError(problems.values())


def above_limit(field: str, amount: str, limit: int, most: float) -> Problem:
    """`most` is what the field itself may be, where the `limit` is that of a product."""
    return Problem(field, f"{amount} is above Kubetron's limit of {limit:,}", f"use at most {most:,}")


def _number_at(values: Any, field: str) -> float:
    for name in field.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, int | float) else 0
