"""Which set of kernels a run gets, and what becomes of the options that it lacks."""

from collections.abc import Callable

from kubetron.recipe.features import droppable_options, essential_options, without_droppable_options
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.kernels.local import TorchKernels
from kubetron_trainer.kernels.transformer_engine import TransformerEngineKernels


def choose_kernels(recipe: Recipe, warn: Callable[[str], None]) -> tuple[Kernels, Recipe]:
    """Returns the kernels of a run, and its recipe without the options that they lack."""
    # Where the torch kernels are certain, validation has already given these refusals and warnings.
    if not recipe.has_torch_kernels or recipe.training.kernels == "transformerEngine":
        if TransformerEngineKernels.is_installed():
            kernels = TransformerEngineKernels()
            return kernels, _without_apex_options(recipe, kernels, warn)
        _check_fallback(recipe, warn)
    return TorchKernels(), without_droppable_options(recipe)


def _without_apex_options(recipe: Recipe, kernels: Kernels, warn: Callable[[str], None]) -> Recipe:
    communication = recipe.communication
    if not communication.defer_embedding_grad or kernels.settings(recipe)["gradient_accumulation_fusion"]:
        return recipe
    warn(
        "the image lacks Apex's fused weight gradient, so communication.deferEmbeddingGrad is dropped; "
        "results do not change"
    )
    undeferred = communication.model_copy(update={"defer_embedding_grad": False})
    return recipe.model_copy(update={"communication": undeferred})


def _check_fallback(recipe: Recipe, warn: Callable[[str], None]) -> None:
    """Refuses a recipe that needs Transformer Engine, or warns of what the torch kernels drop."""
    needs = [field for field, _ in essential_options(recipe)]
    if recipe.training.kernels == "transformerEngine":
        needs.append("training.kernels")
    if needs:
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"the image has no Transformer Engine, which {' and '.join(needs)} asks for; "
            "use an image that has it, or set training.kernels: torch",
        )
    dropped = "".join(f", without {words}" for _, words in droppable_options(recipe))
    warn(
        f"the image has no Transformer Engine, so the slower torch kernels are used{dropped}; "
        "use an image that has it, or set training.kernels: torch"
    )
