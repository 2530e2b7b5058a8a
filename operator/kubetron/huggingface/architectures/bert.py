"""The model type `bert`."""

from typing import ClassVar

from kubetron.huggingface.architectures.base import OFF, HfArchitecture, Limits
from kubetron.huggingface.tensors import Fused, Tensors, weight
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model

_OUTPUT_BIAS = "cls.predictions.bias"


class HfBert(HfArchitecture):
    """The encoder of `model.bert.style: huggingface`, with the tensor names of BertForPreTraining."""

    model_type = "bert"
    transformers_class = "BertForMaskedLM"
    family = "bert"
    defaults: ClassVar[Json] = {
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
    }
    limits: ClassVar[Limits] = {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "type_vocab_size": (2,),
        "is_decoder": OFF,
        "add_cross_attention": OFF,
    }
    embedding = "bert.embeddings.word_embeddings.weight"
    output_layer = "cls.predictions.decoder.weight"
    optional_prefixes = ("cls.", "bert.pooler.")
    generates_text = False

    def is_export_type_for(self, model: Model) -> bool:
        return True

    def read_config(self, config: Json) -> Json:
        return super().read_config(config) | {
            "family": "bert",
            "norm": "layernorm",
            "activation": "gelu",
            "normEpsilon": config["layer_norm_eps"],
            "hiddenDropout": config.get("hidden_dropout_prob", 0.1),
            "attentionDropout": config.get("attention_probs_dropout_prob", 0.1),
            "bert": {"style": "huggingface", "maxPositions": config["max_position_embeddings"]},
        }

    def write_config(self, model: Model, context: int) -> Json:
        return super().write_config(model, context) | {
            "hidden_act": "gelu",
            "layer_norm_eps": model.norm_epsilon,
            "max_position_embeddings": model.bert.max_positions,
            "type_vocab_size": 2,
            "hidden_dropout_prob": model.hidden_dropout,
            "attention_probs_dropout_prob": model.attention_dropout,
        }

    def tensors(self, model: Model) -> Tensors:
        hidden, tokens, positions = model.hidden_size, model.vocab_size, model.bert.max_positions
        tensors = {
            "embedding.word_embeddings.weight": Fused({self.embedding: tokens}, hidden, is_vocabulary=True),
            "embedding.position_embeddings.weight": weight(
                "bert.embeddings.position_embeddings", positions, hidden
            ),
            "embedding.tokentype_embeddings.weight": weight(
                "bert.embeddings.token_type_embeddings", 2, hidden
            ),
            **_with_bias("embedding.layernorm", "bert.embeddings.LayerNorm", hidden),
        }
        for layer in range(model.layers):
            tensors |= _layer_tensors(model, f"encoder.layers.{layer}", f"bert.encoder.layer.{layer}")
        if not model.tied_embeddings:
            tensors["output_layer.weight"] = Fused({self.output_layer: tokens}, hidden, is_vocabulary=True)
        return tensors | {
            **_with_bias("pooler.dense", "bert.pooler.dense", hidden, hidden),
            **_with_bias("binary_head", "cls.seq_relationship", 2, hidden),
            **_with_bias("lm_head.dense", "cls.predictions.transform.dense", hidden, hidden),
            **_with_bias("lm_head.layer_norm", "cls.predictions.transform.LayerNorm", hidden),
            "output_layer.bias": Fused({_OUTPUT_BIAS: tokens}, is_vocabulary=True),
        }

    def copies(self, model: Model) -> dict[str, str]:
        return {} if model.tied_embeddings else {"cls.predictions.decoder.bias": _OUTPUT_BIAS}

    def canonical_name(self, stored: str) -> str:
        """The first BERTs have TensorFlow's names for a norm's weights, and a bare encoder has no prefix."""
        name = stored.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
            "LayerNorm.beta", "LayerNorm.bias"
        )
        return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


def _layer_tensors(model: Model, key: str, module: str) -> Tensors:
    hidden, inner = model.hidden_size, model.ffn_hidden_size
    attention = {
        f"{key}.self_attention.linear_qkv.{kind}": Fused(
            {f"{module}.attention.self.{role}.{kind}": hidden for role in ("query", "key", "value")},
            columns,
            groups=model.attention_heads,
        )
        for kind, columns in (("weight", hidden), ("bias", None))
    }
    return attention | {
        **_with_bias(f"{key}.self_attention.linear_proj", f"{module}.attention.output.dense", hidden, hidden),
        **_with_bias(f"{key}.post_attention_layernorm", f"{module}.attention.output.LayerNorm", hidden),
        **_with_bias(f"{key}.mlp.linear_fc1", f"{module}.intermediate.dense", inner, hidden),
        **_with_bias(f"{key}.mlp.linear_fc2", f"{module}.output.dense", hidden, inner),
        **_with_bias(f"{key}.post_mlp_layernorm", f"{module}.output.LayerNorm", hidden),
    }


def _with_bias(key: str, module: str, rows: int, columns: int | None = None) -> Tensors:
    return {f"{key}.weight": weight(module, rows, columns), f"{key}.bias": Fused({f"{module}.bias": rows})}
