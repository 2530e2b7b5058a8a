"""Rules for `data.documentMask`: what has documents to keep apart, and which kernels can do it."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, rule

FIELD = "data.documentMask"


@rule
def document_mask_has_documents(recipe: Recipe) -> Problems:
    traits, data = recipe.model.traits, recipe.data
    if not data.document_mask:
        return
    if traits.is_masked_lm:
        yield Problem(
            FIELD, f"a sample of the {traits.name} family is from one document already", "remove it"
        )
    elif traits.has_retrieval:
        yield Problem(FIELD, f"the {traits.name} family's chunks and neighbors span documents", "remove it")
    elif data.is_sft:
        message = f"no example of {data.format} data attends to another, with data.packing or without"
        yield Problem(FIELD, message, "remove it")


@rule
def document_mask_has_a_fused_kernel(recipe: Recipe) -> Problems:
    """Where it has none, Transformer Engine pads each document to the longest, and keeps all their scores."""
    if not recipe.data.document_mask or recipe.has_torch_kernels:
        return
    options, has_context = recipe.megatron.transformer, recipe.parallelism.context > 1
    lacking = f"Transformer Engine has no fused kernel for {FIELD}"
    if recipe.training.precision == "fp32" and not has_context:  # CP has a rule of its own
        yield Problem("training.precision", f"{lacking} in fp32", "use bf16, or set training.kernels: torch")
    if recipe.model.attention_dropout and has_context:
        message = f"{lacking} with both dropout and context parallelism"
        yield Problem("model.attentionDropout", message, "use 0, or set training.kernels: torch")
    if options.get("fp8_dot_product_attention"):
        yield Problem("megatron.transformer.fp8_dot_product_attention", f"{lacking} in FP8", "remove it")
    if options.get("attention_backend") in ("unfused", "local"):
        yield Problem("megatron.transformer.attention_backend", f"{FIELD} needs a fused kernel", "remove it")
    if options.get("cp_comm_type", "all_gather") != "all_gather":
        yield Problem("megatron.transformer.cp_comm_type", f"with {FIELD}, keys are gathered", "remove it")
