"""The time of a pipeline, against its schedule played pass by pass."""

from random import Random

import pytest

from kubetron.parallelism.pipeline import balanced_stages
from kubetron.planning.time.schedule import StageTime, pipeline_seconds
from tests.support.pipeline import simulated_seconds


@pytest.mark.parametrize(
    ("ranks", "chunks", "count"), [(1, 1, 5), (4, 1, 1), (4, 1, 9), (4, 3, 4), (8, 2, 64)]
)
def test_even_stages_have_the_textbook_bubble(ranks, chunks, count):
    stages, expected = [StageTime(1, 2)] * (ranks * chunks), 3 * (chunks * count + ranks - 1)
    assert pipeline_seconds(stages, ranks, count) == pytest.approx(expected)
    assert simulated_seconds(stages, ranks, count) == expected


def test_uneven_chunks_stall_a_pipeline_whose_ranks_are_even():
    light, heavy = StageTime(1, 2), StageTime(5, 10)
    uneven = [heavy, light, light, light, light, heavy, light, light] * 2
    uneven = [uneven[(at + 2 * (at >= 8)) % 8] for at in range(16)]
    even = [StageTime(2, 4)] * 16
    assert {sum(stage.forward for stage in uneven[rank::4]) for rank in range(4)} == {8}
    assert pipeline_seconds(uneven, 4, 32) == pytest.approx(simulated_seconds(uneven, 4, 32), rel=0.02)
    assert pipeline_seconds(uneven, 4, 32) > 1.1 * pipeline_seconds(even, 4, 32)


def test_real_splits_take_as_long_as_their_schedule():
    random, errors = Random(0), []
    while len(errors) < 100:
        layers, ranks, chunks = random.randint(8, 64), random.choice([2, 3, 4, 8]), random.randint(1, 4)
        if ranks * chunks > layers:
            continue
        count, loss, backward = ranks * random.choice([1, 2, 6]), random.uniform(0.5, 5), random.uniform(1, 3)
        stages = [
            StageTime(
                parts.count("t") + loss * ("L" in parts),
                backward * parts.count("t") + 2 * loss * ("L" in parts),
            )
            for parts in balanced_stages("E" + "t" * layers + "L", ranks, chunks)
        ]
        errors.append(
            abs(pipeline_seconds(stages, ranks, count) / simulated_seconds(stages, ranks, count) - 1)
        )
    assert max(errors) < 0.05
    assert sum(errors) / len(errors) < 0.005
