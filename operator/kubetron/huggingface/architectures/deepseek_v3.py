"""The model type `deepseek_v3`."""

from collections.abc import Iterator

from kubetron.huggingface.architectures.deepseek import Deepseek, is_dense
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model


class DeepseekV3(Deepseek):
    """A DeepSeek with sigmoid scores, a bias for each expert, groups of experts, and MTP layers."""

    model_type = "deepseek_v3"
    transformers_class = "DeepseekV3ForCausalLM"
    defaults = Deepseek.defaults | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
    limits = Deepseek.limits | {
        "topk_method": ("noaux_tc",),
        "scoring_func": ("sigmoid",),
        "norm_topk_prob": (True,),
    }

    def is_export_type_for(self, model: Model) -> bool:
        return model.mla.kv_rank > 0 and (model.moe.score == "sigmoid" or not model.moe.experts)

    def read_config(self, config: Json) -> Json:
        fields = super().read_config(config)
        if not is_dense(config):
            fields["mtp"] = {
                "layers": config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0))
            }
        return fields

    def read_router(self, config: Json) -> Json:
        return {
            "score": "sigmoid",
            "expertBias": True,
            "groups": config["n_group"] or 1,
            "groupTopK": config["topk_group"] or 1,
        }

    def unsupported(self, config: Json) -> Iterator[str]:
        yield from super().unsupported(config)
        if is_dense(config):
            return
        top_k, router = config["num_experts_per_tok"], self.read_router(config)
        groups, group_top_k = router["groups"], router["groupTopK"]
        if top_k == 1:
            yield "num_experts_per_tok: 1 (Megatron does not normalize a lone score)"
        if group_top_k < groups and top_k // group_top_k != 2:
            yield (
                f"topk_group: {group_top_k} with num_experts_per_tok: {top_k} "
                f"(transformers ranks a group by its 2 best experts, and Megatron by {top_k // group_top_k})"
            )

    def write_config(self, model: Model, context: int) -> Json:
        return super().write_config(model, context) | {
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            "num_nextn_predict_layers": model.mtp.layers,
        }

    def exported(self, model: Model) -> Model:
        """With its MTP layers, for which transformers has a place only in a model with experts."""
        return model if model.moe.experts else super().exported(model)
