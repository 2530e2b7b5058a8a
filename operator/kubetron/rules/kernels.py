"""What needs Transformer Engine. Without it, an option for speed is dropped and any other is refused."""

from kubetron.recipe.features import droppable_options, essential_options
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def kernels_suit_the_device(recipe: Recipe) -> Problems:
    if recipe.training.kernels == "transformerEngine" and not recipe.resources.on_gpu:
        yield Problem(
            "training.kernels",
            "Transformer Engine needs a GPU, and resources.device is cpu",
            "use torch or auto",
        )


@rule
def transformer_engine_splits_only_16_bit_attention(recipe: Recipe) -> Problems:
    """Its only attention in fp32 is the unfused one, which has no context parallelism."""
    if (
        recipe.training.precision == "fp32"
        and recipe.parallelism.context > 1
        and not recipe.has_torch_kernels
    ):
        yield Problem(
            "training.precision",
            "Transformer Engine has no context-parallel attention in fp32",
            "use bf16, or set training.kernels: torch",
        )


@rule
def torch_kernels_have_what_is_asked(recipe: Recipe) -> Problems:
    if not recipe.has_torch_kernels:
        return
    for field, value in essential_options(recipe):
        yield Problem(
            field, f"the torch kernels do not have {value}", "remove it, or use Transformer Engine on a GPU"
        )
    for field, value in droppable_options(recipe):
        message = f"the torch kernels do not have {value}, so it is dropped"
        yield Problem(field, message, "results do not change", is_warning=True)


@rule
def fp8_suits_the_gpu_and_the_shapes(recipe: Recipe) -> Problems:
    training, device, sizes = recipe.training, recipe.resources.device, recipe.parallelism
    if training.precision != "fp8":
        return
    is_mx = training.fp8.scaling == "mxfp8"
    if device == "A100":
        yield Problem("training.precision", "an A100 has no FP8", "use bf16")
    elif is_mx and device in ("H100", "H200"):
        yield Problem("training.fp8.scaling", f"mxfp8 needs Blackwell, and not an {device}", "use blockwise")
    unit, ranks = 32 if is_mx else 16, sizes.context * (sizes.tensor if sizes.sequence else 1)
    tokens = training.micro_batch_size * training.sequence_length // ranks
    if tokens % unit:
        yield Problem(
            "training.sequenceLength",
            f"a rank gets {training.micro_batch_size} x {training.sequence_length} / {ranks} = {tokens}"
            f" tokens at a time, and FP8 needs a multiple of {unit}",
            f"use a multiple of {unit * ranks}",
        )
