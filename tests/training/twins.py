"""transformers' model for a recipe, holding our weights. Call these inside a worker."""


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

    (kind, settings), scaling = _kind(model), model.rope.scaling
    config = AutoConfig.for_model(
        kind,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.ffn_hidden_size,
        num_hidden_layers=model.layers,
        num_attention_heads=model.attention_heads,
        num_key_value_heads=model.kv_heads,
        rms_norm_eps=model.norm_epsilon,
        tie_word_embeddings=model.tied_embeddings,
        max_position_embeddings=int(scaling.original_context * scaling.factor),
        rope_parameters=_rope(model.rope),
        use_cache=False,
        **settings,
    )
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )


def _kind(model):
    moe, mla = model.moe, model.mla
    if mla.kv_rank:
        return "deepseek_v3", {
            "q_lora_rank": mla.q_rank or None,
            "kv_lora_rank": mla.kv_rank,
            "qk_nope_head_dim": model.head_dim,
            "qk_rope_head_dim": mla.rope_head_dim,
            "v_head_dim": mla.value_head_dim,
            "first_k_dense_replace": moe.dense_layers,
            "n_routed_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": moe.ffn_hidden_size,
            "n_shared_experts": moe.shared_ffn_hidden_size // moe.ffn_hidden_size,
            "n_group": moe.groups,
            "topk_group": moe.group_top_k,
            "routed_scaling_factor": moe.top_k_scale,
        }
    settings = {"head_dim": model.head_dim}
    if not moe.experts:
        return "qwen3" if model.qk_norm else "llama", settings
    settings["num_experts_per_tok"] = moe.top_k
    if not model.qk_norm:
        return "mixtral", settings | {"num_local_experts": moe.experts}
    settings |= {"moe_intermediate_size": moe.ffn_hidden_size, "norm_topk_prob": not moe.pre_softmax}
    return "qwen3_moe", settings | {"num_experts": moe.experts}


def _rope(rope):
    scaling = rope.scaling
    settings = {
        "none": {"rope_type": "default"},
        "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
        "yarn": {
            "mscale": scaling.mscale,
            "mscale_all_dim": scaling.mscale,
            "original_max_position_embeddings": scaling.original_context,
        },
    }[scaling.type]
    stretch = {} if scaling.type == "none" else {"rope_type": scaling.type, "factor": scaling.factor}
    return {"rope_theta": rope.base} | stretch | settings
