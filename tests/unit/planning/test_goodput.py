import json
import random

import pytest
from typer.testing import CliRunner

from kubetron.cli.app import app
from kubetron.planning.goodput import RESTART_SECONDS
from kubetron.planning.plan import make_plan
from kubetron.recipe import yaml_io
from tests.support.recipes import recipe_of, resource


def plan_of(hours=None, **checkpoint):
    recipe = recipe_of({"preset": "deepseek_v3", "checkpoint": checkpoint})
    return make_plan(recipe, gpu_hours_per_failure=hours)


def test_deepseek_v3_saves_beside_training_and_twice_within_a_stops_grace():
    plan = plan_of()
    assert plan.goodput.volume_bytes_per_second == pytest.approx(plan.checkpoint_bytes / 300, rel=1e-4)
    assert plan.goodput.stall_seconds < 1


def test_saves_that_hold_training_up_need_a_volume_that_keeps_them_to_three_percent():
    goodput = plan_of(**{"async": False}).goodput
    assert goodput.write_seconds == 27
    assert goodput.stall_seconds / goodput.save_every_seconds == pytest.approx(0.03, rel=0.02)


def test_a_save_must_be_written_before_the_next_by_steps():
    plan = plan_of(everySteps=2)
    assert plan.goodput.write_seconds == pytest.approx(2 * plan.step_seconds, rel=1e-4)


@pytest.mark.parametrize("hours", [1_000, 50_000])
def test_goodput_agrees_with_a_simulation_of_random_failures(hours):
    goodput, draw = plan_of(hours).goodput, random.Random(0).expovariate
    lives = [draw(goodput.failures_per_day / 86_400) for _ in range(20_000)]
    start = RESTART_SECONDS + 2 * goodput.write_seconds  # the load, and the last write
    saves = sum(max(0, life - start) // goodput.save_every_seconds for life in lives)
    kept = saves * (goodput.save_every_seconds - goodput.stall_seconds)
    assert goodput.fraction == pytest.approx(kept / sum(lives), rel=0.01)


def test_a_long_run_that_never_saves_keeps_nothing():
    assert plan_of(everySteps=0, everyMinutes=0).goodput.fraction < 1e-6


def test_plan_gives_both_in_text_and_in_json(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(yaml_io.dump_all([resource({"preset": "deepseek_v3", "data": {"format": "mock"}})]))
    words = ["plan", str(file), "--gpu-hours-per-failure", "2000"]
    text, found = (CliRunner().invoke(app, words + more).stdout for more in ([], ["-o", "json"]))
    goodput = json.loads(found)["goodput"]
    assert goodput["failuresPerDay"] == pytest.approx(1024 * 24 / 2000)
    assert f"{goodput['fraction']:.1%} at one failure in 2,000 GPU-hours" in text
    assert f"{goodput['volumeBytesPerSecond'] / 1e9:.1f} GB/s" in text
