"""`HfArchitecture`, the interface of a model type, with what all types have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from kubetron.huggingface.tensors import Tensors
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model, Mtp

# Keys that may be absent, or else must have one of these values.
type Limits = dict[str, tuple[Any, ...]]

OFF = (False, None)


class HfArchitecture(ABC):
    """One `model_type` of transformers: its config.json in both directions, and the names of its tensors.

    A `config` that a method is given has had `defaults` filled in. A method may index it freely: a key that
    is absent, or a value of the wrong type, is reported by `kubetron.huggingface.config.read_config`.
    """

    model_type: ClassVar[str]
    transformers_class: ClassVar[str]
    family: ClassVar[str]
    """The `model.family` that it is a member of."""
    defaults: ClassVar[Json]
    """What transformers assumes of a key that is absent."""
    limits: ClassVar[Limits]
    """The keys of which Kubetron can follow only some values."""
    embedding: ClassVar[str]
    """The name of the token embedding's tensor."""
    output_layer: ClassVar[str]
    """The name of the output layer's tensor."""
    optional_prefixes: ClassVar[tuple[str, ...]] = ()
    """Of the tensors that a published model may lack, which then start afresh."""
    generates_text: ClassVar[bool]

    @abstractmethod
    def is_export_type_for(self, model: Model) -> bool:
        """Whether `model`, which is of this family, has the features that set this type apart."""

    def read_config(self, config: Json) -> Json:
        """The fields of a recipe's `model`."""
        return {
            "layers": config["num_hidden_layers"],
            "hiddenSize": config["hidden_size"],
            "ffnHiddenSize": config["intermediate_size"],
            "attentionHeads": config["num_attention_heads"],
            "vocabSize": config["vocab_size"],
            "tiedEmbeddings": config["tie_word_embeddings"],
        }

    def unsupported(self, config: Json) -> Iterator[str]:
        """The settings by which transformers would compute something other than Kubetron does."""
        yield from outside_limits(config, self.limits)
        if (quantization := config.get("quantization_config")) and not (
            quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size")
        ):
            yield f"quantization_config: {quantization.get('quant_method')} (only block-scaled fp8 is read)"

    def write_config(self, model: Model, context: int) -> Json:
        """A config.json, in the keys that transformers 4 and 5 both read."""
        return {
            "architectures": [self.transformers_class],
            "model_type": self.model_type,
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.ffn_hidden_size,
            "num_hidden_layers": model.layers,
            "num_attention_heads": model.attention_heads,
            "initializer_range": min(model.init_std, 1.0),
            "tie_word_embeddings": model.tied_embeddings,
        }

    def exported(self, model: Model) -> Model:
        """The part of `model` that an export holds. The main output does not depend on the MTP layers."""
        return model.model_copy(update={"mtp": Mtp()})

    def export_warnings(self, model: Model) -> Iterator[str]:
        """How an export of `model` will differ from it, where that is no reason to refuse."""
        if model.mtp.layers != self.exported(model).mtp.layers:
            yield f"the prediction layers are left out, since {self.model_type} has none"

    @abstractmethod
    def tensors(self, model: Model) -> Tensors:
        """Every tensor of `model`, under the names of the hub's files, which transformers and vLLM read."""

    @abstractmethod
    def copies(self, model: Model) -> dict[str, str]:
        """The tensors that the files hold a second time, each with the name of the first."""

    def canonical_name(self, stored: str) -> str:
        """The name in `tensors` of one that a file may hold under an older name."""
        return stored

    def may_skip(self, model: Model, name: str) -> bool:
        """Whether `model` computes the same without a stored tensor that it has no place for."""
        return False


def outside_limits(settings: Json, limits: Limits, prefix: str = "") -> Iterator[str]:
    """Names each of `settings` that has a value which `limits` does not allow."""
    for key, values in limits.items():
        if key in settings and settings[key] not in values:
            yield f"{prefix}{key}: {json.dumps(settings[key])} (only {json.dumps(values[0])})"
