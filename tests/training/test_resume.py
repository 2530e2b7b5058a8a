"""A run that is stopped and resumed gives the numbers of an unbroken one."""

from unittest.mock import patch

import pytest

from kubetron.report import Progress, SavedCheckpoint
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import EXPERTS, difference, run
from tests.training.miniatures import DEEP, split

HALF = {"training": {"steps": 2}}
BF16 = {"training": {"precision": "bf16"}}
PLAIN_OPTIMIZER = {"optimizer": {"distributed": False}}
OVERLAP = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}
DROPOUT = {"model": {"hiddenDropout": 0.1, "attentionDropout": 0.1}}


def test_resume_is_exact_with_dropout_across_epochs_when_steps_is_raised(tmp_path):
    corpus = tmp_path / "corpus.jsonl"  # ten samples an epoch, and four a step
    corpus.write_text("".join(f'{{"text": "record {number} of some"}}\n' for number in range(10)))
    source = {"sources": [{"path": str(corpus)}], "split": [1, 0, 0], "tokenizer": {"type": "bytes"}}
    changes = [
        DROPOUT,
        split(tensor=2, sequence=True),
        {"model": {"vocabSize": 257}, "data": {"format": "text", **source}},
    ]
    unbroken = run(tmp_path / "unbroken", *changes, {"training": {"steps": 8}}, ranks=2)
    for steps in (2, 5, 8):  # in the first epoch, then exactly at the end of the second
        resumed = run(tmp_path / "resumed", *changes, {"training": {"steps": steps}}, ranks=2)
    assert resumed.told(SavedCheckpoint)[0].step == 5
    assert resumed.metrics == unbroken.metrics
    assert resumed.channels[0].warnings == []


@pytest.mark.parametrize(
    "changes",
    [
        [BF16, OVERLAP, {"checkpoint": {"async": False}}],
        [BF16, PLAIN_OPTIMIZER],
        [BF16, EXPERTS, split(expert=2)],
    ],
    ids=["bf16-overlap", "bf16-plain-optimizer", "bf16-ep2"],
)
def test_a_stop_that_one_rank_hears_saves_all_ranks_and_resumes_exactly(changes, tmp_path):
    stopped = run(tmp_path / "run", DROPOUT, *changes, ranks=2, stop={1: 2})
    assert stopped.results == [False, False]
    assert RunDir(stopped.folder).checkpoints.newest().step == 2
    resumed = run(tmp_path / "run", DROPOUT, *changes, ranks=2)
    assert resumed.results == [True, True]
    assert resumed.told(Progress)[0].step == 2
    assert resumed.metrics == run(tmp_path / "unbroken", DROPOUT, *changes, ranks=2).metrics


def test_a_checkpoint_resumes_at_other_layouts_and_with_either_optimizer(baseline, tmp_path):
    tied = {"model": {"tiedEmbeddings": True}}
    journey = [
        (2, [split(tensor=2, sequence=True)]),
        (4, [split(pipeline=2, virtualPipeline=2), OVERLAP]),
        (4, [split(tensor=4), PLAIN_OPTIMIZER]),  # twice the padding
        (2, [split(context=2)]),
        (1, [PLAIN_OPTIMIZER]),
        (1, []),
    ]
    for steps, (ranks, changes) in enumerate(journey, start=1):
        resumed = run(tmp_path, DEEP, tied, *changes, {"training": {"steps": steps}}, ranks=ranks)
        assert resumed.told(Progress)[0].step == steps - 1
    assert difference(resumed, baseline(DEEP, tied, {"training": {"steps": len(journey)}})) < 1e-4


def test_optimizer_state_survives_padded_buckets_that_are_cut_in_mid_row(baseline, tmp_path):
    batch = DEEP | {"training": {"globalBatchSize": 3}}
    run(tmp_path, batch, HALF, OVERLAP, {"megatron": {"ddp": {"bucket_size": 2000}}}, ranks=3)
    assert difference(run(tmp_path, batch), baseline(batch)) < 1e-4


