"""The model type `deepseek_v2`."""

from kubetron.huggingface.architectures.base import OFF
from kubetron.huggingface.architectures.deepseek import Deepseek
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model


class DeepseekV2(Deepseek):
    """A DeepSeek whose router takes the best experts by a softmax over all of them."""

    model_type = "deepseek_v2"
    transformers_class = "DeepseekV2ForCausalLM"
    defaults = Deepseek.defaults | {"routed_scaling_factor": 1.0}
    limits = Deepseek.limits | {
        "topk_method": ("greedy",),
        "scoring_func": ("softmax",),
        "norm_topk_prob": OFF,
    }

    def is_export_type_for(self, model: Model) -> bool:
        return model.mla.kv_rank > 0 and model.moe.experts > 0 and model.moe.score == "softmax"

    def read_router(self, config: Json) -> Json:
        return {"preSoftmax": True}

    def write_config(self, model: Model, context: int) -> Json:
        return super().write_config(model, context) | {
            "scoring_func": "softmax",
            "topk_method": "greedy",
            "norm_topk_prob": False,
        }
