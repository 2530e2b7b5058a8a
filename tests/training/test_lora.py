"""What a LoRA run keeps, and what it must find again when it resumes."""

import shutil
from math import prod

import pytest

from kubetron.planning.parameters import adapter_parameters, rank_adapter_parameters, rank_parameters
from kubetron.recipe import yaml_io
from kubetron.report import Cause
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, difference, in_worker, recipe_of, run
from tests.training.miniatures import split
from tests.training.tuning import LORA

BASE = {"model": {"layers": 2}}
EVALUATED = {"evaluation": {"everySteps": 1, "batches": 1}}
HALF = {"training": {"steps": 2}}


def pretrain(folder, *changes):
    trained = run(folder, BASE, EVALUATED, HALF, *changes)
    (folder / "recipe.yaml").write_text(yaml_io.dump_all([{"spec": recipe_of(BASE).to_json()}]))
    return trained


def over(folder):
    return {"initFrom": {"checkpoint": str(folder)}} | LORA | EVALUATED


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def half_tuned(base, tmp_path_factory):
    return run(tmp_path_factory.mktemp("half"), over(base.folder), HALF, split(tensor=2), ranks=2).folder


@pytest.fixture
def folder(half_tuned, tmp_path):
    return shutil.copytree(half_tuned, tmp_path / "run")


def test_an_adapter_starts_by_changing_nothing(base, tmp_path):
    unmoved = run(tmp_path, over(base.folder), {"training": {"steps": 1}, "schedule": {"warmupSteps": 5}})
    assert unmoved.metrics[0]["validationLoss"] == base.metrics[-1]["validationLoss"]
    assert unmoved.channels[0].warnings == []


def stored_sizes(path):
    from megatron.core.dist_checkpointing.serialization import load_tensors_metadata

    return {key: prod(shard.global_shape) for key, shard in load_tensors_metadata(str(path)).items()}


def test_a_checkpoint_holds_the_adapter_and_its_optimizer_alone(half_tuned):
    sizes = in_worker(stored_sizes, RunDir(half_tuned).checkpoints.newest().path)
    assert all(key.endswith((".lora.a", ".lora.b")) for key in sizes)
    assert sum(sizes.values()) == 4 * adapter_parameters(recipe_of(LORA))


def held_values(ctx, channel):
    import torch

    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.training.engine import Engine

    engine = Engine(ctx.recipe, TorchKernels(), Communicator(ctx, torch.device("cpu")).device)
    (chunk,), (part,) = engine.chunks, engine.optimizer.chained_optimizers
    return {
        "weights": sum(weight.numel() for weight in chunk.parameters()),
        "gradients": sum(buffer.grad_data.numel() for buffer in chunk.buffers),
        "moments": sum(state["exp_avg"].numel() for state in part.optimizer.state.values()),
    }


def test_frozen_weights_have_no_gradient_buffer_and_no_optimizer_state(tmp_path):
    changes = [LORA, split(tensor=2), {"optimizer": {"distributed": False}}]
    held, _ = run(tmp_path, *changes, ranks=2, work=held_values).results
    recipe = recipe_of(*changes, ranks=2)
    adapter = rank_adapter_parameters(recipe, 0)
    assert held == {"weights": rank_parameters(recipe, 0) + adapter, "gradients": adapter, "moments": adapter}


@pytest.mark.parametrize("layout", [split(pipeline=2, virtualPipeline=2), split()], ids=["vpp", "dp"])
def test_an_adapter_resumes_at_another_layout(base, folder, baseline, layout):
    resumed = run(folder, over(base.folder), layout, ranks=2)
    assert difference(resumed, baseline(over(base.folder))) < 2e-5
    assert resumed.channels[0].warnings == []


def test_a_resume_in_bf16_with_dropout_is_exact(base, baseline, tmp_path):
    noisy = [over(base.folder), {"training": {"precision": "bf16"}, "peft": {"dropout": 0.3}}]
    run(tmp_path, *noisy, stop={0: 2})
    assert run(tmp_path, *noisy).metrics == baseline(*noisy).metrics
    assert difference(baseline(*noisy), baseline(*noisy, {"peft": {"dropout": 0}})) > 1e-3


def test_recomputation_draws_the_same_dropout(tmp_path):
    noisy = [LORA, HALF, split(tensor=2), {"peft": {"dropout": 0.3}}]
    recomputed = {"training": {"recompute": {"granularity": "full"}}}
    kept = run(tmp_path / "kept", *noisy, ranks=2)
    assert difference(run(tmp_path / "again", *noisy, recomputed, ranks=2), kept) < 2e-5


def test_a_base_that_has_moved_and_trained_on_is_found_at_its_old_step(base, folder, baseline, tmp_path):
    moved = shutil.copytree(base.folder, tmp_path / "moved")
    pretrain(moved, {"training": {"steps": 3}})
    assert difference(run(folder, over(moved)), baseline(over(base.folder))) < 2e-5


def test_other_weights_beneath_an_adapter_are_refused(folder, tmp_path):
    other = pretrain(tmp_path / "other", {"optimizer": {"lr": 0.0101}})
    with pytest.raises(RankError, match=r"other weights than the adapter .* step 2 of") as raised:
        run(folder, over(other.folder))
    assert raised.value.cause == Cause.FOLDER_MISMATCH


@pytest.mark.parametrize(
    ("edit", "words"),
    [({"alpha": 8}, "peft.alpha 6.0, and not 8.0"), ({"method": "none"}, "peft.method lora, and not none")],
)
def test_another_adapter_is_refused(base, folder, edit, words):
    with pytest.raises(RankError, match=words):
        run(folder, over(base.folder), {"peft": edit})
