"""What a device holds between steps: weights, their gradients and Adam's state."""

from dataclasses import dataclass

from kubetron.parallelism.grid import Grid
from kubetron.parallelism.pipeline import stages
from kubetron.planning.memory.shapes import FP32, Shapes
from kubetron.planning.parameters import rank_adapter_parameters, rank_parameters
from kubetron.recipe.schema.model import Model

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Holding:
    """One device's parameters, before FSDP shares them out."""

    parts: str
    """All of its stages, in the letters of a pipeline layout."""
    sparse_layers: int
    parameters: int
    trained: int
    routed: int
    """Those of routed experts, which have fewer replicas."""

    @property
    def layers(self) -> int:
        return self.parts.count("t") + self.parts.count("m")


def expert_parameters(model: Model) -> int:
    return (model.gates + 1) * model.hidden_size * model.moe.ffn_hidden_size


def holding(shapes: Shapes, rank: int) -> Holding:
    recipe, model, sizes = shapes.recipe, shapes.model, shapes.sizes
    held, sparse_layers, first = "", 0, 0
    for index, parts in enumerate(stages(recipe)):
        end = first + parts.count("t")
        if index % sizes.pipeline == rank:
            held += parts
            sparse_layers += max(0, end - max(first, model.moe.dense_layers)) + parts.count("m")
        first = end
    own, adapters = rank_parameters(recipe, rank), rank_adapter_parameters(recipe, rank)
    return Holding(
        parts=held,
        sparse_layers=sparse_layers * bool(model.moe.experts),
        parameters=own + adapters,
        trained=adapters if recipe.peft.is_on else own,
        routed=sparse_layers
        * model.moe.experts
        // sizes.expert
        * expert_parameters(model)
        // sizes.expert_tensor,
    )


def updated_parameters(shapes: Shapes, held: Holding) -> float:
    """Those whose Adam state this device has."""
    if not shapes.recipe.optimizer.distributed:
        return held.trained
    grid, routed = Grid.of(shapes.recipe), 0 if shapes.recipe.peft.is_on else held.routed
    return (held.trained - routed) / (grid.data * grid.context) + routed / grid.expert_data


def weight_bytes(shapes: Shapes, held: Holding) -> float:
    return (updated_parameters(shapes, held) if shapes.sizes.fsdp else held.parameters) * shapes.width


def gradient_width(shapes: Shapes) -> int:
    return FP32 if shapes.recipe.communication.grad_reduce_in_fp32 else shapes.width


def gradient_bytes(shapes: Shapes, held: Holding) -> float:
    if not shapes.sizes.fsdp:
        return held.trained * gradient_width(shapes)
    width = gradient_width(shapes) if shapes.recipe.optimizer.precision_aware else FP32
    return updated_parameters(shapes, held) * width


def optimizer_bytes(shapes: Shapes, held: Holding) -> float:
    return updated_parameters(shapes, held) * optimizer_width(shapes)


def optimizer_width(shapes: Shapes) -> int:
    """Adam's two moments, and its exact copy of weights that have 16 bits."""
    recipe, moments = shapes.recipe, 2 * FP32
    if recipe.optimizer.precision_aware:
        types = [
            recipe.megatron.optimizer.get(f"{name}_dtype", "bfloat16") for name in ("exp_avg", "exp_avg_sq")
        ]
        moments = sum(WIDTHS.get(name, 1) for name in types)
    has_copy = shapes.width < FP32 or shapes.sizes.fsdp
    return moments + FP32 * has_copy


def widened_gradient_bytes(shapes: Shapes, held: Holding) -> float:
    """For the update, gradients of 16 bits are copied to fp32."""
    takes_them_as_they_are = shapes.recipe.optimizer.precision_aware or shapes.sizes.fsdp
    if takes_them_as_they_are or gradient_width(shapes) == FP32:
        return 0
    return updated_parameters(shapes, held) * FP32
