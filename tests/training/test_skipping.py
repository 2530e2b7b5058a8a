"""Steps that make no update: overflows in fp16, and with `checkNan` off, gradients that are not finite."""

import json
from unittest.mock import patch

import pytest

from kubetron.report import Cause
from tests.training.harness import EXPERTS, RankError, run

UNCHECKED = {"training": {"checkNan": False}}


def fp16(steps=4, **scale):
    return {"training": {"precision": "fp16", "steps": steps, "lossScale": scale}}


def _spoil_step_2(ctx, name):
    from kubetron_trainer.training.engine import Engine

    step_once = Engine.train

    def spoiled(engine, step, batch):
        if step != 2 or ctx.rank != ctx.world_size - 1:
            return step_once(engine, step, batch)
        weights = [weight for key, weight in engine.chunks[0].named_parameters() if name in key]
        hooks = [weight.register_hook(lambda grad: grad / 0) for weight in weights]
        update = step_once(engine, step, batch)
        for hook in hooks:
            hook.remove()
        return update

    patch.object(Engine, "train", spoiled).start()


def spoil_a_norm(ctx):
    _spoil_step_2(ctx, "final_layernorm")


def spoil_the_experts(ctx):
    _spoil_step_2(ctx, ".experts.")


def test_fp16_follows_fp32_to_its_own_precision(baseline, tmp_path):
    gentle = {"optimizer": {"lr": 1e-3}}
    rounded, exact = run(tmp_path, fp16(initial=64), gentle, ranks=2), baseline(gentle)
    assert rounded.column("lossScale") == [64] * 4
    assert rounded.column("loss") == pytest.approx(exact.column("loss"), rel=2**-11)
    assert rounded.column("gradNorm") == pytest.approx(exact.column("gradNorm"), rel=2**-8)


@pytest.mark.parametrize("is_distributed", [True, False])
def test_overflows_are_skipped_and_the_scale_and_adams_count_resume_exactly(is_distributed, tmp_path):
    changes = [fp16(12, initial=2**16, growthInterval=2), {"optimizer": {"distributed": is_distributed}}]
    unbroken = run(tmp_path / "unbroken", *changes)
    scales, skipped = unbroken.column("lossScale"), unbroken.column("skipped")
    assert scales[:3] == [2**16, 2**16, 2**15]  # it halves at the second overflow
    first_update = skipped.index(None) + 1
    assert scales[first_update + 1] == 2 * scales[first_update]
    assert [norm is None for norm in unbroken.column("gradNorm")] == [bool(skip) for skip in skipped]
    for line in (unbroken.folder / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)

    for stop in (
        {0: 1},
        {0: first_update - 1},
        None,
    ):  # before Adam has any state, then halfway to a doubling
        resumed = run(tmp_path / "resumed", *changes, stop=stop)
    assert resumed.metrics == unbroken.metrics


def test_an_overflow_in_the_experts_alone_lowers_every_scale(tmp_path):
    changes = [EXPERTS, fp16(initial=64, hysteresis=1), {"parallelism": {"expert": 2}}]
    experts = run(tmp_path / "experts", *changes, ranks=2, before=spoil_the_experts)
    assert experts.column("lossScale") == [64, 64, 32, 32]
    assert experts.metrics == run(tmp_path / "dense", *changes, ranks=2, before=spoil_a_norm).metrics


def test_overflowing_on_and_on_at_the_lowest_scale_is_a_failure(tmp_path):
    with pytest.raises(RankError, match="steps 2 to 21 all overflowed at the lowest loss scale") as failure:
        run(tmp_path, fp16(30, initial=2**31, minimum=2**30, hysteresis=1))
    assert failure.value.cause == Cause.NON_FINITE_LOSS


def test_a_run_that_ends_before_its_scale_has_fallen_fails_and_starts_afresh_once_mended(tmp_path):
    changes = {"checkpoint": {"everySteps": 1}, "export": {"format": "huggingface"}}
    for _ in range(2):
        with pytest.raises(RankError, match=r"every update was skipped.*lossScale\.initial") as failure:
            run(tmp_path, fp16(3), changes)
        assert failure.value.cause == Cause.NON_FINITE_LOSS
        assert [*tmp_path.glob("export"), *tmp_path.glob("checkpoints/*")] == []
    assert run(tmp_path, fp16(3, initial=64), {"optimizer": {"lr": 1e-30}}).column("skipped") == [None] * 3


def test_without_the_check_a_spoiled_step_is_skipped_on_every_rank_with_a_warning(baseline, tmp_path):
    spoiled = run(tmp_path, UNCHECKED, {"logging": {"everySteps": 3}}, ranks=2, before=spoil_a_norm)
    assert spoiled.column("step") == [2, 3, 4]
    assert spoiled.column("skipped") == [True, None, None]
    assert spoiled.column("loss") == pytest.approx(baseline().column("loss")[1:], abs=0.5)
    (warning,) = spoiled.channels[0].warnings
    assert "step 2 is not finite" in warning


def test_without_the_check_a_healthy_run_is_the_same(baseline, tmp_path):
    assert run(tmp_path, UNCHECKED).metrics == baseline().metrics