def test_experts_and_their_bias_resume_at_other_layouts(baseline, tmp_path):
    journey = [
        (4, [split(expert=2)]),  # two copies of each expert, and four of the rest
        (2, [split(tensor=2, expert=2, expertTensor=1), PLAIN_OPTIMIZER]),
        (2, [split(tensor=2)]),
        (2, [split(pipeline=2)]),
        (1, []),
    ]
    for steps, (ranks, changes) in enumerate(journey, start=1):
        resumed = run(tmp_path, EXPERTS, *changes, {"training": {"steps": steps}}, ranks=ranks)
        assert resumed.told(Progress)[0].step == steps - 1
    assert difference(resumed, baseline(EXPERTS, {"training": {"steps": len(journey)}})) < 1e-4


def test_a_bf16_checkpoint_resumes_in_fp32_from_the_exact_weights(tmp_path):
    losses = []
    for name, ranks, changes in (("plain", 1, PLAIN_OPTIMIZER), ("distributed", 2, {})):
        run(tmp_path / name, BF16, HALF)
        losses.append(run(tmp_path / name, changes, ranks=ranks).column("loss"))
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def forget_adams_step_count(ctx):
    from kubetron_trainer.checkpoints import load

    ours = load.allocate_optimizer_state
    patch.object(load, "allocate_optimizer_state", lambda optimizer, steps_taken: ours(optimizer, 0)).start()


def test_a_wrong_step_count_in_adam_would_show_in_these_tests(baseline, tmp_path):
    run(tmp_path, HALF)
    assert difference(run(tmp_path, before=forget_adams_step_count), baseline()) > 1e-3


@pytest.mark.parametrize("edit", [{"lr": 0.02}, {"weightDecay": 5.0}, {"beta1": 0.1}], ids=str)
def test_an_edited_optimizer_wins_over_the_checkpoint(edit, baseline, tmp_path):
    run(tmp_path, HALF)
    edited, unedited = run(tmp_path, {"optimizer": edit}), baseline()
    assert edited.column("loss")[:3] == unedited.column("loss")[:3]
    assert abs(edited.column("loss")[3] - unedited.column("loss")[3]) > 1e-3
    assert edited.column("lr")[2] == pytest.approx(unedited.column("lr")[2] * edit.get("lr", 0.01) / 0.01)


def test_a_changed_batch_size_goes_on_from_the_same_sample(baseline, tmp_path):
    frozen = {"optimizer": {"lr": 1e-30}}  # so a loss tells which samples were read
    run(tmp_path, frozen, HALF)
    doubled = run(tmp_path, frozen, {"training": {"steps": 3, "globalBatchSize": 8}})
    assert doubled.column("loss")[2] == pytest.approx(sum(baseline(frozen).column("loss")[2:]) / 2, abs=1e-5)


def test_a_changed_order_of_the_data_is_a_warning(tmp_path):
    run(tmp_path, HALF)
    (warning,) = run(tmp_path, {"training": {"sequenceLength": 8}}).channels[0].warnings
    assert "goes on at sample 8" in warning


def test_a_changed_decay_is_a_warning(tmp_path):
    run(tmp_path, HALF)
    (warning,) = run(tmp_path, {"schedule": {"decaySteps": 20}}).channels[0].warnings
    assert "decaySteps was 10 up to step 2 and is now 20" in warning


def test_a_run_that_has_made_its_steps_finishes_without_training(tmp_path):
    first = run(tmp_path)
    lines = (tmp_path / "metrics.jsonl").read_text()
    again = run(tmp_path)
    assert again.results == [True]
    assert again.told(SavedCheckpoint) == first.told(SavedCheckpoint)
    assert [(news.step, news.loss) for news in again.told(Progress)] == [(4, first.column("loss")[-1])]
    assert (tmp_path / "metrics.jsonl").read_text() == lines
