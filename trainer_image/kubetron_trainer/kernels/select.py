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
    """The kernels, and the recipe as they will run it."""
    # Where the torch kernels are certain, the rules have said all this.
    if not recipe.has_torch_kernels or recipe.training.kernels == "transformerEngine":
        if TransformerEngineKernels.is_installed():
            kernels = TransformerEngineKernels()
            return kernels, _without_what_needs_apex(recipe, kernels, warn)
        _fall_back(recipe, warn)
    return TorchKernels(), without_droppable_options(recipe)


def _without_what_needs_apex(recipe: Recipe, kernels: Kernels, warn: Callable[[str], None]) -> Recipe:
    communication = recipe.communication
    if not communication.defer_embedding_grad or kernels.settings(recipe)["gradient_accumulation_fusion"]:
        return recipe
    warn(
        "the image lacks Apex's fused weight gradient, so communication.deferEmbeddingGrad is dropped; "
        "results do not change"
    )
    undeferred = communication.model_copy(update={"defer_embedding_grad": False})
    return recipe.model_copy(update={"communication": undeferred})


def _fall_back(recipe: Recipe, warn: Callable[[str], None]) -> None:
    needs = [field for field, _ in essential_options(recipe)]
    needs += ["training.kernels"] * (recipe.training.kernels == "transformerEngine")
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
