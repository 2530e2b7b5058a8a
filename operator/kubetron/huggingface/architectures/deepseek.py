"""What DeepSeek's model types share: latent attention, and the shape of their experts."""

import re
from abc import abstractmethod
from collections.abc import Iterator

from kubetron.huggingface.architectures.decoder import Decoder, expert_width
from kubetron.huggingface.tensors import Tensors, weight
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model

_NORM_EPSILON = 1e-6  # of the latent norms in transformers, whatever the config says


class Deepseek(Decoder):
    """A decoder with multi-head latent attention, and routed and shared experts after some dense layers."""

    limits = Decoder.limits | {"moe_layer_freq": (1,), "rope_interleave": (True,)}
    rope_scaling = "yarn"
    input_norm_key = "input_layernorm.weight"

    def read_config(self, config: Json) -> Json:
        fields = super().read_config(config) | {
            "headDim": config["qk_nope_head_dim"],
            "qkNorm": True,
            "mla": {
                "kvRank": config["kv_lora_rank"],
                "qRank": config["q_lora_rank"] or 0,
                "ropeHeadDim": config["qk_rope_head_dim"],
                "valueHeadDim": config["v_head_dim"],
            },
        }
        if not is_dense(config):
            fields["moe"] = {
                "experts": config["n_routed_experts"],
                "topK": config["num_experts_per_tok"],
                "ffnHiddenSize": config["moe_intermediate_size"],
                "sharedFfnHiddenSize": config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
                "denseLayers": config["first_k_dense_replace"],
                "topKScale": config["routed_scaling_factor"],
                "routerInFp32": True,
                "balancing": "seqAuxLoss",
                "auxLossScale": config.get("aux_loss_alpha", 0.0001),
                **self.read_router(config),
            }
        return fields

    @abstractmethod
    def read_router(self, config: Json) -> Json:
        """The fields of `model.moe` that say how the router picks experts."""

    def write_config(self, model: Model, context: int) -> Json:
        moe, mla, width = model.moe, model.mla, expert_width(model)
        return super().write_config(model, context) | {
            "q_lora_rank": mla.q_rank or None,
            "kv_lora_rank": mla.kv_rank,
            "qk_nope_head_dim": model.head_dim,
            "qk_rope_head_dim": mla.rope_head_dim,
            "v_head_dim": mla.value_head_dim or model.head_dim,
            "first_k_dense_replace": moe.dense_layers if moe.experts else model.layers,
            "moe_layer_freq": 1,
            "n_routed_experts": moe.experts or moe.top_k,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": width,
            "n_shared_experts": moe.shared_ffn_hidden_size // width,
            "n_group": moe.groups,
            "topk_group": moe.group_top_k,
            "routed_scaling_factor": moe.top_k_scale,
        }

    def export_warnings(self, model: Model) -> Iterator[str]:
        yield from super().export_warnings(model)
        if model.norm_epsilon != _NORM_EPSILON:
            yield f"transformers' latent norms have an epsilon of {_NORM_EPSILON}, not model.normEpsilon"

    def attention_tensors(self, model: Model, module: str) -> Tensors:
        mla, hidden, heads = model.mla, model.hidden_size, model.attention_heads
        queries = heads * (model.head_dim + mla.rope_head_dim)
        keys, values = heads * model.head_dim, heads * mla.value_head_dim
        latent = mla.kv_rank + mla.rope_head_dim
        if mla.q_rank:
            query_tensors = {
                "linear_q_down_proj.weight": weight(f"{module}.q_a_proj", mla.q_rank, hidden),
                "linear_q_up_proj.layer_norm_weight": weight(f"{module}.q_a_layernorm", mla.q_rank),
                "linear_q_up_proj.weight": weight(f"{module}.q_b_proj", queries, mla.q_rank),
            }
        else:
            query_tensors = {"linear_q_proj.weight": weight(f"{module}.q_proj", queries, hidden)}
        return query_tensors | {
            "linear_kv_down_proj.weight": weight(f"{module}.kv_a_proj_with_mqa", latent, hidden),
            "linear_kv_up_proj.layer_norm_weight": weight(f"{module}.kv_a_layernorm", mla.kv_rank),
            "linear_kv_up_proj.weight": weight(f"{module}.kv_b_proj", keys + values, mla.kv_rank),
            "linear_proj.weight": weight(f"{module}.o_proj", hidden, values),
        }

    def may_skip(self, model: Model, name: str) -> bool:
        """The MTP layers, which are numbered on from the others."""
        layer = re.match(r"model\.layers\.([0-9]+)\.", name)
        return layer is not None and int(layer[1]) >= model.layers


def is_dense(config: Json) -> bool:
    """Whether the dense layers at the start are all that the model has."""
    return bool(config["first_k_dense_replace"] >= config["num_hidden_layers"])
