"""transformers' model for a recipe, holding our weights. Call these inside a worker.

The weights go by the modules' own names, so that nothing rests on a checkpoint's keys as an export does.
"""

from kubetron.huggingface.config import write_config


def twin(model, ours):
    """`ours` is a state dict of the whole model."""
    theirs = empty_twin(model)
    embedding = ours["embedding.word_embeddings.weight"]
    weights = {
        "model.embed_tokens.weight": embedding[: model.vocab_size],
        "model.norm.weight": ours["decoder.final_layernorm.weight"],
        "lm_head.weight": ours.get("output_layer.weight", embedding)[: model.vocab_size],
    }
    for index in range(model.layers):
        weights |= prefixed(
            f"model.layers.{index}.", layer_weights(under(f"decoder.layers.{index}.", ours), model)
        )
    theirs.load_state_dict(weights)
    return theirs


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


RENAMED = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    "mlp.router": "mlp.gate",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.shared_experts.linear_fc2": "mlp.shared_experts.down_proj",
}


def layer_weights(layer, model):
    import torch

    layer = {name.removesuffix(".weight"): value for name, value in layer.items()}
    query_norm = "self_attn.q_a_layernorm" if model.mla.kv_rank else "self_attn.q_norm"
    renamed = RENAMED | {"self_attention.q_layernorm": query_norm}
    parts = {theirs: layer[ours] for ours, theirs in renamed.items() if ours in layer}
    if not model.mla.kv_rank:
        groups = layer["self_attention.linear_qkv"].view(model.kv_heads, -1, model.hidden_size)
        thirds = groups.split([groups.size(1) - 2 * model.head_dim, *[model.head_dim] * 2], 1)
        parts |= {
            f"self_attn.{name}_proj": rows.flatten(0, 1) for name, rows in zip("qkv", thirds, strict=True)
        }
    for block in ("mlp", "mlp.shared_experts"):
        if f"{block}.linear_fc1" in layer:
            parts[f"{block}.gate_proj"], parts[f"{block}.up_proj"] = layer[f"{block}.linear_fc1"].chunk(2)
    parts = {f"{name}.weight": value for name, value in parts.items()}
    if "mlp.router" in layer:
        for theirs, ours in (("gate_up_proj", "linear_fc1"), ("down_proj", "linear_fc2")):
            experts = [
                layer[f"mlp.experts.local_experts.{index}.{ours}"] for index in range(model.moe.experts)
            ]
            parts[f"mlp.experts.{theirs}"] = torch.stack(experts)
    if "mlp.router.expert_bias" in layer:
        parts["mlp.gate.e_score_correction_bias"] = layer["mlp.router.expert_bias"]
    return parts


def empty_twin(model):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**write_config(model, 16), use_cache=False)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
