"""Megatron FSDP gives the numbers of one rank, and shares its checkpoints with every other layout."""

import pytest

from kubetron.report import Progress
from tests.training.harness import EXPERTS, difference, run
from tests.training.miniatures import DEEP

TOLERANCE = 1e-4
EVALUATED = {"evaluation": {"everySteps": 2, "batches": 2}}
BF16 = {"training": {"precision": "bf16"}}
TIED = {"model": {"tiedEmbeddings": True}}
RECOMPUTED = {"training": {"recompute": {"granularity": "full"}}}
DEEPSEEK = {
    "model": {
        "kvHeads": 4,
        "mla": {"qRank": 16, "kvRank": 16, "ropeHeadDim": 4},
        "mtp": {"layers": 1},
        "moe": {"denseLayers": 1},
    }
}


def sharded(**sizes):
    return {"parallelism": {"fsdp": True} | sizes}


LAYOUTS = {
    "fsdp2": (2, [DEEP], [sharded()]),
    "fsdp-cp2-tied-recomputed": (2, [DEEP, TIED], [sharded(context=2), RECOMPUTED]),
    "fsdp2-tp2-sp": (4, [], [sharded(tensor=2, sequence=True)]),
    "fsdp-deepseek-tp2-ep2": (4, [EXPERTS, DEEPSEEK], [sharded(tensor=2, expert=2, expertTensor=1)]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_sharded_layout_matches_the_single_rank(name, baseline, tmp_path):
    ranks, model, layout = LAYOUTS[name]
    gap = difference(run(tmp_path, EVALUATED, *model, *layout, ranks=ranks), baseline(EVALUATED, *model))
    print(f"gap of {name}: {gap:.1e}")
    assert gap < TOLERANCE


def test_a_run_resumes_with_fsdp_switched_on_or_off(baseline, tmp_path):
    journey = [(2, sharded(expert=2)), (1, {}), (4, sharded(tensor=2)), (2, sharded()), (1, {})]
    for steps, (ranks, layout) in enumerate(journey, start=1):
        resumed = run(tmp_path, EXPERTS, layout, {"training": {"steps": steps}}, ranks=ranks)
        assert resumed.told(Progress)[0].step == steps - 1
    assert difference(resumed, baseline(EXPERTS, {"training": {"steps": len(journey)}})) < TOLERANCE


def test_a_sharded_run_in_bf16_resumes_exactly(tmp_path):
    changes = [BF16, EVALUATED, TIED, sharded()]
    run(tmp_path / "resumed", *changes, ranks=2, stop={0: 1})
    resumed = run(tmp_path / "resumed", *changes, ranks=2)
    assert resumed.metrics == run(tmp_path / "unbroken", *changes, ranks=2).metrics


def test_reducing_in_bf16_does_not_lose_the_sum_of_norms_gradients_over_tensor_ranks(tmp_path):
    """With one replica nothing is reduced, so the type can change no number."""
    changes = [BF16, {"training": {"steps": 1}}, sharded(tensor=2, sequence=True)]
    in_bf16 = run(tmp_path / "bf16", *changes, {"communication": {"gradReduceInFp32": False}}, ranks=2)
    assert difference(in_bf16, run(tmp_path / "fp32", *changes, ranks=2)) < 1e-6


def gloo_threads(ctx, channel):
    import torch

    from kubetron_trainer.distributed import Communicator

    Communicator(ctx, torch.device("cpu"))
    return torch.distributed.new_group()._get_backend(torch.device("cpu")).options._threads


def test_on_the_cpu_a_group_has_one_thread_since_two_corrupt_the_heap(tmp_path):
    assert run(tmp_path, sharded(), ranks=2, work=gloo_threads).results == [1, 1]
