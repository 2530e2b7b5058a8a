"""What the decoder-only model types share: everything but the attention."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from kubetron.huggingface.architectures.base import OFF, HfArchitecture, Limits
from kubetron.huggingface.architectures.rope import ScalingType, read_rope, unsupported_rope, write_rope
from kubetron.huggingface.tensors import Fused, Tensors, prefixed, weight
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Decoder(HfArchitecture):
    """A causal language model with RMSNorm, rotary positions and SwiGLU, dense or with experts.

    In the methods that name tensors, `module` is transformers' name for the module that holds them.
    """

    family = "gpt"
    defaults: ClassVar[Json] = {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False}
    limits: ClassVar[Limits] = {"hidden_act": ("silu", "swish"), "attention_bias": OFF, "mlp_bias": OFF}
    embedding = "model.embed_tokens.weight"
    output_layer = "lm_head.weight"
    generates_text = True

    rope_scaling: ClassVar[ScalingType]
    input_norm_key: ClassVar[str]
    """A layer's first norm. A checkpoint keeps it under the linear layer, if TE fuses the two."""
    moe_module: ClassVar[str] = "mlp"
    expert_projections: ClassVar[tuple[str, str, str]] = _PROJECTIONS
    """A routed expert's gate, up and down projections."""

    def read_config(self, config: Json) -> Json:
        return super().read_config(config) | {
            "normEpsilon": config["rms_norm_eps"],
            "attentionDropout": config.get("attention_dropout") or 0.0,
            "rope": read_rope(config, self.rope_scaling),
        }

    def unsupported(self, config: Json) -> Iterator[str]:
        yield from super().unsupported(config)
        yield from unsupported_rope(config, self.rope_scaling)

    def write_config(self, model: Model, context: int) -> Json:
        return super().write_config(model, context) | {
            "num_key_value_heads": model.kv_heads,
            "hidden_act": "silu",
            "rms_norm_eps": model.norm_epsilon,
            "attention_bias": False,
            "attention_dropout": model.attention_dropout,
            **write_rope(model.rope, context),
        }

    def tensors(self, model: Model) -> Tensors:
        hidden, tokens = model.hidden_size, model.vocab_size
        tensors = {
            "embedding.word_embeddings.weight": Fused({self.embedding: tokens}, hidden, is_vocabulary=True)
        }
        for layer in range(model.layers):
            tensors |= prefixed(f"decoder.layers.{layer}.", self.layer_tensors(model, layer))
        tensors["decoder.final_layernorm.weight"] = weight("model.norm", hidden)
        if not model.tied_embeddings:
            tensors["output_layer.weight"] = Fused({self.output_layer: tokens}, hidden, is_vocabulary=True)
        for depth in range(model.mtp.layers):
            tensors |= prefixed(f"mtp.layers.{depth}.", self._mtp_tensors(model, model.layers + depth))
        return tensors

    def copies(self, model: Model) -> dict[str, str]:
        head = self.embedding if model.tied_embeddings else self.output_layer
        return {
            f"model.layers.{model.layers + depth}.{name}.weight": original
            for depth in range(model.mtp.layers)
            for name, original in (("embed_tokens", self.embedding), ("shared_head.head", head))
        }

    def layer_tensors(self, model: Model, layer: int) -> Tensors:
        """One transformer layer's tensors, by their keys within it."""
        module, hidden = f"model.layers.{layer}", model.hidden_size
        if model.moe.experts and layer >= model.moe.dense_layers:
            mlp_norm_key = "pre_mlp_layernorm.weight"
            mlp = self._moe_tensors(model, f"{module}.{self.moe_module}")
        else:
            mlp_norm_key = "mlp.linear_fc1.layer_norm_weight"
            mlp = _mlp_tensors(model, f"{module}.mlp", model.ffn_hidden_size)
        return {
            self.input_norm_key: weight(f"{module}.input_layernorm", hidden),
            **prefixed("self_attention.", self.attention_tensors(model, f"{module}.self_attn")),
            mlp_norm_key: weight(f"{module}.post_attention_layernorm", hidden),
            **prefixed("mlp.", mlp),
        }

    @abstractmethod
    def attention_tensors(self, model: Model, module: str) -> Tensors:
        """One layer's attention tensors, by their keys within `self_attention`."""

    def _moe_tensors(self, model: Model, module: str) -> Tensors:
        moe = model.moe
        tensors = {"router.weight": weight(f"{module}.gate", moe.experts, model.hidden_size)}
        if moe.expert_bias:
            tensors["router.expert_bias"] = Fused({f"{module}.gate.e_score_correction_bias": moe.experts})
        for expert in range(moe.experts):
            mlp = _mlp_tensors(
                model, f"{module}.experts.{expert}", moe.ffn_hidden_size, self.expert_projections
            )
            tensors |= prefixed(f"experts.experts.{expert}.", mlp)
        if width := moe.shared_ffn_hidden_size:
            tensors |= prefixed("shared_experts.", _mlp_tensors(model, f"{module}.shared_experts", width))
        return tensors

    def _mtp_tensors(self, model: Model, layer: int) -> Tensors:
        module, hidden = f"model.layers.{layer}", model.hidden_size
        return {
            "enorm.weight": weight(f"{module}.enorm", hidden),
            "hnorm.weight": weight(f"{module}.hnorm", hidden),
            "eh_proj.weight": weight(f"{module}.eh_proj", hidden, 2 * hidden),
            **prefixed("transformer_layer.", self.layer_tensors(model, layer)),
            "final_layernorm.weight": weight(f"{module}.shared_head.norm", hidden),
        }


def read_moe(config: Json) -> Json:
    """The fields of `model.moe` that Mixtral's config has, and others have taken from it."""
    return {
        "experts": config.get("num_experts") or config["num_local_experts"],
        "topK": config["num_experts_per_tok"],
        "auxLossScale": config.get("router_aux_loss_coef", 0.001),
    }


def expert_width(model: Model) -> int:
    """The inner width of a routed expert."""
    return model.moe.ffn_hidden_size or model.ffn_hidden_size


def _mlp_tensors(
    model: Model, module: str, width: int, projections: tuple[str, str, str] = _PROJECTIONS
) -> Tensors:
    gate, up, down = (f"{module}.{name}" for name in projections)
    return {
        "linear_fc1.weight": Fused({f"{gate}.weight": width, f"{up}.weight": width}, model.hidden_size),
        "linear_fc2.weight": weight(down, model.hidden_size, width),
    }
