"""The shapes of a model's linear layers, and how parallelism splits each of them.

LoRA's targets, the parameter counts and the estimates of memory, time and FLOPs all read `linear_layers`.
The embedding and the output layer are not in it, since their padding depends on the layout.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from kubetron.recipe.schema.model import Model

type ParallelMode = Literal["column", "row", "latent", "duplicated"]
"""Tensor ranks split a `column` layer's outputs and a `row` layer's inputs, and each holds a `duplicated` one
whole. A `latent` one, MLA's down projection, is `column` in torch, and `duplicated` in Transformer Engine."""


class Sharding(NamedTuple):
    """The numbers of ranks that share the layers. The defaults give the whole model."""

    tensor: int = 1
    expert: int = 1
    expert_tensor: int = 1
    splits_latent: bool = False


class LinearShape(NamedTuple):
    """One linear layer, under Megatron's name for it, before it is split."""

    name: str
    inputs: int
    outputs: int
    mode: ParallelMode
    has_bias: bool = False
    experts: int = 0
    """The routed experts that each have one. EP spreads them, and ETP splits each in place of TP."""

    @property
    def weights(self) -> int:
        """The elements of its matrix."""
        return self.inputs * self.outputs

    def splits(self, sharding: Sharding) -> tuple[int, int]:
        """The ranks that split its inputs, and those that split its outputs."""
        if self.mode == "duplicated" or (self.mode == "latent" and not sharding.splits_latent):
            return 1, 1
        ranks = sharding.expert_tensor if self.experts else sharding.tensor
        return (ranks, 1) if self.mode == "row" else (1, ranks)

    def local_widths(self, sharding: Sharding) -> tuple[float, float]:
        """One rank's inputs and outputs. They are whole numbers in a layout that passes the rules."""
        input_ranks, output_ranks = self.splits(sharding)
        return self.inputs / input_ranks, self.outputs / output_ranks

    def local_weights(self, sharding: Sharding) -> int:
        """The elements of one rank's part of its matrix."""
        input_ranks, output_ranks = self.splits(sharding)
        return self.weights // (input_ranks * output_ranks)

    def local_parameters(self, sharding: Sharding) -> int:
        """What one rank holds of it, with its bias, and for all of that rank's experts."""
        bias = self.outputs // self.splits(sharding)[1] if self.has_bias else 0
        copies = self.experts // sharding.expert if self.experts else 1
        return copies * (self.local_weights(sharding) + bias)


type Block = tuple[LinearShape, ...]
"""The linear layers of one module, in the order that they run."""


class LinearLayers(NamedTuple):
    """A model's linear layers, by the module that holds them. A module that the model lacks is empty."""

    attention: Block
    mlp: Block
    """Of a dense layer."""
    router: Block = ()
    routed_experts: Block = ()
    shared_experts: Block = ()
    mtp: Block = ()
    """What an MTP layer has besides a transformer layer."""
    cross_attention: Block = ()
    lm_head: Block = ()
    """Before a masked language model's output layer."""
    sentence_head: Block = ()
    """The pooler and the classifier of the sentence-pair loss."""


def linear_layers(model: Model) -> LinearLayers:
    """Lists every kind of linear layer that the model has."""
    hidden, moe = model.hidden_size, model.moe
    blocks = {
        "attention": _latent_attention(model) if model.mla.kv_rank else _attention(model),
        "mlp": _mlp(model, model.ffn_hidden_size),
    }
    if moe.experts:
        blocks["router"] = (LinearShape("router", hidden, moe.experts, "duplicated"),)
        blocks["routed_experts"] = _mlp(model, moe.ffn_hidden_size, moe.experts)
    if moe.shared_ffn_hidden_size:
        blocks["shared_experts"] = _mlp(model, moe.shared_ffn_hidden_size)
    if model.mtp.layers:
        blocks["mtp"] = (LinearShape("eh_proj", 2 * hidden, hidden, "column"),)
    if model.traits.has_retrieval:
        blocks["cross_attention"] = _cross_attention(model)
    if model.traits.is_masked_lm:
        blocks["lm_head"] = (LinearShape("dense", hidden, hidden, "duplicated", has_bias=True),)
    if model.is_post_norm:
        blocks["sentence_head"] = (
            LinearShape("dense", hidden, hidden, "duplicated", has_bias=True),
            LinearShape("binary_head", hidden, 2, "duplicated", has_bias=True),
        )
    return LinearLayers(**blocks)


def lora_targets(model: Model) -> dict[str, LinearShape]:
    """The linear layers that can take an adapter, by name. Each transformer layer has one of each."""
    layers = linear_layers(model)
    shapes = layers.attention if model.moe.experts else layers.attention + layers.mlp
    return {shape.name: shape for shape in shapes}


def weights_in(shapes: Iterable[LinearShape]) -> int:
    """The elements of their matrices. Of routed experts, one is counted."""
    return sum(shape.weights for shape in shapes)


def _attention(model: Model) -> Block:
    hidden, bias = model.hidden_size, model.has_biases
    queries, keys = model.attention_heads * model.head_dim, model.kv_heads * model.head_dim
    return (
        LinearShape("linear_qkv", hidden, queries + 2 * keys, "column", bias),
        LinearShape("linear_proj", queries, hidden, "row", bias),
    )


def _latent_attention(model: Model) -> Block:
    hidden, heads, mla = model.hidden_size, model.attention_heads, model.mla
    queries, values = heads * model.key_head_dim, heads * model.value_head_dim
    to_queries: Block = (LinearShape("linear_q_proj", hidden, queries, "column"),)
    if mla.q_rank:
        to_queries = (
            LinearShape("linear_q_down_proj", hidden, mla.q_rank, "latent"),
            LinearShape("linear_q_up_proj", mla.q_rank, queries, "column"),
        )
    return (
        *to_queries,
        LinearShape("linear_kv_down_proj", hidden, mla.kv_rank + mla.rope_head_dim, "latent"),
        LinearShape("linear_kv_up_proj", mla.kv_rank, heads * model.head_dim + values, "column"),
        LinearShape("linear_proj", values, hidden, "row"),
    )


def _cross_attention(model: Model) -> Block:
    hidden, width = model.hidden_size, model.attention_heads * model.head_dim
    return (
        LinearShape("linear_q", hidden, width, "column", has_bias=True),
        LinearShape("linear_kv", hidden, 2 * width, "column", has_bias=True),
        LinearShape("linear_proj", width, hidden, "row"),
    )


def _mlp(model: Model, width: int, experts: int = 0) -> Block:
    hidden, bias = model.hidden_size, model.has_biases
    return (
        LinearShape("linear_fc1", hidden, model.gates * width, "column", bias, experts),
        LinearShape("linear_fc2", width, hidden, "row", bias, experts),
    )
