"""Every tensor of a model, by its numbered key in a checkpoint, with Hugging Face's names for its rows.

Their names are those of the files on the hub, which transformers and vLLM both read.
"""

from kubetron.huggingface.architectures import bert
from kubetron.huggingface.config import model_type
from kubetron.huggingface.tensors import Fused
from kubetron.recipe.schema.model import Model

type Tensors = dict[str, Fused]

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def tensors_of(model: Model) -> Tensors:
    if model.family == "bert":
        return bert.tensors_of(model)
    hidden, tokens = model.hidden_size, model.vocab_size
    tensors = {"embedding.word_embeddings.weight": Fused({EMBEDDING: tokens}, hidden, is_vocabulary=True)}
    for layer in range(model.layers):
        tensors |= _within(f"decoder.layers.{layer}.", _layer(model, layer))
    tensors["decoder.final_layernorm.weight"] = _plain("model.norm", hidden)
    if not model.tied_embeddings:
        tensors["output_layer.weight"] = Fused({OUTPUT: tokens}, hidden, is_vocabulary=True)
    for depth in range(model.mtp.layers):
        tensors |= _within(f"mtp.layers.{depth}.", _prediction_layer(model, model.layers + depth))
    return tensors


def copies_of(model: Model) -> dict[str, str]:
    """Tensors that their files hold a second time, and the name of the first."""
    if model.family == "bert":
        return {} if model.tied_embeddings else {"cls.predictions.decoder.bias": "cls.predictions.bias"}
    shared = {"embed_tokens": EMBEDDING, "shared_head.head": EMBEDDING if model.tied_embeddings else OUTPUT}
    return {
        f"model.layers.{model.layers + depth}.{name}.weight": original
        for depth in range(model.mtp.layers)
        for name, original in shared.items()
    }


def _within(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _plain(name: str, rows: int, columns: int | None = None) -> Fused:
    return Fused({f"{name}.weight": rows}, columns)


def _prediction_layer(model: Model, layer: int) -> Tensors:
    theirs, hidden = f"model.layers.{layer}", model.hidden_size
    return {
        "enorm.weight": _plain(f"{theirs}.enorm", hidden),
        "hnorm.weight": _plain(f"{theirs}.hnorm", hidden),
        "eh_proj.weight": _plain(f"{theirs}.eh_proj", hidden, 2 * hidden),
        **_within("transformer_layer.", _layer(model, layer)),
        "final_layernorm.weight": _plain(f"{theirs}.shared_head.norm", hidden),
    }


def _layer(model: Model, layer: int) -> Tensors:
    theirs, hidden = f"model.layers.{layer}", model.hidden_size
    is_latent, has_experts = model.mla.kv_rank, model.moe.experts and layer >= model.moe.dense_layers
    # A checkpoint keeps a norm under the linear layer that Transformer Engine fuses it with.
    first = "input_layernorm.weight" if is_latent else "self_attention.linear_qkv.layer_norm_weight"
    second = "pre_mlp_layernorm.weight" if has_experts else "mlp.linear_fc1.layer_norm_weight"
    attention = (_latent_attention if is_latent else _attention)(model, f"{theirs}.self_attn")
    mlp = _experts(model, theirs) if has_experts else _mlp(model, f"{theirs}.mlp", model.ffn_hidden_size)
    return {
        first: _plain(f"{theirs}.input_layernorm", hidden),
        **_within("self_attention.", attention),
        second: _plain(f"{theirs}.post_attention_layernorm", hidden),
        **_within("mlp.", mlp),
    }


def _attention(model: Model, theirs: str) -> Tensors:
    queries, keys = model.attention_heads * model.head_dim, model.kv_heads * model.head_dim
    parts = {f"{theirs}.{role}_proj.weight": queries if role == "q" else keys for role in "qkv"}
    norms = {f"{role}_layernorm.weight": _plain(f"{theirs}.{role}_norm", model.head_dim) for role in "qk"}
    return {
        "linear_qkv.weight": Fused(parts, model.hidden_size, groups=model.kv_heads),
        "linear_proj.weight": _plain(f"{theirs}.o_proj", model.hidden_size, queries),
        **(norms if model.qk_norm else {}),
    }


def _latent_attention(model: Model, theirs: str) -> Tensors:
    mla, hidden, heads = model.mla, model.hidden_size, model.attention_heads
    queries, values = heads * (model.head_dim + mla.rope_head_dim), heads * mla.value_head_dim
    compressed = {
        "linear_q_down_proj.weight": _plain(f"{theirs}.q_a_proj", mla.q_rank, hidden),
        "linear_q_up_proj.layer_norm_weight": _plain(f"{theirs}.q_a_layernorm", mla.q_rank),
        "linear_q_up_proj.weight": _plain(f"{theirs}.q_b_proj", queries, mla.q_rank),
    }
    latent = mla.kv_rank + mla.rope_head_dim
    return {
        **(
            compressed
            if mla.q_rank
            else {"linear_q_proj.weight": _plain(f"{theirs}.q_proj", queries, hidden)}
        ),
        "linear_kv_down_proj.weight": _plain(f"{theirs}.kv_a_proj_with_mqa", latent, hidden),
        "linear_kv_up_proj.layer_norm_weight": _plain(f"{theirs}.kv_a_layernorm", mla.kv_rank),
        "linear_kv_up_proj.weight": _plain(
            f"{theirs}.kv_b_proj", heads * model.head_dim + values, mla.kv_rank
        ),
        "linear_proj.weight": _plain(f"{theirs}.o_proj", hidden, values),
    }


def _mlp(model: Model, theirs: str, width: int, *, is_mixtral: bool = False) -> Tensors:
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    parts = {f"{theirs}.{gate}.weight": width, f"{theirs}.{up}.weight": width}
    return {
        "linear_fc1.weight": Fused(parts, model.hidden_size),
        "linear_fc2.weight": _plain(f"{theirs}.{down}", model.hidden_size, width),
    }


def _experts(model: Model, layer: str) -> Tensors:
    moe, is_mixtral = model.moe, model_type(model) == "mixtral"
    theirs = f"{layer}.block_sparse_moe" if is_mixtral else f"{layer}.mlp"
    tensors = {"router.weight": _plain(f"{theirs}.gate", moe.experts, model.hidden_size)}
    if moe.expert_bias:
        tensors["router.expert_bias"] = Fused({f"{theirs}.gate.e_score_correction_bias": moe.experts})
    for expert in range(moe.experts):
        block = _mlp(model, f"{theirs}.experts.{expert}", moe.ffn_hidden_size, is_mixtral=is_mixtral)
        tensors |= _within(f"experts.experts.{expert}.", block)
    if width := moe.shared_ffn_hidden_size:
        tensors |= _within("shared_experts.", _mlp(model, f"{theirs}.shared_experts", width))
    return tensors
