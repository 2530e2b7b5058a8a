"""What a device holds between steps: weights, gradients, Adam's state and the libraries' buffers.

The buffers are what the libraries allocate for themselves: workspaces, caches and room for traffic.
"""

from dataclasses import dataclass
from math import ceil

from kubetron.parallelism.grid import Grid, microbatches, padded_vocab_size, table_parameters
from kubetron.parallelism.pipeline import stages_of_rank
from kubetron.parallelism.traffic import layer_counts
from kubetron.planning.hardware import GPUS
from kubetron.planning.memory.shapes import FP32, ActivationMemory, Shapes
from kubetron.planning.parameters import rank_adapter_parameters, rank_parameters
from kubetron.recipe.layers import LinearShape

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}

WORKSPACE = 32 * 2**20  # cuBLAS has one for each thread and stream
FSDP_UNIT = 10**9  # the parameters that Megatron FSDP lets be in transit, unless two layers have more


@dataclass(frozen=True)
class RankContents:
    """One device's layers and parameters, before FSDP shards them."""

    layout: str
    """All of its stages, in the letters of a pipeline layout."""
    moe_layers: int
    parameters: int
    trained: int
    routed: int
    """Those of routed experts, which have fewer replicas."""

    @property
    def layers(self) -> int:
        return self.layout.count("t") + self.layout.count("m")


def rank_contents(shapes: Shapes, rank: int) -> RankContents:
    """What one device of that pipeline rank holds."""
    recipe = shapes.recipe
    moe_layers = layer_counts(recipe)[1][rank] if shapes.model.moe.experts else 0
    own, adapters = rank_parameters(recipe, rank), rank_adapter_parameters(recipe, rank)
    experts = sum(layer.local_parameters(shapes.sharding) for layer in shapes.linears.routed_experts)
    return RankContents(
        layout="".join(stages_of_rank(recipe, rank)),
        moe_layers=moe_layers,
        parameters=own + adapters,
        trained=adapters if recipe.peft.is_on else own,
        routed=moe_layers * experts,
    )


def _updated_parameters(shapes: Shapes, held: RankContents) -> float:
    """The parameters whose Adam state this device has."""
    if not shapes.recipe.optimizer.distributed:
        return held.trained
    grid, routed = Grid.of(shapes.recipe), 0 if shapes.recipe.peft.is_on else held.routed
    return (held.trained - routed) / (grid.data * grid.context) + routed / grid.expert_data


def weight_bytes(shapes: Shapes, held: RankContents) -> float:
    return (_updated_parameters(shapes, held) if shapes.sizes.fsdp else held.parameters) * shapes.width


def gradient_width(shapes: Shapes) -> int:
    """The bytes of one element of the gradient buffer."""
    return FP32 if shapes.recipe.communication.grad_reduce_in_fp32 else shapes.width


def gradient_bytes(shapes: Shapes, held: RankContents) -> float:
    if not shapes.sizes.fsdp:
        return held.trained * gradient_width(shapes)
    width = gradient_width(shapes) if shapes.recipe.optimizer.precision_aware else FP32
    return _updated_parameters(shapes, held) * width


def optimizer_bytes(shapes: Shapes, held: RankContents) -> float:
    return _updated_parameters(shapes, held) * optimizer_width(shapes)


def optimizer_width(shapes: Shapes) -> int:
    """The optimizer's bytes for a parameter: Adam's two moments, and an fp32 copy of a 16-bit weight."""
    recipe, moments = shapes.recipe, 2 * FP32
    if recipe.optimizer.precision_aware:
        types = [
            recipe.megatron.optimizer.get(f"{name}_dtype", "bfloat16") for name in ("exp_avg", "exp_avg_sq")
        ]
        moments = sum(WIDTHS.get(name, 1) for name in types)
    has_copy = shapes.width < FP32 or shapes.sizes.fsdp
    return moments + FP32 * has_copy


def widened_gradient_bytes(shapes: Shapes, held: RankContents) -> float:
    """The fp32 copy that the update makes of 16-bit gradients."""
    takes_them_as_they_are = shapes.recipe.optimizer.precision_aware or shapes.sizes.fsdp
    if takes_them_as_they_are or gradient_width(shapes) == FP32:
        return 0
    return _updated_parameters(shapes, held) * FP32


