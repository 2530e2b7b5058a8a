"""The detector, on seeded curves and on those in loss_curves.json.

Those are of this trainer: one layer of width 32, on pydoc's bytes or made-up questions, in batches of 4
(BERT and the questions, of 1), at a rate of 0.003 unless the name has another.
"""

import json
import math
import random
from pathlib import Path

import pytest

from kubetron.recipe.schema.finetune import InitFrom
from kubetron_trainer.storage.train_state import LossTrend
from kubetron_trainer.training.divergence import PATIENCE_STEPS, DivergenceDetector, has_diverged
from tests.support.recipes import recipe_of, tiny

CURVES = json.loads(Path(__file__).with_name("loss_curves.json").read_text())
TUNED = ("batch of one", "second warm-up", "rate 3 after initFrom")
LARGE = 128_256


def detector(batch=4, vocabulary=300, data="first", *, is_tuning=False):
    recipe = recipe_of(tiny(model={"vocabSize": vocabulary}, training={"globalBatchSize": batch}))
    origin = InitFrom(checkpoint="base") if is_tuning else InitFrom()
    return DivergenceDetector(recipe.model_copy(update={"init_from": origin}), data)


def follow(losses, watcher, trend=None, first=1):
    """The trend after each step."""
    return [trend := watcher.after_step(trend, step, loss) for step, loss in enumerate(losses, first)]


def failing_steps(trends, *, as_last):
    return [step for step, trend in enumerate(trends, 1) if has_diverged(trend, is_last_step=as_last)]


def pretraining(draw, steps):
    return [2.2 + 9.6 / (1 + step / 40) + draw.gauss(0, 0.03) for step in range(steps)]


@pytest.mark.parametrize(
    ("name", "batch"),
    [("text", 4), ("batch of one", 1), ("bert", 1), ("experts", 4), ("fp16", 4), ("second warm-up", 4)],
)
def test_a_healthy_run_could_end_at_any_step(name, batch):
    trends = follow(CURVES[name], detector(batch, is_tuning=name in TUNED))
    assert failing_steps(trends, as_last=True) == []
    assert max(step - trend.healthy_step for step, trend in enumerate(trends, 1)) < 10


@pytest.mark.parametrize("name", ["4 steps at 0.5", "rate 0.3"])
def test_a_spike_that_passes_holds_the_healthy_step_until_it_has(name):
    trends = follow(CURVES[name], detector())
    assert failing_steps(trends, as_last=False) == []
    assert (trends[206].suspect_step, trends[206].healthy_step) == (202, 200)
    assert not trends[-1].has_exploded
    assert trends[-1].healthy_step > 250


@pytest.mark.parametrize(
    ("name", "healthy"),
    [("rate 3 from step 21", 20), ("rate 3 from step 201", 200), ("rate 3", 0), ("rate 3 after initFrom", 0)],
)
def test_an_explosion_fails_a_run_wherever_it_ends_and_names_the_last_healthy_step(name, healthy):
    trends = follow(CURVES[name], detector(is_tuning=name in TUNED))
    assert failing_steps(trends, as_last=True) == list(range(healthy + 2, len(trends) + 1))
    assert (trends[-1].healthy_step, trends[-1].suspect_step) == (healthy, healthy + 2)
    assert failing_steps(trends, as_last=False)[0] == healthy + 1 + PATIENCE_STEPS


NOISE = {
    "near zero, rarely large": lambda draw: (
        draw.uniform(2, 15) if draw.random() < 0.03 else draw.random() / 50
    ),
    "two kinds": lambda draw: draw.gauss(8, 1) if draw.random() < 0.4 else draw.random() / 10,
    "long tail": lambda draw: min(25, draw.lognormvariate(0, 1)),
    "wide": lambda draw: draw.uniform(0, 9),
}


@pytest.mark.parametrize("vocabulary", [300, LARGE])
@pytest.mark.parametrize("noise", NOISE)
def test_the_noise_of_a_batch_of_one_fails_no_run_wherever_it_ends(noise, vocabulary):
    watcher, endings = detector(1, vocabulary, is_tuning=True), 0
    for seed in range(20):
        draw = random.Random(seed)
        trends = follow([NOISE[noise](draw) for _ in range(500)], watcher)
        assert failing_steps(trends, as_last=False) == []
        endings += len(failing_steps(trends, as_last=True))
    assert endings == 0  # of 10,000


@pytest.mark.parametrize("steps_left", [1, 3, 10, 300])
@pytest.mark.parametrize("level", [6, 14])
def test_new_data_may_raise_the_loss_for_good_and_can_then_diverge_too(level, steps_left):
    draw, watcher = random.Random(0), detector(512, LARGE, "second")
    before = follow(pretraining(draw, 1000), detector(512, LARGE))[-1]
    after = follow([draw.gauss(level, 0.1) for _ in range(steps_left)], watcher, before, 1001)
    assert failing_steps(after, as_last=True) == []
    assert after[-1].healthy_step >= 999 + steps_left - 1
    assert follow([2 * level] * 10, watcher, after[-1], 1001 + steps_left)[-1].has_exploded


def test_new_data_does_not_excuse_an_explosion_that_had_begun():
    before = follow(CURVES["rate 3 from step 21"][:25], detector())[-1]
    assert follow([90] * 3, detector(data="second"), before, 26)[-1].healthy_step == 20


@pytest.mark.parametrize("ramp", [1, 30, 1000])
def test_a_large_model_that_falls_back_to_word_counts_has_diverged_though_it_beats_a_guess(ramp):
    draw = random.Random(0)
    rise = [2.5 + 5 * min(1, step / ramp) + draw.gauss(0, 0.03) for step in range(1, ramp + 200)]
    trends = follow(losses := pretraining(draw, 2000) + rise, detector(512, LARGE))
    assert max(rise) < math.log(LARGE)
    assert failing_steps(trends, as_last=False)
    assert trends[-1].healthy_step >= 1999
    assert losses[trends[-1].healthy_step] < 3.5


def test_a_second_warm_up_and_a_large_models_spike_pass():
    draw = random.Random(0)
    warm_up = [2.4 + 1.2 * math.sin(math.pi * step / 2000) + draw.gauss(0, 0.03) for step in range(2000)]
    spike = [2.4 + 9 * math.exp(-step / 60) for step in range(400)]
    trends = follow(pretraining(draw, 2000) + warm_up + spike, detector(512, LARGE))
    assert failing_steps(trends, as_last=False) == []
    assert failing_steps(trends[:4000], as_last=True) == []
    assert trends[-1].healthy_step == 4399


def test_losses_that_are_not_finite_count_as_high():
    trends = follow([None, 5.0, 4.9, None, None], detector())
    assert [trend and trend.has_exploded for trend in trends] == [None, False, False, False, True]


def test_a_trend_that_is_stored_at_every_step_decides_as_one_that_never_is():
    losses, watcher, trend = CURVES["4 steps at 0.5"], detector(), None
    for step, unbroken in enumerate(follow(losses, detector()), 1):
        trend = LossTrend.model_validate_json(
            watcher.after_step(trend, step, losses[step - 1]).model_dump_json()
        )
        assert trend == unbroken
