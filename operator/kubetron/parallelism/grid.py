"""Which rank does what, in Megatron's default order.

Two grids cover the same ranks. Dense layers use tensor, context, data and pipeline, the first varying
fastest; experts use expert-tensor, expert, expert-data and pipeline.
"""

import re
from dataclasses import dataclass
from math import prod
from typing import Literal, Self

from kubetron.recipe.schema.spec import Recipe

VOCAB_MULTIPLE = 128

type Dimension = Literal["tensor", "context", "data", "pipeline", "expert_tensor", "expert", "expert_data"]

DENSE_ORDER: tuple[Dimension, ...] = ("tensor", "context", "data", "pipeline")
EXPERT_ORDER: tuple[Dimension, ...] = ("expert_tensor", "expert", "expert_data", "pipeline")
ABBREVIATIONS = {
    "tensor": "tp",
    "pipeline": "pp",
    "virtual_pipeline": "vp",
    "context": "cp",
    "expert": "ep",
    "expert_tensor": "etp",
    "data": "dp",
}


@dataclass(frozen=True)
class Grid:
    """The sizes of a run's parallel dimensions. They are meaningful once the recipe has passed the rules."""

    world: int
    tensor: int
    context: int
    pipeline: int
    virtual_pipeline: int
    expert: int
    expert_tensor: int

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        sizes = recipe.parallelism
        dense = (sizes.tensor, sizes.context, sizes.pipeline, sizes.virtual_pipeline)
        return cls(recipe.resources.devices, *dense, sizes.expert, sizes.expert_tensor)

    @property
    def model_parallel_size(self) -> int:
        """The devices that work on one micro-batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def data(self) -> int:
        return self.world // self.model_parallel_size

    @property
    def expert_model_parallel_size(self) -> int:
        """The devices that hold one copy of the experts."""
        return self.expert_tensor * self.expert * self.pipeline

    @property
    def expert_data(self) -> int:
        return self.world // self.expert_model_parallel_size

    def groups(self, dimension: Dimension) -> list[range]:
        """The process groups of a dimension: each is the ranks that differ in it alone."""
        order = DENSE_ORDER if dimension in DENSE_ORDER else EXPERT_ORDER
        stride = prod(getattr(self, faster) for faster in order[: order.index(dimension)])
        span = stride * getattr(self, dimension)
        return [
            range(block + offset, block + span, stride)
            for block in range(0, self.world, span)
            for offset in range(stride)
        ]

    def __str__(self) -> str:
        """The layout as the status stores it, such as `tp8 pp8 vp2 dp2`. `sizes_in` is its inverse."""
        implied = dict.fromkeys(ABBREVIATIONS, 1) | {"expert_tensor": self.tensor, "data": 0}
        sizes = {name: getattr(self, name) for name in ABBREVIATIONS}
        return " ".join(
            f"{ABBREVIATIONS[name]}{size}" for name, size in sizes.items() if size != implied[name]
        )


def sizes_in(layout: str) -> dict[str, int]:
    """The size of each dimension in a stored layout, which is all that a status has of them."""
    written = {letters: int(size) for letters, size in re.findall(r"([a-z]+)(\d+)", layout)}
    implied = {"etp": written.get("tp", 1)}
    return {name: (implied | written).get(letters, 1) for name, letters in ABBREVIATIONS.items()}


def microbatches(recipe: Recipe) -> int:
    """The forward passes of each replica in one step."""
    return recipe.training.global_batch_size // (recipe.training.micro_batch_size * Grid.of(recipe).data)


def padded_vocab_size(recipe: Recipe) -> int:
    """The vocabulary as Megatron pads it, so that the tensor ranks share it evenly."""
    multiple = VOCAB_MULTIPLE * recipe.parallelism.tensor
    return -(-recipe.model.vocab_size // multiple) * multiple


def table_parameters(recipe: Recipe) -> int:
    """One tensor rank's share of the embedding, or of the output layer."""
    return padded_vocab_size(recipe) // recipe.parallelism.tensor * recipe.model.hidden_size
