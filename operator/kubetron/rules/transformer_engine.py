"""What Transformer Engine would refuse on the nodes, or compute wrongly: shapes in FP8, Userbuffers and CP.

Two kinds of product need no rule. Megatron pads each expert's tokens, and LoRA's adapters stay in bf16.
"""

from collections.abc import Iterator

from kubetron.recipe.layers import Block, Sharding, linear_layers
from kubetron.recipe.problems import Problem, either
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, rule

# Userbuffers compiles its kernels for these alone, and with any other size it launches none.
USERBUFFERS_RANKS = (2, 4, 8, 16, 32)
USERBUFFERS_MXFP8_UNIT = 128
USERBUFFERS_SPLITS = 4  # of the hidden size, in a product that a reduce-scatter follows
NVLINK_ACROSS_NODES = ("GB200", "GB300")
OVERLAP = "communication.tensorOverlap"


def fp8_unit(recipe: Recipe) -> int:
    """What each side of a matrix must be a multiple of."""
    return 32 if recipe.training.fp8.scaling == "mxfp8" else 16


def local_tokens(recipe: Recipe) -> tuple[int, int]:
    """The tokens of a micro-batch that one rank holds, and the ranks that share them."""
    training, sizes = recipe.training, recipe.parallelism
    ranks = sizes.context * (sizes.tensor if sizes.sequence else 1)
    return training.micro_batch_size * training.sequence_length // ranks, ranks


@rule
def fp8_suits_each_layers_widths(recipe: Recipe) -> Problems:
    if recipe.training.precision != "fp8" or recipe.has_torch_kernels:
        return
    scaling, unit = recipe.training.fp8.scaling, fp8_unit(recipe)
    for layer, width, ranks in _odd_widths(recipe, _blocks_in_fp8(recipe), unit):
        fixes = [f"lower parallelism.{ranks}"] if ranks else []
        fixes += ["use training.fp8.scaling tensorwise"] if scaling == "mxfp8" and not width % 16 else []
        message = f"{layer} is {width} wide on a rank, and FP8's {scaling} scaling needs a multiple of {unit}"
        yield Problem("training.precision", message, ", or ".join([*fixes, "use bf16"]))
        return


@rule
def userbuffers_can_run(recipe: Recipe) -> Problems:
    training, tensor, resources = recipe.training, recipe.parallelism.tensor, recipe.resources
    if not (recipe.communication.tensor_overlap and recipe.parallelism.sequence) or recipe.has_torch_kernels:
        return
    if recipe.model.traits.has_retrieval:  # rules/retro.py refuses it
        return
    if tensor > 1 and tensor not in USERBUFFERS_RANKS:
        message = f"Userbuffers has kernels for {either(USERBUFFERS_RANKS)} tensor ranks, and not {tensor}"
        yield Problem(OVERLAP, message, "set it to false, or change parallelism.tensor")
    elif resources.devices_per_node % tensor and resources.device not in NVLINK_ACROSS_NODES:
        yield Problem(
            OVERLAP,
            f"Userbuffers maps its peers' memory, and {tensor} tensor ranks do not lie within a pod, whose"
            f" resources.devicesPerNode is {resources.devices_per_node}",
            "set it to false, raise resources.devicesPerNode, or name a GB200 or GB300 in resources.device",
        )
    if training.precision in ("fp16", "fp32"):
        message = f"Userbuffers sums in bf16, and not in {training.precision}"
        yield Problem(OVERLAP, message, "set it to false, or use bf16")
    elif training.precision == "fp8" and training.fp8.scaling == "blockwise":
        message = "Userbuffers cannot gather FP8 with blockwise scaling"
        yield Problem(OVERLAP, message, "set it to false, or use training.fp8.scaling tensorwise")
    elif training.precision == "fp8" and training.fp8.scaling == "mxfp8":
        yield from _userbuffers_can_split_mxfp8(recipe)


