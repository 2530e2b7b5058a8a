"""RETRO's runs: each layout and precision, resuming, and starting from another run."""

import subprocess
import sys
from itertools import pairwise

import pytest
import yaml

from kubetron.report import Cause
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.recipes import recipe_of, resource
from tests.training.harness import RankError, difference, run, run_recipe
from tests.training.miniatures import RETRO, split
from tests.training.test_retro_model import LLAMA_LIKE

DROPOUT = {"model": {"hiddenDropout": 0.1, "attentionDropout": 0.1}}
SP = split(tensor=2, sequence=True)
OVERLAPS = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}


def recompute(granularity, **options):
    return {"training": {"recompute": {"granularity": granularity, **options}}}


LAYOUTS = {
    "tp": (2, [split(tensor=2)]),
    "dp": (2, []),
    "sp-dp-overlapped": (4, [SP, OVERLAPS]),
    "selective": (1, [recompute("selective", modules=["core_attn", "mlp"])]),
    "micro-batch": (1, [{"training": {"microBatchSize": 1}}, recompute("full", method="block", layers=2)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_one_rank(layout, baseline, tmp_path):
    ranks, changes = LAYOUTS[layout]
    gap = difference(run(tmp_path, RETRO, *changes, ranks=ranks), baseline(RETRO))
    print(f"gap to one rank: {gap:.1e}")
    assert gap < 2e-5


def test_recomputed_layers_draw_the_dropout_that_they_first_drew(tmp_path):
    kept = run(tmp_path / "kept", RETRO, DROPOUT, SP, ranks=2)
    assert difference(run(tmp_path / "again", RETRO, DROPOUT, SP, recompute("full"), ranks=2), kept) < 2e-5


def test_a_checkpoint_of_two_tensor_ranks_resumes_on_one(baseline, tmp_path):
    run(tmp_path, RETRO, SP, ranks=2, stop={0: 2})
    assert difference(run(tmp_path, RETRO), baseline(RETRO)) < 2e-5


def test_bf16_follows_fp32_to_its_own_precision(baseline, tmp_path):
    rounded = run(tmp_path, RETRO, {"training": {"precision": "bf16"}})
    assert rounded.column("loss") == pytest.approx(baseline(RETRO).column("loss"), abs=0.05)


def test_the_shrunken_preset_finds_its_loss_scale_keeps_its_best_and_resumes_exactly(tmp_path):
    sizes = {"layers": 2, "hiddenSize": 32, "ffnHiddenSize": 48, "attentionHeads": 4, "vocabSize": 32}
    scale = {"initial": 2**14, "growthInterval": 3, "hysteresis": 2}
    recipe = recipe_of(
        {
            "preset": "retro",
            "resources": {"device": "cpu", "devicesPerNode": 1},
            "model": sizes | {"retro": {"chunkSize": 4, "encoderLayers": 1}},
            "training": {"steps": 20, "globalBatchSize": 4, "sequenceLength": 16, "lossScale": scale},
            "optimizer": {"lr": 0.03},
            "schedule": {"warmupSteps": 0, "constantSteps": 0},
            "evaluation": {"everySteps": 4, "batches": 1},
            "logging": {"everySteps": 1, "tensorboard": False},
            "checkpoint": {"keepBest": 2, "keepLast": 1},
        }
    )
    whole = run_recipe(tmp_path / "whole", recipe, 1)
    run_recipe(tmp_path / "parts", recipe, 1, stop={0: 11})
    assert run_recipe(tmp_path / "parts", recipe, 1).metrics == whole.metrics

    scales, losses = whole.column("lossScale"), whole.column("loss")
    changes = {after / before for before, after in pairwise(scales)}
    assert (recipe.training.precision, scales[:2], changes) == ("fp16", [2**14] * 2, {0.5, 1, 2})
    assert losses[-1] < losses[0] - 0.3
    evaluated = {line["step"]: line["validationLoss"] for line in whole.metrics if "validationLoss" in line}
    kept = {int(path.name.split("-")[1]) for path in (whole.folder / "checkpoints").glob("step-*")}
    assert kept == {*sorted(evaluated, key=evaluated.get)[:2], 20}


def starting_from(parent, **options):
    return {"initFrom": {"checkpoint": str(parent.folder), **options}}


def loaded_weights(ctx, channel):
    import torch
    from megatron.core.dist_checkpointing import load_plain_tensors

    from kubetron_trainer.distributed import Communicator

    Communicator(ctx, torch.device("cpu"))
    folders = (ctx.run_dir.path, ctx.run_dir.path / ctx.recipe.init_from.checkpoint)
    ours, theirs = (load_plain_tensors(str(RunDir(folder).checkpoints.newest().path)) for folder in folders)
    weights = [key for key in theirs if key in ours and not key.startswith("optimizer.")]
    return {key: (ours[key] - theirs[key]).abs().max().item() for key in weights}


def test_a_lenient_start_from_a_gpt_takes_its_decoder_and_names_the_rest(baseline, tmp_path):
    gpt = baseline({"model": {"layers": 3}})
    tied, frozen = {"model": {"tiedEmbeddings": True}}, {"optimizer": {"lr": 1e-12}}
    changes = RETRO, LLAMA_LIKE, tied, frozen, starting_from(gpt, strict=False)
    unused, unmatched = run(tmp_path, *changes).channels[0].warnings
    assert unused.endswith("have no place in this model: output_layer.*")
    assert unmatched.partition("start afresh: ")[2].split(", ") == [
        "chunk_norm.*",
        "decoder.layers.mlp.linear_fc1.bias",
        "decoder.layers.mlp.linear_fc2.bias",
        "decoder.layers.self_attention.linear_proj.bias",
        "decoder.layers.self_attention.linear_qkv.bias",
        "decoder_cross_attention.*",
        "encoder.*",
        "encoder_cross_attention.*",
    ]
    (gaps,) = run(tmp_path, *changes, work=loaded_weights).results
    assert (len(gaps), max(gaps.values())) == (8, pytest.approx(0, abs=1e-9))


def test_a_lenient_start_of_a_pipeline_names_what_all_its_stages_leave(baseline, tmp_path):
    gpt = {"model": {"layers": 3, "kvHeads": 4, "norm": "layernorm", "activation": "gelu"}}
    child = run(tmp_path, gpt, split(pipeline=2), starting_from(baseline(RETRO), strict=False), ranks=2)
    unused, unmatched = child.channels[0].warnings
    assert unused.endswith("linear_qkv.bias, decoder_cross_attention.*, encoder.*, encoder_cross_attention.*")
    assert "linear_qkv.weight" not in unused
    assert unmatched.endswith("start afresh: output_layer.*")


def test_an_extracted_nemo_archive_is_refused(tmp_path):
    (tmp_path / "model_config.yaml").write_text("chunk_size: 64")
    with pytest.raises(RankError, match="cannot read NeMo's") as raised:
        run(tmp_path / "run", RETRO, {"initFrom": {"checkpoint": str(tmp_path), "strict": False}})
    assert raised.value.cause is Cause.BAD_CONFIGURATION


def test_the_export_command_refuses_a_retro_run(tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(resource(recipe_of({"preset": "retro"}).to_json())))
    main = "from kubetron.cli.app import main; main()"
    command = [sys.executable, "-c", main, "export", tmp_path, "--output", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "the retro family has no model in transformers" in result.stderr
