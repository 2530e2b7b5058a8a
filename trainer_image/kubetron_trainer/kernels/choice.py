"""What a set of kernels provides, and which set a run gets."""

from collections.abc import Callable
from typing import Any, Protocol

from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.assignment import TrainingError
from kubetron_trainer.kernels.plain_torch import TorchKernels
from kubetron_trainer.kernels.transformer_engine import TransformerEngineKernels


class Kernels(Protocol):
    name: str
    cannot_recompute: frozenset[str]

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """Fields of Megatron's TransformerConfig."""

    def decoder(self, config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
        """The modules of one of this rank's chunks of layers."""


def choose_kernels(recipe: Recipe, warn: Callable[[str], None]) -> Kernels:
    wanted, on_gpu = recipe.training.kernels, recipe.resources.on_gpu
    if wanted != "torch" and on_gpu and TransformerEngineKernels.is_installed():
        return TransformerEngineKernels()
    if wanted == "transformerEngine":
        obstacle = "the image does not have it" if on_gpu else "it cannot run with resources.device: cpu"
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"training.kernels is transformerEngine, but {obstacle}; "
            "use a GPU image that has Transformer Engine, or set training.kernels: torch",
        )
    if wanted == "auto" and on_gpu:
        warn(
            "the image has no Transformer Engine, so the slower torch kernels are used; "
            "use an image that has it, or set training.kernels: torch"
        )
    if dropped := TorchKernels.cannot_recompute.intersection(recipe.training.recompute.modules or ()):
        warn(
            f"the torch kernels cannot recompute {', '.join(sorted(dropped))}, so its activations are kept; "
            "remove it from training.recompute.modules, or use Transformer Engine"
        )
    return TorchKernels()
