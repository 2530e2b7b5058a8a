"""The architecture. A run's checkpoints belong to it, so it cannot be edited after launch."""

from typing import Literal

from pydantic import Field

from kubetron.recipe.section import Count, Fraction, Positive, Section

MAX_LAYERS = 4096


class RopeScaling(Section):
    type: Literal["none", "llama3"] = "none"
    """`llama3` slows the low frequencies as Llama 3.1 does, from a context of 8,192 tokens."""
    factor: float = Field(8.0, ge=1)
    """How much longer the context is than the one first trained."""


class Rope(Section):
    base: Count = 10_000
    """The base of the rotary frequencies (theta)."""
    scaling: RopeScaling = RopeScaling()
    """Stretches the positions for a longer context."""


class Model(Section):
    family: Literal["gpt"] = "gpt"
    """`gpt` is a decoder-only model, such as Llama."""
    layers: int = Field(ge=1, le=MAX_LAYERS)
    """Transformer layers."""
    hidden_size: Count
    """The width of the residual stream."""
    ffn_hidden_size: Count
    """The inner width of each feed-forward block."""
    attention_heads: Count
    """Query heads."""
    kv_heads: Count = Field(default_factory=lambda model: model.get("attention_heads", 1))
    """Key and value heads. Default: attentionHeads."""
    head_dim: Count = Field(
        default_factory=lambda model: max(1, model.get("hidden_size", 1) // model.get("attention_heads", 1))
    )
    """The width of one head. Default: hiddenSize / attentionHeads."""
    vocab_size: Count
    """Tokens in the vocabulary, before any padding."""
    tied_embeddings: bool = False
    """Whether the output layer shares the embedding's weights."""
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    """The normalization."""
    norm_epsilon: Positive = 1e-5
    """The normalization's epsilon."""
    activation: Literal["swiglu", "gelu"] = "swiglu"
    """The feed-forward activation."""
    rope: Rope = Rope()
    """Rotary position embeddings."""
    hidden_dropout: Fraction = 0.0
    """Dropout on the embedding and on each block's output."""
    attention_dropout: Fraction = 0.0
    """Dropout on the attention weights."""
    init_std: Positive = 0.02
    """The standard deviation of the initial weights."""