@rule
def attention_has_a_kernel(recipe: Recipe) -> Problems:
    """With data.documentMask, the keys are gathered by Kubetron, and rules/document_mask.py applies."""
    if recipe.has_torch_kernels or recipe.data.document_mask:
        return
    options, sizes, model = recipe.megatron.transformer, recipe.parallelism, recipe.model
    kind, has_context = options.get("cp_comm_type", "p2p"), sizes.context > 1
    kv_heads = max(1, model.kv_heads // sizes.tensor)
    obstacles = [
        (
            "fp8_dot_product_attention",
            options.get("fp8_dot_product_attention") and recipe.training.fp8.scaling == "blockwise",
            "there is no attention in FP8 with blockwise scaling",
            "remove it, or use tensorwise",
        ),
        (
            "attention_backend",
            has_context and options.get("attention_backend") in ("unfused", "local"),
            "context parallelism needs a fused kernel",
            "remove it",
        ),
        (
            "window_size",
            has_context and kind == "p2p" and options.get("window_size", [-1, 0]) not in ([-1, 0], [-1, -1]),
            "a ring of context ranks has no sliding window",
            "set cp_comm_type to a2a or all_gather",
        ),
        (
            "cp_comm_type",
            has_context and kind == "a2a" and kv_heads % sizes.context,
            f"a2a cannot share a rank's key-value heads ({kv_heads}) among {sizes.context} context ranks",
            "remove it",
        ),
        (
            "cp_comm_type",
            has_context and kind == "all_gather" and recipe.data.packing,
            "all_gather takes no packed sequences",
            "remove it, or turn off data.packing",
        ),
    ]
    for name, applies, message, fix in obstacles:
        if applies:
            yield Problem(f"megatron.transformer.{name}", message, fix)


def _userbuffers_can_split_mxfp8(recipe: Recipe) -> Problems:
    unit, blocks = USERBUFFERS_MXFP8_UNIT, _blocks_in_fp8(recipe)
    overlapped = {name: block for name, block in blocks.items() if name not in ("an expert", "MTP")}
    if recipe.model.mla.kv_rank:  # only its output projection has a buffer
        overlapped["attention"] = overlapped["attention"][-1:]
    sizes = [
        (local_tokens(recipe)[0], "a rank's count of tokens"),
        (recipe.model.hidden_size // USERBUFFERS_SPLITS, "a quarter of the hidden size"),
        *((width, f"a rank's width of {layer}") for layer, width, _ in _odd_widths(recipe, overlapped, unit)),
    ]
    for size, subject in sizes:
        if size % unit:
            message = f"with mxfp8, Userbuffers needs multiples of {unit}, and {subject} is {size}"
            yield Problem(OVERLAP, message, "set it to false, or use training.fp8.scaling tensorwise")
            return


def _blocks_in_fp8(recipe: Recipe) -> dict[str, Block]:
    """The router, the output layer and BERT's heads are never in FP8."""
    layers, moe, options = linear_layers(recipe.model), recipe.model.moe, recipe.megatron.transformer
    in_bf16 = options.get("num_layers_at_start_in_bf16", 1) if options.get("first_last_layers_bf16") else 0
    has_mlp = not moe.experts or moe.dense_layers > (in_bf16 if isinstance(in_bf16, int) else 0)
    return {
        "attention": layers.attention,
        "the MLP": layers.mlp if has_mlp else (),
        "an expert": layers.routed_experts,
        "the shared expert": layers.shared_experts,
        "MTP": layers.mtp,
    }


def _odd_widths(recipe: Recipe, blocks: dict[str, Block], unit: int) -> Iterator[tuple[str, int, str]]:
    """Each local width that is no multiple of `unit`: its layer, itself, and any field that makes it so."""
    sizes = recipe.parallelism
    sharding = Sharding(sizes.tensor, sizes.expert, sizes.expert_tensor)
    for name, block in blocks.items():
        for shape in block:
            field = "expertTensor" if shape.experts else "tensor"
            for whole, local in zip((shape.inputs, shape.outputs), shape.local_widths(sharding), strict=True):
                if local.is_integer() and local % unit:  # another rule refuses an uneven split
                    yield f"{shape.name} of {name}", int(local), "" if whole % unit else field
