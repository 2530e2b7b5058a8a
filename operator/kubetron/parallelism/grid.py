"""Which rank does what, in Megatron's default order: tensor varies fastest, then context, data, pipeline."""

from dataclasses import dataclass
from typing import Self

from kubetron.recipe.spec import Recipe

VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class Grid:
    """Meaningful for a recipe that has passed the rules."""

    world: int
    tensor: int
    context: int
    pipeline: int
    virtual_pipeline: int

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        sizes = recipe.parallelism
        return cls(
            recipe.resources.devices, sizes.tensor, sizes.context, sizes.pipeline, sizes.virtual_pipeline
        )

    @property
    def replica(self) -> int:
        """The devices that work on one micro-batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def data(self) -> int:
        return self.world // self.replica

    def __str__(self) -> str:
        sizes = {"tp": self.tensor, "pp": self.pipeline, "vp": self.virtual_pipeline, "cp": self.context}
        return " ".join([*(f"{name}{size}" for name, size in sizes.items() if size > 1), f"dp{self.data}"])


def microbatches(recipe: Recipe) -> int:
    """Forward passes of each replica in one step."""
    return recipe.training.global_batch_size // (recipe.training.micro_batch_size * Grid.of(recipe).data)


def padded_vocab_size(recipe: Recipe) -> int:
    multiple = VOCAB_MULTIPLE * recipe.parallelism.tensor
    return -(-recipe.model.vocab_size // multiple) * multiple