def workspace_bytes(shapes: Shapes, held: RankContents) -> float:
    """The workspaces of cuBLAS, and Transformer Engine's dummy weight gradients."""
    if not shapes.on_gpu:
        return 0
    streams = 2 + shapes.has_te * (1 + 4 * (shapes.model.moe.grouped_gemm and held.moe_layers > 0))
    return streams * WORKSPACE + _dummy_gradients(shapes, held)


def _dummy_gradients(shapes: Shapes, held: RankContents) -> float:
    """Where gradients go straight to their buffer, autograd is handed an unused tensor of each shape."""
    if not shapes.fuses_weight_gradients or shapes.recipe.peft.is_on:
        return 0
    linears = shapes.linears
    present: list[LinearShape] = []
    if held.layers:
        present += linears.attention
    if held.layers > held.moe_layers:
        present += linears.mlp
    if held.moe_layers:
        present += linears.routed_experts + linears.shared_experts
    output_layer = table_parameters(shapes.recipe) if "L" in held.layout else 0
    return (sum(layer.local_weights(shapes.sharding) for layer in present) + output_layer) * shapes.width


def fp8_weight_bytes(shapes: Shapes, held: RankContents) -> float:
    """Each layer's weights in FP8, and again transposed unless the GPU multiplies them either way."""
    if not shapes.is_fp8:
        return 0
    if shapes.sizes.fsdp:
        return 0  # they are made from the gathered weights, and go with them
    gpu, scaling = GPUS.get(shapes.recipe.resources.device), shapes.recipe.training.fp8.scaling
    needs_one = gpu is not None and gpu.is_blackwell and scaling in ("delayed", "tensorwise")
    return _in_layers(shapes, held) * (1 if needs_one else 2)


def communication_bytes(shapes: Shapes, held: RankContents, passing: ActivationMemory) -> float:
    """The buffers of SP, the pipeline, deferred gradients and FSDP, while `passing` is kept."""
    sizes, communication = shapes.sizes, shapes.recipe.communication
    gathered = shapes.tokens * shapes.model.hidden_size * shapes.width
    total = gathered * (sizes.sequence and ("L" in held.layout or not shapes.has_te))
    # Received ahead of their turn, or still being sent: activations forward, and gradients back.
    total += shapes.stream * (sizes.pipeline > 1) * (4 if sizes.virtual_pipeline > 1 else 2)
    if communication.defer_embedding_grad and shapes.has_te and "L" in held.layout:
        waiting = min(microbatches(shapes.recipe), communication.defer_limit or microbatches(shapes.recipe))
        total += waiting * (shapes.stream + shapes.split(padded_vocab_size(shapes.recipe)) * shapes.width)
    return total + (_gathered_by_fsdp(shapes, held, passing) if sizes.fsdp else 0)


def _gathered_by_fsdp(shapes: Shapes, held: RankContents, passing: ActivationMemory) -> float:
    """The tables and their gradients stay whole. Layers are gathered ahead, and their gradients queue."""
    grid = Grid.of(shapes.recipe)
    layers, layer = _in_layers(shapes, held), _in_layers(shapes, held) / held.layers
    unit = shapes.recipe.megatron.ddp.get("suggested_communication_unit_size") or max(FSDP_UNIT, 2 * layer)
    tables = held.parameters - layers
    weights = tables + min(layers, layer + unit / 2)
    # By the time that the queue is full, the layers in it have freed their activations.
    queue = min(layers, (ceil(unit / layer) + 1) * layer)
    freed = passing.logits + (passing.activations + passing.experts) * (queue - layer) / layers
    gradients = tables * gradient_width(shapes) + max(0, queue * gradient_width(shapes) - freed)
    return (weights * shapes.width + gradients) * (grid.data * grid.context > 1)


def _in_layers(shapes: Shapes, held: RankContents) -> float:
    has_embedding, has_output = "E" in held.layout or "m" in held.layout, "L" in held.layout
    tables = max(has_embedding, has_output) if shapes.model.tied_embeddings else has_embedding + has_output
    return held.parameters - tables * table_parameters(shapes.recipe)
