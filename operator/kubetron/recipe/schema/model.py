"""The schema of `model`: the architecture. A run's checkpoints belong to it, so it is fixed at launch."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from kubetron.recipe.base import Count, CountOrZero, Fraction, Json, NonNegative, Positive, Section
from kubetron.recipe.families import FAMILY_TRAITS, FamilyTraits

# How the experts are computed, and not what they compute: a checkpoint does not depend on these.
SPEED_OPTIONS = {"dispatcher", "grouped_gemm", "permute_fusion", "shared_expert_overlap"}

MAX_LAYERS = 4096
MAX_ENCODER_LAYERS = 256
LLAMA3_CONTEXT = 8192
YARN_CONTEXT = 4096

LayerIndex = Annotated[int, Field(ge=0, le=MAX_LAYERS - 1)]


class Moe(Section):
    """`model.moe`: the experts and the router of the mixture-of-experts layers."""

    experts: CountOrZero = 0
    """Routed experts in each MoE layer; 0 is a dense model."""
    top_k: Count = 2
    """Experts that each token goes to."""
    ffn_hidden_size: CountOrZero = 0
    """The inner width of an expert. 0 takes model.ffnHiddenSize."""
    shared_ffn_hidden_size: CountOrZero = 0
    """The inner width of the shared experts together, which see every token; 0 is none."""
    dense_layers: CountOrZero = 0
    """Layers at the start that have no experts."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """How the router scores the experts. Sigmoid scores are normalized over the chosen ones."""
    pre_softmax: bool = False
    """Whether the softmax is over all experts, and not only the chosen ones."""
    groups: Count = 1
    """Groups of experts, of which the router first picks `groupTopK`; 1 is off."""
    group_top_k: Count = 1
    """Groups that a token's experts may come from."""
    top_k_scale: Positive = 1.0
    """A factor on the routed experts' weights."""
    router_in_fp32: bool = False
    """Whether the router computes in fp32."""
    expert_bias: bool = False
    """Whether a bias on each expert's score, nudged at every step, balances the load."""
    bias_update_rate: Positive = 1e-3
    """The size of that nudge."""
    balancing: Literal["auxLoss", "seqAuxLoss", "none"] = "auxLoss"
    """An auxiliary loss that balances the load over each micro-batch, or over each sequence."""
    aux_loss_scale: NonNegative = 0.01
    """Its weight."""
    z_loss_scale: NonNegative = 0.0
    """The weight of a loss that keeps the router's logits small; 0 is off."""
    capacity_factor: NonNegative = 0.0
    """An expert drops tokens beyond this multiple of an even share; 0 drops none."""
    pad_to_capacity: bool = False
    """Whether each expert's input is padded to that capacity, which makes its shapes static."""
    dispatcher: Literal["alltoall", "allgather", "flex"] = "alltoall"
    """How tokens reach their experts. `flex` needs DeepEP in the image."""
    grouped_gemm: bool = False
    """Whether a rank's experts run in one kernel. It needs Transformer Engine."""
    permute_fusion: bool = False
    """Whether tokens are sorted by a fused kernel. It needs Transformer Engine."""
    shared_expert_overlap: bool = False
    """Whether the shared experts compute while tokens are being dispatched."""

    @property
    def load(self) -> float:
        """The share of the chosen tokens that an expert computes, padding included."""
        return self.capacity_factor if self.pad_to_capacity else min(1, self.capacity_factor or 1)


class Retro(Section):
    """`model.retro`: what RETRO adds to a decoder, an encoder for retrieved text and attention to it."""

    chunk_size: Count = 64
    """Tokens in a chunk. A neighbor has twice as many: a chunk, and the one that followed it."""
    neighbors: Count = 2
    """Neighbors that each chunk reads."""
    encoder_layers: int = Field(4, ge=1, le=MAX_ENCODER_LAYERS)
    """Layers of the neighbors' encoder, which are as wide as the decoder's."""
    encoder_cross_attention: list[LayerIndex] = Field([3], max_length=MAX_ENCODER_LAYERS)
    """The encoder's layers, counted from 0, in which a neighbor attends to the chunk that retrieved it.
    Unless it is set, layers beyond the last become the last."""
    decoder_cross_attention: list[LayerIndex] = Field([3, 5], min_length=1, max_length=MAX_LAYERS)
    """The decoder's layers, counted from 0, that attend to the neighbors. The encoder reads the states that
    enter the first of them. Unless it is set, layers beyond the last become the last."""
    rotary_dim: Count = 32
    """The most values of a head that rotary positions turn."""

    @property
    def neighbor_length(self) -> int:
        return 2 * self.chunk_size

    def retrieved_tokens(self, sequence_length: int) -> int:
        """What the encoder reads for one sequence."""
        return sequence_length // self.chunk_size * self.neighbors * self.neighbor_length


