import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron_trainer.data.sft.dataset import pack


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=60))
def test_no_sequence_overflows_and_no_two_could_be_one(lengths):
    filled = np.sort(np.bincount(pack(np.array(lengths), 50, seed=1), lengths))
    assert 0 < filled[0] <= filled[-1] <= 50
    assert len(filled) == 1 or filled[0] + filled[1] > 50


def test_examples_of_mixed_lengths_leave_little_room():
    lengths = np.random.RandomState(0).randint(40, 400, 5000)
    assert lengths.sum() / (2048 * (pack(lengths, 2048, seed=1).max() + 1)) > 0.99
