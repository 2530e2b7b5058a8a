"""The architecture. A run's checkpoints belong to it, so it cannot be edited after launch."""

from typing import Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from kubetron.recipe.experts import SPEED_OPTIONS, Moe
from kubetron.recipe.retro import Retro
from kubetron.recipe.section import Count, CountOrZero, Fraction, Json, NonNegative, Positive, Section

MAX_LAYERS = 4096
NO_RETRO = Retro()


class RopeScaling(Section):
    type: Literal["none", "llama3", "yarn"] = "none"
    """`llama3` slows the low frequencies as Llama 3.1 does, from a context of 8,192 tokens. `yarn` is
    DeepSeek's, and goes with `mla`."""
    factor: float = Field(8.0, ge=1)
    """How much longer the context is than the one first trained."""
    original_context: Count = 4096
    """With `yarn`: the context first trained."""
    mscale: NonNegative = 1.0
    """With `yarn`: how strongly attention is sharpened for the longer context."""


class Rope(Section):
    base: Count = 10_000
    """The base of the rotary frequencies (theta)."""
    scaling: RopeScaling = RopeScaling()
    """Stretches the positions for a longer context."""


class Mla(Section):
    kv_rank: CountOrZero = 0
    """The width that keys and values are compressed to; 0 is ordinary attention."""
    q_rank: CountOrZero = 0
    """The width that queries are compressed to; 0 leaves them whole."""
    rope_head_dim: Count = 64
    """The part of a query or key that holds its position, which comes on top of model.headDim."""
    value_head_dim: CountOrZero = 0
    """The width of one head's values. 0 takes model.headDim."""


class Mtp(Section):
    layers: int = Field(0, ge=0, le=16)
    """Extra layers, each predicting one token further ahead; 0 is off."""
    loss_scale: NonNegative = 0.1
    """The weight of their mean loss."""


class Bert(Section):
    style: Literal["huggingface", "megatron"] = "megatron"
    """`huggingface` normalizes after the embedding and after each residual, and has token types, a pooler
    and a sentence-pair loss. `megatron` normalizes before each block, and has the masked-token loss alone."""
    max_positions: Count = 512
    """Learned position embeddings, and so the longest sequence."""


class Model(Section):
    family: Literal["gpt", "bert", "retro"] = "gpt"
    """`gpt` is a decoder-only model: Llama, Qwen, Mixtral or DeepSeek. `bert` is an encoder with biases and
    learned positions. `retro` is a decoder with biases that also reads retrieved text. For those two,
    layernorm, gelu and tied embeddings are the defaults."""
    layers: int = Field(ge=1, le=MAX_LAYERS)
    """Transformer layers. In the `retro` family, those of the decoder."""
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
    qk_norm: bool = False
    """Whether each head's queries and keys are normalized, as in Qwen3. With `mla`, where it is the default,
    the compressed ones are."""
    rope: Rope = Rope()
    """Rotary position embeddings, for the `gpt` and `retro` families."""
    hidden_dropout: Fraction = 0.0
    """Dropout on the embedding and on each block's output."""
    attention_dropout: Fraction = 0.0
    """Dropout on the attention weights."""
    init_std: Positive = 0.02
    """The standard deviation of the initial weights."""
    moe: Moe = Moe()
    """Mixture-of-experts layers. Its four options that only concern speed may be edited after launch."""
    mla: Mla = Mla()
    """Multi-head latent attention, as in DeepSeek."""
    mtp: Mtp = Mtp()
    """Multi-token prediction, as in DeepSeek-V3."""
    bert: Bert = Bert()
    """For the `bert` family."""
    retro: Retro = Retro()
    """For the `retro` family."""

    @property
    def has_biases(self) -> bool:
        return self.family != "gpt"

    @property
    def gates(self) -> int:
        """The matrices that lead into a feed-forward block's activation."""
        return 2 if self.activation == "swiglu" else 1

    @model_serializer(mode="wrap")
    def _without_unused_retro(self, serialize: SerializerFunctionWrapHandler) -> Json:
        """So that the other families keep the hashes and stored files that they had before this section."""
        values: Json = serialize(self)
        if self.family != "retro" and self.retro == NO_RETRO:
            values.pop("retro", None)
        return values

    def fingerprint(self) -> Json:
        """All that a run's checkpoints depend on."""
        return self.model_dump(mode="json", by_alias=True, exclude={"moe": SPEED_OPTIONS})
