"""BERT against transformers' BertForPreTraining, and against the planner's count of its parameters."""

from unittest.mock import patch

import pytest

from kubetron.huggingface.config import write_config
from kubetron.planning.parameters import rank_parameters, total_parameters
from tests.training.harness import recipe_of, run, run_recipe
from tests.training.test_bert import STYLES, bert


def as_transformers(ours, model):
    from transformers import BertConfig, BertForPreTraining

    from kubetron.huggingface.architectures.bert import HfBert
    from kubetron_trainer.export.weights import split

    weights, tensors = {}, HfBert().tensors(model)
    for name, value in ours.named_parameters():
        weights |= split(tensors[name], value[: tensors[name].shape[0]])
    weights["cls.predictions.decoder.weight"] = weights["bert.embeddings.word_embeddings.weight"]
    weights["cls.predictions.decoder.bias"] = weights["cls.predictions.bias"]
    config = BertConfig(**write_config(model, 0), pad_token_id=None, attn_implementation="eager")
    theirs = BertForPreTraining(config).eval()
    theirs.load_state_dict(weights)
    return theirs


def compare(ctx, channel):
    import torch

    from kubetron_trainer.data_formats import mock_splits, open_loader
    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.training.engine import Engine

    recipe, device = ctx.recipe, Communicator(ctx, torch.device("cpu")).device
    engine = Engine(recipe, TorchKernels(), device)
    ours = engine.chunks[0].module
    with torch.no_grad():
        for vector in (parameter for parameter in ours.parameters() if parameter.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)  # or a misplaced norm or bias would go unseen
    theirs = as_transformers(ours, recipe.model)
    micro_batches = open_loader(mock_splits(recipe).train, recipe, device).starting_at(0)
    batch = {name: torch.cat([each[name] for each in micro_batches]) for name in micro_batches[0]}
    assert batch["types"].any()
    assert not batch["is_text"].all()
    expected = theirs(
        batch["tokens"],
        attention_mask=batch["is_text"].long(),
        token_type_ids=batch["types"],
        labels=batch["labels"].masked_fill(batch["loss_mask"] == 0, -100),
        next_sentence_label=batch["is_swapped"],
    )
    expected.loss.backward()
    with torch.no_grad():
        logits, pair_logits = ours(batch["tokens"], batch["is_text"], batch["types"], None)
    update = engine.train(1, micro_batches)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    return {
        "logits": (logits[..., : recipe.model.vocab_size] - expected.prediction_logits).abs().max().item(),
        "pair logits": (pair_logits - expected.seq_relationship_logits).abs().max().item(),
        "loss": abs(update.loss.total / update.loss.tokens - expected.loss.item()),
        "gradient norm": abs(update.grad_norm - norm.item()),
    }


def test_the_hugging_face_style_has_the_logits_loss_and_gradients_of_transformers(tmp_path):
    (gaps,) = run(tmp_path, bert("huggingface"), {"training": {"globalBatchSize": 8}}, work=compare).results
    print(gaps)
    assert max(gaps.values()) < 2e-5


def count_parameters(ctx, channel):
    import torch

    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.families.registry import family_of
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.models.build import bare_chunks
    from kubetron_trainer.models.config import transformer_config

    Communicator(ctx, torch.device("cpu"))
    config = transformer_config(ctx.recipe, TorchKernels())
    config.init_model_with_meta_device = True
    patch.object(torch.cuda, "current_device", lambda: "meta").start()
    with torch.device("meta"):
        (chunk,) = bare_chunks(ctx.recipe, family_of(ctx.recipe).chunk, config, TorchKernels())
    assert all(parameter.is_meta for parameter in chunk.parameters())
    return sum(parameter.numel() for parameter in chunk.parameters())


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("style", STYLES)
def test_the_preset_has_the_parameters_that_were_planned(style, stages, tmp_path):
    spec = {
        "preset": "bert_110m",
        "resources": {"device": "cpu", "devicesPerNode": stages},
        "model": {"bert": {"style": style}},
        "parallelism": {"pipeline": stages},
    }
    recipe = recipe_of(base=spec)
    counts = run_recipe(tmp_path, recipe, stages, work=count_parameters).results
    assert counts == [rank_parameters(recipe, stage) for stage in range(stages)]
    assert stages > 1 or counts[0] - total_parameters(recipe) == (30_592 - 30_522) * (768 + 1)  # the padding
