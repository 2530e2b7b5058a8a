"""The single-rank run against code that shares nothing with it: transformers' Llama and torch's AdamW."""

import math

import pytest

from tests.training.harness import run

LLAMA_31 = {
    "model": {"rope": {"base": 500_000, "scaling": {"type": "llama3", "factor": 8}}, "normEpsilon": 1e-3},
    "training": {"steps": 6, "sequenceLength": 64},
    "optimizer": {"beta1": 0.8, "beta2": 0.9, "epsilon": 1e-6, "weightDecay": 0.5, "clipGrad": 0.7},
    "schedule": {"warmupSteps": 2, "decaySteps": 5, "minLrRatio": 0.2},
}
TIED_UNCLIPPED = {"model": {"tiedEmbeddings": True}, "optimizer": {"clipGrad": 0}}


def initial_weights(assignment):
    import torch

    from kubetron_trainer.kernels.plain_torch import TorchKernels
    from kubetron_trainer.training.engine import Engine
    from kubetron_trainer.training.world import World

    device = World(assignment, torch.device("cpu")).device
    (chunk,) = Engine(assignment.recipe, TorchKernels(), device).chunks
    return {name: parameter.detach() for name, parameter in chunk.module.named_parameters()}


def as_llama(ours, model):
    embedding = ours["embedding.word_embeddings.weight"]
    theirs = {
        "model.embed_tokens": embedding[: model.vocab_size],
        "model.norm": ours["decoder.final_layernorm.weight"],
        "lm_head": ours.get("output_layer.weight", embedding)[: model.vocab_size],
    }
    for index in range(model.layers):
        prefix = f"decoder.layers.{index}."
        layer = {name.removeprefix(prefix).removesuffix(".weight"): value for name, value in ours.items()}
        groups = layer["self_attention.linear_qkv"].view(model.kv_heads, -1, model.hidden_size)
        query, key, value = groups.split([groups.size(1) - 2 * model.head_dim, *[model.head_dim] * 2], 1)
        gate, up = layer["mlp.linear_fc1"].chunk(2)
        parts = {
            "input_layernorm": layer["input_layernorm"],
            "self_attn.q_proj": query.flatten(0, 1),
            "self_attn.k_proj": key.flatten(0, 1),
            "self_attn.v_proj": value.flatten(0, 1),
            "self_attn.o_proj": layer["self_attention.linear_proj"],
            "post_attention_layernorm": layer["pre_mlp_layernorm"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": layer["mlp.linear_fc2"],
        }
        theirs |= {f"model.layers.{index}.{name}": value for name, value in parts.items()}
    return {f"{name}.weight": value for name, value in theirs.items()}


def build_llama(model):
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "default", "rope_theta": model.rope.base}
    if model.rope.scaling.type == "llama3":
        rope |= {"rope_type": "llama3", "factor": model.rope.scaling.factor}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = LlamaConfig(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.ffn_hidden_size,
        num_hidden_layers=model.layers,
        num_attention_heads=model.attention_heads,
        num_key_value_heads=model.kv_heads,
        rms_norm_eps=model.norm_epsilon,
        tie_word_embeddings=model.tied_embeddings,
        max_position_embeddings=131_072,
        rope_parameters=rope,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config)


def cosine_share(done, schedule):
    if done < schedule.warmup_steps:
        return done / schedule.warmup_steps
    progress = min(1, (done - schedule.warmup_steps) / (schedule.decay_steps - schedule.warmup_steps))
    return schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2


def train_reference(assignment, link):
    import torch

    from kubetron_trainer.data.mock import mock_splits

    recipe, settings = assignment.recipe, assignment.recipe.optimizer
    llama = build_llama(recipe.model)
    llama.load_state_dict(as_llama(initial_weights(assignment), recipe.model))
    groups = [
        {"params": [weight for weight in llama.parameters() if weight.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0), (2, settings.weight_decay))
    ]
    adam = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.epsilon)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda done: cosine_share(done, recipe.schedule))
    samples, size, lines = mock_splits(recipe).train, recipe.training.global_batch_size, []
    for done in range(recipe.training.steps):
        batch = [samples[done * size + row] for row in range(size)]
        tokens, labels = (torch.stack([sample[name] for sample in batch]) for name in ("tokens", "labels"))
        loss = torch.nn.functional.cross_entropy(llama(tokens).logits.flatten(0, 1), labels.flatten())
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(llama.parameters(), settings.clip_grad or math.inf)
        lines.append({"loss": loss.item(), "gradNorm": norm.item(), "lr": schedule.get_last_lr()[0]})
        adam.step()
        schedule.step()
    return lines


@pytest.mark.parametrize("changes", [LLAMA_31, TIED_UNCLIPPED], ids=["llama-3.1", "tied-unclipped"])
def test_the_single_rank_matches_transformers(changes, baseline, tmp_path):
    (expected,) = run(tmp_path, changes, work=train_reference).results
    pairs = list(zip(baseline(changes).metrics, expected, strict=True))
    gap = max(abs(ours[name] - theirs[name]) for ours, theirs in pairs for name in ("loss", "gradNorm"))
    print(f"gap to transformers: {gap:.1e}")
    assert gap < 2e-5
    assert [ours["lr"] for ours, _ in pairs] == pytest.approx([theirs["lr"] for theirs in expected])


def test_that_comparison_would_notice_a_lost_rope_scaling(baseline):
    unscaled = baseline(LLAMA_31, {"model": {"rope": {"scaling": {"type": "none"}}}})
    assert unscaled.column("gradNorm") != pytest.approx(baseline(LLAMA_31).column("gradNorm"), abs=1e-4)


def weight_spreads(assignment, link):
    return {
        name: (weight.std().item(), weight.sum().item())
        for name, weight in initial_weights(assignment).items()
    }


def test_initial_weights_have_the_asked_spread_scaled_down_on_residual_projections(tmp_path):
    (spreads,) = run(tmp_path, {"model": {"vocabSize": 256}}, work=weight_spreads).results
    matrices = {name: spread for name, spread in spreads.items() if "layernorm" not in name}
    for name, (deviation, _) in matrices.items():
        is_residual = "linear_proj" in name or "linear_fc2" in name
        assert deviation == pytest.approx(0.1 / math.sqrt(2 * 4) if is_residual else 0.1, rel=0.1), name
    assert len(set(matrices.values())) == len(matrices) == 2 + 4 * 4
    assert {spread for name, spread in spreads.items() if name not in matrices} == {(0, 32)}
