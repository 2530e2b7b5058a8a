"""BERT's tensors, in the `huggingface` style, with the names of BertForPreTraining."""

from kubetron.huggingface.tensors import Fused
from kubetron.recipe.schema.model import Model

EMBEDDING, OUTPUT = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
HEADS = ("cls.", "bert.pooler.")  # which many published models leave out


def tensors_of(model: Model) -> dict[str, Fused]:
    hidden, tokens = model.hidden_size, model.vocab_size
    positions = {"bert.embeddings.position_embeddings.weight": model.bert.max_positions}
    tensors = {
        "embedding.word_embeddings.weight": Fused({EMBEDDING: tokens}, hidden, is_vocabulary=True),
        "embedding.position_embeddings.weight": Fused(positions, hidden),
        "embedding.tokentype_embeddings.weight": Fused(
            {"bert.embeddings.token_type_embeddings.weight": 2}, hidden
        ),
        **_module("embedding.layernorm", "bert.embeddings.LayerNorm", hidden),
    }
    for layer in range(model.layers):
        tensors |= _layer(model, f"encoder.layers.{layer}", f"bert.encoder.layer.{layer}")
    if not model.tied_embeddings:
        tensors["output_layer.weight"] = Fused({OUTPUT: tokens}, hidden, is_vocabulary=True)
    return tensors | {
        **_module("pooler.dense", "bert.pooler.dense", hidden, hidden),
        **_module("binary_head", "cls.seq_relationship", 2, hidden),
        **_module("lm_head.dense", "cls.predictions.transform.dense", hidden, hidden),
        **_module("lm_head.layer_norm", "cls.predictions.transform.LayerNorm", hidden),
        "output_layer.bias": Fused({"cls.predictions.bias": tokens}, is_vocabulary=True),
    }


def modernized(name: str) -> str:
    """The first BERTs have TensorFlow's names for a norm's weights, and a bare encoder has no prefix."""
    prefix = "bert." if name.startswith(("embeddings.", "encoder.", "pooler.")) else ""
    return prefix + name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )


def _layer(model: Model, ours: str, theirs: str) -> dict[str, Fused]:
    hidden, inner = model.hidden_size, model.ffn_hidden_size
    attention = {
        f"{ours}.self_attention.linear_qkv.{kind}": Fused(
            {f"{theirs}.attention.self.{role}.{kind}": hidden for role in ("query", "key", "value")},
            columns,
            groups=model.attention_heads,
        )
        for kind, columns in (("weight", hidden), ("bias", None))
    }
    return attention | {
        **_module(f"{ours}.self_attention.linear_proj", f"{theirs}.attention.output.dense", hidden, hidden),
        **_module(f"{ours}.post_attention_layernorm", f"{theirs}.attention.output.LayerNorm", hidden),
        **_module(f"{ours}.mlp.linear_fc1", f"{theirs}.intermediate.dense", inner, hidden),
        **_module(f"{ours}.mlp.linear_fc2", f"{theirs}.output.dense", hidden, inner),
        **_module(f"{ours}.post_mlp_layernorm", f"{theirs}.output.LayerNorm", hidden),
    }


def _module(ours: str, theirs: str, rows: int, columns: int | None = None) -> dict[str, Fused]:
    return {
        f"{ours}.weight": Fused({f"{theirs}.weight": rows}, columns),
        f"{ours}.bias": Fused({f"{theirs}.bias": rows}),
    }
