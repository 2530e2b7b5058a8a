"""What the libraries allocate for themselves: workspaces, caches and buffers for traffic."""

from math import ceil

from kubetron.parallelism.grid import Grid, microbatches, padded_vocab_size, table_parameters
from kubetron.planning.gpus import GPUS
from kubetron.planning.memory.cost import Cost
from kubetron.planning.memory.shapes import Shapes
from kubetron.planning.memory.state import Holding, gradient_width
from kubetron.recipe.schema.finetune import adaptable

WORKSPACE = 32 * 2**20  # cuBLAS has one for each thread and stream
FSDP_UNIT = 10**9  # the parameters that Megatron FSDP lets be in transit, unless two layers have more


def workspace_bytes(shapes: Shapes, held: Holding) -> float:
    if not shapes.on_gpu:
        return 0
    streams = 2 + shapes.has_engine * (1 + 4 * (shapes.model.moe.grouped_gemm and held.sparse_layers > 0))
    return streams * WORKSPACE + _stand_in_gradients(shapes, held)


def _stand_in_gradients(shapes: Shapes, held: Holding) -> float:
    """Where gradients go straight to their buffer, autograd is handed an unused tensor of each shape."""
    if not shapes.fuses_weight_gradients or shapes.recipe.peft.is_on:
        return 0
    model, moe, sizes = shapes.model, shapes.model.moe, shapes.sizes
    attention = [
        inputs * outputs / (1 if name.endswith("down_proj") else sizes.tensor)
        for name, (inputs, outputs) in adaptable(model).items()
        if not name.startswith("linear_fc")
    ]
    columns = model.ffn_hidden_size / sizes.tensor * (held.layers > held.sparse_layers)
    if held.sparse_layers:
        columns += moe.shared_ffn_hidden_size / sizes.tensor + moe.ffn_hidden_size / sizes.expert_tensor
    layers = sum(attention) + (model.gates + 1) * model.hidden_size * columns
    return (layers * bool(held.layers) + table_parameters(shapes.recipe) * ("L" in held.parts)) * shapes.width


def fp8_weight_bytes(shapes: Shapes, held: Holding) -> float:
    """Each layer's weights in FP8, and again transposed unless the GPU multiplies them either way."""
    if not shapes.is_fp8:
        return 0
    if shapes.sizes.fsdp:
        return 0  # they are made from the gathered weights, and go with them
    gpu, scaling = GPUS.get(shapes.recipe.resources.device), shapes.recipe.training.fp8.scaling
    needs_one = gpu is not None and gpu.is_blackwell and scaling in ("delayed", "tensorwise")
    return _in_layers(shapes, held) * (1 if needs_one else 2)


def communication_bytes(shapes: Shapes, held: Holding, passing: Cost) -> float:
    sizes, communication = shapes.sizes, shapes.recipe.communication
    gathered = shapes.tokens * shapes.model.hidden_size * shapes.width
    total = gathered * (sizes.sequence and ("L" in held.parts or not shapes.has_engine))
    # Received ahead of their turn, or still being sent: activations forward, and gradients back.
    total += shapes.stream * (sizes.pipeline > 1) * (4 if sizes.virtual_pipeline > 1 else 2)
    if communication.defer_embedding_grad and shapes.has_engine and "L" in held.parts:
        waiting = min(microbatches(shapes.recipe), communication.defer_limit or microbatches(shapes.recipe))
        total += waiting * (shapes.stream + shapes.split(padded_vocab_size(shapes.recipe)) * shapes.width)
    return total + (_gathered_by_fsdp(shapes, held, passing) if sizes.fsdp else 0)


def _gathered_by_fsdp(shapes: Shapes, held: Holding, passing: Cost) -> float:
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


def _in_layers(shapes: Shapes, held: Holding) -> float:
    has_embedding, has_output = "E" in held.parts or "m" in held.parts, "L" in held.parts
    tables = max(has_embedding, has_output) if shapes.model.tied_embeddings else has_embedding + has_output
    return held.parameters - tables * table_parameters(shapes.recipe)