_DEFAULT_RETRO = Retro()


class RopeScaling(Section):
    """`model.rope.scaling`: how rotary positions are stretched for a longer context."""

    type: Literal["none", "llama3", "yarn"] = "none"
    """`llama3` slows the low frequencies as Llama 3.1 does. `yarn` is DeepSeek's, and goes with `mla`."""
    factor: float = Field(8.0, ge=1)
    """How much longer the context is than the one first trained."""
    original_context: Count = Field(
        default_factory=lambda scaling: LLAMA3_CONTEXT if scaling.get("type") == "llama3" else YARN_CONTEXT
    )
    """The context first trained. Default: 8192 with `llama3`, and 4096 with `yarn`."""
    mscale: NonNegative = 1.0
    """With `yarn`: how strongly attention is sharpened for the longer context."""

    @model_validator(mode="before")
    @classmethod
    def _as_format_1_meant_it(cls, values: Any) -> Any:
        """0.1.0 trained `llama3` from 8,192 tokens, whatever it stored. Only it stores `mscale` with that."""
        if isinstance(values, dict) and values.get("type") == "llama3" and "mscale" in values:
            return {name: value for name, value in values.items() if name != "originalContext"}
        return values

    @model_serializer(mode="wrap")
    def _without_unused_mscale(self, serialize: SerializerFunctionWrapHandler) -> Json:
        values: Json = serialize(self)
        if self.type == "llama3":
            values.pop("mscale", None)
        return values


class Rope(Section):
    """`model.rope`: the rotary position embeddings."""

    base: Count = 10_000
    """The base of the rotary frequencies (theta)."""
    scaling: RopeScaling = RopeScaling()
    """Stretches the positions for a longer context."""


class Mla(Section):
    """`model.mla`: the widths of multi-head latent attention."""

    kv_rank: CountOrZero = 0
    """The width that keys and values are compressed to; 0 is ordinary attention."""
    q_rank: CountOrZero = 0
    """The width that queries are compressed to; 0 leaves them whole."""
    rope_head_dim: Count = 64
    """The part of a query or key that holds its position, which comes on top of model.headDim."""
    value_head_dim: CountOrZero = 0
    """The width of one head's values. 0 takes model.headDim."""


class Mtp(Section):
    """`model.mtp`: the multi-token prediction (MTP) layers."""

    layers: int = Field(0, ge=0, le=16)
    """Extra layers, each predicting one token further ahead; 0 is off."""
    loss_scale: NonNegative = 0.1
    """The weight of their mean loss."""


class Bert(Section):
    """`model.bert`: the style and the learned positions of an encoder."""

    style: Literal["huggingface", "megatron"] = "megatron"
    """`huggingface` normalizes after the embedding and after each residual, and has token types, a pooler
    and a sentence-pair loss. `megatron` normalizes before each block, and has the masked-token loss alone."""
    max_positions: Count = 512
    """Learned position embeddings, and so the longest sequence."""


class Model(Section):
    """`model`: the whole architecture."""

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
    def traits(self) -> FamilyTraits:
        return FAMILY_TRAITS[self.family]

    @property
    def has_biases(self) -> bool:
        return self.traits.has_biases

    @property
    def is_post_norm(self) -> bool:
        """Whether its norms follow the embedding and each residual, as in Hugging Face's BERT."""
        return self.family == "bert" and self.bert.style == "huggingface"

    @property
    def key_head_dim(self) -> int:
        """The whole width of one head's queries and keys."""
        return self.head_dim + self.mla.rope_head_dim if self.mla.kv_rank else self.head_dim

    @property
    def value_head_dim(self) -> int:
        """The width of one head's values."""
        return (self.mla.kv_rank and self.mla.value_head_dim) or self.head_dim

    @property
    def gates(self) -> int:
        """The matrices that lead into a feed-forward block's activation."""
        return 2 if self.activation == "swiglu" else 1

    @model_serializer(mode="wrap")
    def _without_unused_retro(self, serialize: SerializerFunctionWrapHandler) -> Json:
        """Leaves out `retro` where it has no effect.

        That is the stored form of launch.json, run.json and recipe.yaml, and what a launch's hash covers.
        With the section, a running job whose launch is resolved again would get a new hash, and restart.
        """
        values: Json = serialize(self)
        if self.family != "retro" and self.retro == _DEFAULT_RETRO:
            values.pop("retro", None)
        return values

    def fingerprint(self) -> Json:
        """All that a run's checkpoints depend on."""
        return self.model_dump(mode="json", by_alias=True, exclude={"moe": SPEED_OPTIONS})
