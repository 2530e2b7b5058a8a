"""The model type `mixtral`."""

from kubetron.huggingface.architectures.decoder import expert_width, read_moe
from kubetron.huggingface.architectures.llama import Llama
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model


class Mixtral(Llama):
    """A Llama with experts in every layer."""

    model_type = "mixtral"
    transformers_class = "MixtralForCausalLM"
    defaults = Llama.defaults | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1_000_000}
    limits = Llama.limits | {"sliding_window": (None,)}
    moe_module = "block_sparse_moe"
    expert_projections = ("w1", "w3", "w2")

    def is_export_type_for(self, model: Model) -> bool:
        return model.moe.experts > 0

    def read_config(self, config: Json) -> Json:
        return super().read_config(config) | {"moe": read_moe(config)}

    def write_config(self, model: Model, context: int) -> Json:
        return super().write_config(model, context) | {
            "num_experts_per_tok": model.moe.top_k,
            "router_aux_loss_coef": model.moe.aux_loss_scale,
            "num_local_experts": model.moe.experts,
            "intermediate_size": expert_width(model),
            "sliding_window": None,
        }
