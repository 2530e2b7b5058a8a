"""The model type `qwen3`."""

from kubetron.huggingface.architectures.base import OFF
from kubetron.huggingface.architectures.llama import Llama
from kubetron.huggingface.tensors import Tensors, weight
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model


class Qwen3(Llama):
    """A Llama that normalizes each head's queries and keys."""

    model_type = "qwen3"
    transformers_class = "Qwen3ForCausalLM"
    defaults = Llama.defaults | {"num_key_value_heads": 32, "head_dim": 128}
    limits = Llama.limits | {"use_sliding_window": OFF}

    def is_export_type_for(self, model: Model) -> bool:
        return model.qk_norm

    def read_config(self, config: Json) -> Json:
        return super().read_config(config) | {"qkNorm": True}

    def attention_tensors(self, model: Model, module: str) -> Tensors:
        return super().attention_tensors(model, module) | {
            "q_layernorm.weight": weight(f"{module}.q_norm", model.head_dim),
            "k_layernorm.weight": weight(f"{module}.k_norm", model.head_dim),
        }
