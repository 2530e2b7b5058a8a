import pytest

from kubetron_trainer.data.shuffle import Shuffle


@pytest.mark.parametrize("size", [1, 2, 3, 4, 16, 17, 1000])
def test_a_shuffle_visits_each_place_once(size):
    assert sorted(Shuffle(size, seed=1)[place] for place in range(size)) == list(range(size))


def test_neighbors_are_spread_over_a_huge_range():
    tenths = [Shuffle(10**12, seed=1)[place] // 10**11 for place in range(1000)]
    assert all(60 < tenths.count(tenth) < 140 for tenth in range(10))


@pytest.mark.parametrize("size", [1, 2, 17, 256, 300])
def test_the_whole_order_is_that_of_each_position(size):
    shuffle = Shuffle(size, seed=5)
    assert shuffle.whole().tolist() == [shuffle[position] for position in range(size)]
