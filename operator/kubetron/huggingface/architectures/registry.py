"""The table of model types, and the choice of one for a recipe's `model`."""

from kubetron.huggingface.architectures.base import HfArchitecture
from kubetron.huggingface.architectures.bert import HfBert
from kubetron.huggingface.architectures.deepseek_v2 import DeepseekV2
from kubetron.huggingface.architectures.deepseek_v3 import DeepseekV3
from kubetron.huggingface.architectures.llama import Llama
from kubetron.huggingface.architectures.mistral import Mistral
from kubetron.huggingface.architectures.mixtral import Mixtral
from kubetron.huggingface.architectures.qwen3 import Qwen3
from kubetron.huggingface.architectures.qwen3_moe import Qwen3Moe
from kubetron.recipe.schema.model import Model

# A model is of the last type that suits it, so a type comes after those that it adds features to.
ARCHITECTURES: dict[str, HfArchitecture] = {
    architecture.model_type: architecture
    for architecture in (
        Llama(),
        Mistral(),
        Mixtral(),
        Qwen3(),
        Qwen3Moe(),
        DeepseekV2(),
        DeepseekV3(),
        HfBert(),
    )
}


def architecture_for(model: Model) -> HfArchitecture:
    """The type that is nearest to `model`. `config.export_blockers` says whether it is near enough.

    The model's family must be one that `supports_huggingface`.
    """
    *_, nearest = (
        each
        for each in ARCHITECTURES.values()
        if each.family == model.family and each.is_export_type_for(model)
    )
    return nearest
