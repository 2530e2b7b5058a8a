"""The rehearsal passes a sound run, and catches what would hang or stall one."""

from functools import partial

import pytest

from tests.rehearsal.matching import (
    Collective,
    Exchange,
    Group,
    MismatchError,
    Trace,
    Transfer,
    Wait,
    communicators,
    match,
)
from tests.rehearsal.results import check_communicators
from tests.rehearsal.variants import for_torch_kernels
from tests.rehearsal.workers import under_torch
from tests.support.recipes import recipe_of
from tests.training.harness import RankError, in_worker

# Few layers of a preset, with every kind of parallelism.
SMALL = recipe_of(
    {
        "preset": "qwen3_30b_a3b",
        "resources": {"nodes": 2},
        "model": {"layers": 4, "moe": {"experts": 16}},
        "parallelism": {"tensor": 2, "context": 2, "pipeline": 2, "virtualPipeline": 2, "expert": 4},
    }
)


def test_a_step_an_evaluation_and_a_save_are_recorded_on_each_role():
    traces, checkpoint = in_worker(under_torch, SMALL)
    calls = [call for call in traces[-1].calls if isinstance(call, Collective)]
    used = {(call.group.name.removesuffix("_PARALLEL_GROUP"), call.operation) for call in calls}

    assert [trace.rank for trace in traces] == [15, 8, 7, 0]
    assert used >= {
        ("TENSOR_MODEL", "reduce_scatter_single"),
        ("CONTEXT", "all_gather_single"),
        ("EXPERT_MODEL", "all_to_all_single"),
        ("EXPERT_DATA", "reduce_scatter_single_coalesced"),
        ("DATA_PARALLEL_GROUP_WITH_CP", "broadcast_coalesced"),
    }
    check_communicators(for_torch_kernels(SMALL), traces)
    assert checkpoint.files == 16 + 2
    assert checkpoint.elements["decoder.layers.mlp.experts.experts.linear_fc2.weight"] == 4 * 16 * 2048 * 768


def reduce_once_more(ranks):
    import torch.distributed as dist

    from kubetron_trainer.training import trainer

    def reduce_loss(comm, loss, reduce=trainer.reduce_loss):
        if dist.get_rank() in ranks:
            comm.barrier()
        return reduce(comm, loss)

    trainer.reduce_loss = reduce_loss


@pytest.mark.parametrize(
    ("ranks", "found"), [([0], "call .* on rank 1, and .* on rank 0"), ([0, 1], "allreduce.* meets ")]
)
def test_a_collective_of_some_ranks_alone_is_caught(ranks, found):
    layout = {"resources": {"devicesPerNode": 4}, "parallelism": {"pipeline": 2}, "model": {"layers": 2}}
    with pytest.raises(RankError, match=f"MismatchError: .*{found}"):
        in_worker(under_torch, recipe_of({"preset": "llama32_1b"} | layout), partial(reduce_once_more, ranks))


def check_chunks_in_pairs():
    """Rank 0 checks a save as torch's planner does."""
    import torch
    from torch.distributed.checkpoint import default_planner, metadata

    from kubetron_trainer.checkpoints import save_plan

    def merge_plans(plans, merge=save_plan.merge_plans):
        tensors = merge(plans)
        for whole, _, corners, shapes in tensors:
            boxes = zip(map(torch.Size, corners.tolist()), map(torch.Size, shapes.tolist()), strict=True)
            chunks = [metadata.ChunkStorageMetadata(*box) for box in boxes]
            entry = metadata.TensorStorageMetadata(
                metadata.TensorProperties(), torch.Size(whole.shape), chunks
            )
            default_planner._validate_global_plan([], metadata.Metadata({whole.key: entry}))
        return tensors

    save_plan.merge_plans = merge_plans


def test_the_quadratic_save_is_caught():
    layout = {"parallelism": {"tensor": 1, "pipeline": 1, "expert": 8}, "model": {"layers": 4}}
    recipe, plan_alone = recipe_of({"preset": "qwen3_30b_a3b"} | layout), partial(under_torch, trains=False)

    chunks = in_worker(plan_alone, recipe).checkpoint.chunks
    with pytest.raises(RankError, match=f"rank 0 makes over .* calls for {chunks} chunks"):
        in_worker(plan_alone, recipe, check_chunks_in_pairs)


WORLD, PIPELINE = Group("world", 4, (0, 1)), Group("pipeline", 2, (0, 1))
FORWARD, BACKWARD = Transfer(0, 1, (8, 4), "bf16"), Transfer(1, 0, (8, 4), "bf16")


def summed(group, elements=1, dtype="fp32"):
    return Collective(group, "allreduce", ((elements, dtype),))


def batch(*transfers):
    return Exchange(PIPELINE, transfers, is_batch=True)


def single(transfer, group=PIPELINE):
    return Exchange(group, (transfer,), is_batch=False)


def stages(first, second):
    return [Trace(0, 0, first), Trace(2, 1, second)]


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        ([summed(WORLD, 1)], [summed(WORLD, 2)], "meets"),
        ([summed(WORLD, 1, "bf16")], [summed(WORLD)], "meets"),
        ([summed(WORLD)], [], "deadlock"),
        ([summed(WORLD), summed(PIPELINE)], [summed(PIPELINE), summed(WORLD)], "deadlock"),
        ([batch(FORWARD)], [batch(FORWARD._replace(shape=(4, 8)))], "is received as"),
        ([single(FORWARD), single(BACKWARD), Wait(1)], [single(BACKWARD), single(FORWARD)], "deadlock"),
        ([single(FORWARD), single(FORWARD)], [single(FORWARD)], "nothing answers"),
        ([single(FORWARD), summed(WORLD)], [summed(WORLD), single(FORWARD)], "deadlock"),
        ([single(FORWARD)], [batch(FORWARD)], "deadlock"),
        (
            [summed(PIPELINE), batch(FORWARD), Wait(0), summed(WORLD)],
            [summed(PIPELINE), summed(WORLD), batch(FORWARD)],
            "deadlock",
        ),
    ],
)
def test_calls_that_do_not_fit_are_refused(first, second, found):
    with pytest.raises(MismatchError, match=found):
        match(stages(first, second))


def test_sends_may_cross_in_one_batch_or_on_two_communicators():
    both = [batch(FORWARD, BACKWARD), Wait(0), single(FORWARD), single(BACKWARD, WORLD)]
    traces = stages(
        [*both, single(FORWARD), single(BACKWARD, WORLD), Wait(4), summed(Group("alone", 1, (0,)))],
        [*both, single(BACKWARD, WORLD), single(FORWARD), Wait(3)],
    )
    match(traces)

    assert {group.name for group in communicators(traces[0])} == {
        "pipeline",
        "a pair in pipeline",
        "a pair in world",
    }
