"""What a layer's second half keeps: one feed-forward block, or a router and its experts."""

from kubetron.planning.memory.cost import Cost
from kubetron.planning.memory.shapes import FP32, Shapes

INDEX = 8


def dense(shapes: Shapes) -> Cost:
    normed = shapes.linear(shapes.hidden, "linear_fc1")
    block = Cost(normed) + _block(shapes, shapes.model.ffn_hidden_size)
    norm = Cost(shapes.norm(shapes.hidden))
    if not shapes.recomputes("mlp"):
        return norm + block + _dropout(shapes)
    is_one_module = shapes.has_engine and not shapes.recipe.peft.is_on  # the norm is fused into the block
    both = (
        (norm + block).recomputed(shapes.stream) if is_one_module else norm + block.recomputed(shapes.stream)
    )
    return both + _dropout(shapes)


def with_experts(shapes: Shapes) -> Cost:
    shared = _block(shapes, shapes.model.moe.shared_ffn_hidden_size)
    if shapes.recomputes("shared_experts"):
        shared = shared.recomputed(0)
    block = Cost(shapes.stream) + shared + _routed(shapes)
    if shapes.recomputes("moe"):
        block = block.recomputed(shapes.stream)
    if shapes.has_engine and shapes.recomputes("layernorm"):
        block = block.without(shapes.stream)
    return Cost(shapes.norm(shapes.hidden)) + block + _dropout(shapes)


def _dropout(shapes: Shapes) -> Cost:
    return Cost(shapes.dropout(shapes.hidden, shapes.model.hidden_dropout))


def _block(shapes: Shapes, columns: int) -> Cost:
    """From the output of its first linear layer."""
    model, inner = shapes.model, shapes.split(columns)
    if not inner:
        return Cost()
    gates, matrix = shapes.model.gates, columns * model.hidden_size / shapes.sizes.tensor
    gathered = shapes.tokens * model.hidden_size * shapes.width
    scratch = max(
        inner * shapes.width + shapes.weight_gradient(matrix),
        (gates + shapes.recipe.peft.is_on) * inner * shapes.width,
        gathered - inner * shapes.width + shapes.weight_gradient(gates * matrix),
    )
    return Cost(_activation(shapes, inner) + shapes.linear(inner, "linear_fc2"), scratch=scratch)


def _activation(shapes: Shapes, inner: float) -> float:
    is_fused = shapes.recipe.megatron.transformer.get("bias_activation_fusion", True)
    return (shapes.model.gates if is_fused else shapes.model.gates**2) * inner * shapes.width


def _routed(shapes: Shapes) -> Cost:
    """With the tokens shared evenly over the ranks."""
    model, moe, sizes = shapes.model, shapes.model.moe, shapes.sizes
    rows = shapes.own_tokens * moe.top_k * moe.load * sizes.expert_tensor
    inputs, inner = rows * model.hidden_size, rows * moe.ffn_hidden_size / sizes.expert_tensor
    kept = shapes.linear(inputs) + _activation(shapes, inner) + rows * (FP32 + 2 * INDEX)
    if not (shapes.has_engine and shapes.recomputes("moe_act")):
        kept += shapes.linear(inner)
    if model.activation == "gelu":  # its result is kept too, to be weighed by the router
        kept += inner * shapes.width
    # On their way back, tokens are sorted, exchanged and unsorted: each step copies the one before.
    in_transit = 3 * inputs * shapes.width
    if moe.dispatcher == "allgather":
        in_transit += 2 * shapes.stream * sizes.expert * sizes.expert_tensor
    return Cost(
        experts=kept + _router(shapes), scratch=max(in_transit, shapes.model.gates * inner * shapes.width)
    )


def _router(shapes: Shapes) -> float:
    """For each token and expert: its score, again for each loss, and its place in the sorted order."""
    moe = shapes.model.moe
    scores = 1 + (moe.balancing != "none") * (1 + (moe.score == "sigmoid")) + bool(moe.z_loss_scale)
    return shapes.whole(moe.experts * (scores * FP32 + INDEX) + moe.top_k * (FP32 + INDEX))
