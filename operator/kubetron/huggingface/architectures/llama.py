"""The model type `llama`."""

from kubetron.huggingface.architectures.decoder import Decoder
from kubetron.huggingface.tensors import Fused, Tensors, weight
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model


class Llama(Decoder):
    """A dense decoder with grouped-query attention. A model that suits no other type is exported as one."""

    model_type = "llama"
    transformers_class = "LlamaForCausalLM"
    rope_scaling = "llama3"
    input_norm_key = "self_attention.linear_qkv.layer_norm_weight"

    def is_export_type_for(self, model: Model) -> bool:
        return True

    def read_config(self, config: Json) -> Json:
        return super().read_config(config) | {
            "kvHeads": config.get("num_key_value_heads") or config["num_attention_heads"],
            **({"headDim": config["head_dim"]} if config.get("head_dim") else {}),
            "qkNorm": False,
        }

    def write_config(self, model: Model, context: int) -> Json:
        return super().write_config(model, context) | {"head_dim": model.head_dim}

    def attention_tensors(self, model: Model, module: str) -> Tensors:
        queries, keys = model.attention_heads * model.head_dim, model.kv_heads * model.head_dim
        parts = {f"{module}.{role}_proj.weight": queries if role == "q" else keys for role in "qkv"}
        return {
            "linear_qkv.weight": Fused(parts, model.hidden_size, groups=model.kv_heads),
            "linear_proj.weight": weight(f"{module}.o_proj", model.hidden_size, queries),
        }
