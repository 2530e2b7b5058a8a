"""The model type `qwen3_moe`."""

from collections.abc import Iterator

from kubetron.huggingface.architectures.decoder import Decoder, expert_width, read_moe
from kubetron.huggingface.architectures.qwen3 import Qwen3
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model


class Qwen3Moe(Qwen3):
    """A Qwen3 with experts, after any number of dense layers."""

    model_type = "qwen3_moe"
    transformers_class = "Qwen3MoeForCausalLM"
    defaults = Decoder.defaults | {"num_key_value_heads": 4, "norm_topk_prob": False}
    limits = Qwen3.limits | {"decoder_sparse_step": (1,)}

    def is_export_type_for(self, model: Model) -> bool:
        return super().is_export_type_for(model) and model.moe.experts > 0

    def read_config(self, config: Json) -> Json:
        fields = super().read_config(config)
        fields["moe"] = read_moe(config) | {
            "ffnHiddenSize": config["moe_intermediate_size"],
            "preSoftmax": not config["norm_topk_prob"],
            "denseLayers": len(config.get("mlp_only_layers") or []),
        }
        return fields

    def unsupported(self, config: Json) -> Iterator[str]:
        yield from super().unsupported(config)
        if (dense := config.get("mlp_only_layers")) and max(dense) >= len(dense):
            yield f"mlp_only_layers: {dense} (dense layers must come first)"

    def write_config(self, model: Model, context: int) -> Json:
        moe = model.moe
        return super().write_config(model, context) | {
            "num_experts_per_tok": moe.top_k,
            "router_aux_loss_coef": moe.aux_loss_scale,
            "num_experts": moe.experts,
            "moe_intermediate_size": expert_width(model),
            "norm_topk_prob": not moe.pre_softmax,
            "decoder_sparse_step": 1,
            "mlp_only_layers": list(range(moe.dense_layers)),
        }
