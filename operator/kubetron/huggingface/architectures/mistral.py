"""The model type `mistral`."""

from kubetron.huggingface.architectures.llama import Llama
from kubetron.recipe.schema.model import Model


class Mistral(Llama):
    """A Llama with a sliding window, which must be off."""

    model_type = "mistral"
    transformers_class = "MistralForCausalLM"
    defaults = Llama.defaults | {"num_key_value_heads": 8, "sliding_window": 4096}
    limits = Llama.limits | {"sliding_window": (None,)}

    def is_export_type_for(self, model: Model) -> bool:
        return False  # without its window it is a Llama, and is exported as one
