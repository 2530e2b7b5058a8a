from types import SimpleNamespace

import pytest

from kubetron.recipe.schema.training import Checkpoint
from kubetron_trainer.checkpoints import interval


@pytest.fixture
def simulate(monkeypatch):
    """Steps of 10 s. Returns the seconds trained before each save, and the warnings."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(interval, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(stalls, **settings):
        settings, warnings, trained, step = Checkpoint.model_validate(settings), [], [], 0
        saves = interval.SaveInterval(settings, warnings.append)
        for stall in stalls:
            trained.append(0)
            while not (trained[-1] and (saves.has_passed or step % (settings.every_steps or 10**9) == 0)):
                step, clock.now, trained[-1] = step + 1, clock.now + 10, trained[-1] + 10
            clock.now += stall
            saves.after_save(step, stall)
        return trained, warnings

    return run


def test_the_clock_starts_when_a_save_ends(simulate):
    assert simulate([20] * 3) == ([900] * 3, [])


def test_slow_saves_stretch_the_interval_with_one_warning_until_they_are_quick_again(simulate):
    trained, (warning,) = simulate([300, 300, 310, 5, 5, 5])
    assert trained == [900, 9700, 9700, 9700, 9700, 900]
    assert "for 300 s, so checkpoint.everyMinutes is stretched from 15 to 162" in warning


def test_one_slow_save_among_quick_ones_stretches_nothing(simulate):
    assert simulate([5, 3000, 5, 5]) == ([900] * 4, [])


def test_every_steps_is_kept_to_and_its_cost_is_told_once(simulate):
    trained, (warning,) = simulate([25] * 5, everySteps=10, everyMinutes=0)
    assert trained == [100] * 5
    assert "checkpoint.everySteps take 20% of the time" in warning
