"""DeepSeek-V3's whole objective against its definitions, written out over transformers' layers.

Parity between layouts cannot see a small loss that has the wrong weight at all of them.
"""

import pytest

from tests.training.harness import run
from tests.training.miniatures import DEEPSEEK, moe
from tests.training.plain_loop import initial_weights
from tests.training.twins import empty_twin, layer_weights, prefixed, twin, under

SETTINGS = {
    "model": {"mtp": {"layers": 2}},
    "training": {"steps": 3, "microBatchSize": 2},
    "optimizer": {"weightDecay": 0, "clipGrad": 0},
    "schedule": {"type": "constant"},
}


def predictor(model, ours):
    from torch import nn

    one_layer = model.model_copy(
        update={"layers": 1, "moe": model.moe.model_copy(update={"dense_layers": 0})}
    )
    width, body = model.hidden_size, empty_twin(one_layer).model
    del body.embed_tokens
    norms = {name: nn.RMSNorm(width, model.norm_epsilon) for name in ("enorm", "hnorm")}
    parts = nn.ModuleDict(norms | {"eh_proj": nn.Linear(2 * width, width, bias=False), "body": body})
    weights = {f"{name}.weight": ours[f"{name}.weight"] for name in (*norms, "eh_proj")}
    weights |= prefixed("body.layers.0.", layer_weights(under("mtp_model_layer.", ours), model))
    parts.load_state_dict(weights | {"body.norm.weight": ours["final_layernorm.weight"]})
    return parts


def token_losses(main, predictors, tokens, labels):
    """The main loss of each token, and that of each one that a prediction layer has a label for."""
    import torch
    import torch.nn.functional as F

    def losses(states, labels):
        return F.cross_entropy(main.lm_head(states).transpose(1, 2), labels, reduction="none").flatten()

    states = main.model(tokens).last_hidden_state
    first, further = losses(states, labels), []
    for depth, parts in enumerate(predictors, 1):
        ahead = main.model.embed_tokens(F.pad(tokens[:, depth:], (0, depth)))
        joined = parts["eh_proj"](torch.cat([parts["enorm"](ahead), parts["hnorm"](states)], -1))
        states = parts["body"](inputs_embeds=joined).last_hidden_state
        further.append(losses(states[:, :-depth], labels[:, depth:]))
    return first, torch.cat(further)


def balance_loss(logits, settings, tokens_together):
    import torch.nn.functional as F

    scores = F.normalize(logits.sigmoid(), p=1, dim=-1).view(-1, tokens_together, settings.experts)
    chosen = F.one_hot(scores.topk(settings.top_k).indices, settings.experts).sum(2).float()
    return (chosen.mean(1) * scores.mean(1)).sum(1).mean() * settings.experts / settings.top_k


def train_by_definition(ctx, channel):
    import torch

    from kubetron_trainer.data_formats import mock_splits

    recipe, ours = ctx.recipe, initial_weights(ctx)
    model, training, settings = recipe.model, recipe.training, recipe.model.moe
    predictors = [predictor(model, under(f"mtp.layers.{k}.", ours)) for k in range(model.mtp.layers)]
    whole, routed, lines = torch.nn.ModuleList([main := twin(model, ours), *predictors]), {}, []
    for name, module in whole.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda router, _, output: routed.update({router: output}))
    adam = torch.optim.Adam(whole.parameters(), recipe.optimizer.lr, (0.9, 0.95))
    together = training.sequence_length * (
        training.micro_batch_size if settings.balancing == "auxLoss" else 1
    )
    samples, size = mock_splits(recipe).train, training.global_batch_size
    for done in range(training.steps):
        batch = [samples[done * size + row] for row in range(size)]
        rows = (torch.stack([sample[name] for sample in batch]) for name in ("tokens", "labels"))
        first, further = token_losses(main, predictors, *rows)
        balance = torch.stack([balance_loss(logits, settings, together) for logits, *_ in routed.values()])
        z = torch.stack([logits.logsumexp(-1).square().mean() for logits, *_ in routed.values()])
        total = first.mean() + model.mtp.loss_scale * further.sum() / len(first) / model.mtp.layers
        adam.zero_grad()
        (total + settings.aux_loss_scale * balance.sum() + settings.z_loss_scale * z.sum()).backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in whole.parameters()])
        line = {"loss": first, "mtpLoss": further, "auxLoss": balance, "zLoss": z, "gradNorm": norm}
        lines.append({name: values.mean().item() for name, values in line.items()})
        adam.step()
        for router, (*_, chosen) in routed.items():
            load = chosen.flatten().bincount(minlength=settings.experts).float()
            router.e_score_correction_bias += settings.bias_update_rate * (load.mean() - load).sign()
    return lines


@pytest.mark.parametrize("balancing", ["seqAuxLoss", "auxLoss"])
def test_the_losses_and_the_expert_bias_follow_their_definitions(balancing, tmp_path):
    changes = (DEEPSEEK, SETTINGS, moe(balancing=balancing))
    (expected,) = run(tmp_path / "defined", *changes, work=train_by_definition).results
    pairs = zip(run(tmp_path / "ours", *changes).metrics, expected, strict=True)
    gap = max(abs(ours[name] - value) for ours, theirs in pairs for name, value in theirs.items())
    print(f"gap to the definitions with {balancing}: {gap:.1e}")
    assert gap < 5e-5
