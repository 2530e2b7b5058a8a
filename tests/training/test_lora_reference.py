"""Fine-tuning on one rank against code that shares nothing with it: transformers, peft and torch's AdamW."""

import pytest

from tests.training.harness import run
from tests.training.miniatures import MIXTRAL
from tests.training.plain_loop import initial_weights, train_plainly
from tests.training.tuning import LORA, questions, squad, write_lines
from tests.training.twins import twin

END = 256
# Each step has every example, so the reference needs no order.
WHOLE_EPOCHS = {
    "training": {"steps": 6, "globalBatchSize": 12},
    "schedule": {"type": "constant", "minLrRatio": 1},
    "model": {"layers": 2},
}
FUSED = {
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
}


def with_adapters(model, peft, ours):
    """Megatron fuses q, k and v, and gate and up, so each group shares its A."""
    from peft import LoraConfig, get_peft_model

    targets = [name for names in FUSED.values() for name in names]
    tuned = get_peft_model(model, LoraConfig(r=peft.rank, lora_alpha=peft.alpha, target_modules=targets))
    for index, layer in enumerate(model.model.layers):
        for fused, names in FUSED.items():
            first, *others = (layer.get_submodule(name).lora_A["default"] for name in names)
            first.weight.data.copy_(ours[f"decoder.layers.{index}.{fused}.lora.a"])
            for other in others:
                other.weight = first.weight
    return tuned


def router_losses(all_logits, moe):
    """Of one example, summed over its layers: Switch Transformer's balance, and ST-MoE's z-loss."""
    total = 0
    for logits in all_logits:
        chosen = logits.topk(moe.top_k).indices.flatten().bincount(minlength=moe.experts)
        balance = moe.experts * (chosen / chosen.sum() * logits.softmax(-1).mean(0)).sum()
        total += moe.aux_loss_scale * balance + moe.z_loss_scale * logits.logsumexp(-1).square().mean()
    return total


def objectives(model, moe):
    """The mean loss of the answers' tokens, and the routers' mean loss over all tokens."""
    import torch

    answers = routers = learned = read = 0
    for each in questions():
        prompt = list(f"Context: {each['context']} Question: {each['question']} Answer:".encode())
        answer = [*f" {each['answers']['text'][0]}".encode(), END]
        tokens = torch.tensor([prompt + answer[:-1]])
        output = model(tokens, **({"output_router_logits": True} if moe.experts else {}))
        logits = output.logits[0, -len(answer) :]
        answers += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        routers += router_losses(output.router_logits, moe) * tokens.numel() if moe.experts else 0
        learned, read = learned + len(answer), read + tokens.numel()
    return answers / learned, routers / read


def tune_reference(ctx, channel):
    recipe, ours = ctx.recipe, initial_weights(ctx)
    model = twin(recipe.model, ours)
    model = with_adapters(model, recipe.peft, ours) if recipe.peft.is_on else model
    return train_plainly(recipe, model.parameters(), lambda _: objectives(model, recipe.model.moe))


@pytest.mark.parametrize("changes", [LORA, MIXTRAL], ids=["lora", "all-of-mixtral"])
def test_tuning_follows_the_reference_step_for_step(changes, tmp_path):
    recipe = [squad(write_lines(tmp_path / "questions.jsonl", questions())), WHOLE_EPOCHS, changes]
    (expected,) = run(tmp_path / "theirs", *recipe, work=tune_reference).results
    tuned = run(tmp_path / "ours", *recipe, {"training": {"microBatchSize": 3 if changes is LORA else 1}})

    pairs = zip(tuned.metrics, expected, strict=True)
    gap = max(abs(ours[name] - theirs[name]) for ours, theirs in pairs for name in theirs)
    print(f"gap to the reference: {gap:.1e}")
    assert gap < 2e-5
    assert expected[-1]["loss"] < expected[0]["loss"] - 0.3
