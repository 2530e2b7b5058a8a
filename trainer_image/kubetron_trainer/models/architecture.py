"""A model in the words of Megatron's TransformerConfig."""

from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.model import Model


def config_class(model: Model) -> type[TransformerConfig]:
    return TransformerConfig  # type: ignore[no-any-return]


def architecture(model: Model) -> dict[str, Any]:
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_hidden_size,
        "num_attention_heads": model.attention_heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "normalization": {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[model.norm],
        "layernorm_epsilon": model.norm_epsilon,
        "gated_linear_unit": model.activation == "swiglu",
        "activation_func": {"swiglu": F.silu, "gelu": F.gelu}[model.activation],
        "add_bias_linear": model.family == "bert",
        "hidden_dropout": model.hidden_dropout,
        "attention_dropout": model.attention_dropout,
        "init_method_std": model.init_std,
    }
