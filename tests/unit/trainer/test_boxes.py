from itertools import product
from math import prod

from hypothesis import given
from hypothesis import strategies as st

from kubetron_trainer.checkpoints.state_dict import boxes


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple), st.data())
def test_boxes_cover_a_flat_range_exactly_and_in_order(shape, data):
    start, end = (data.draw(st.integers(0, prod(shape))) for _ in range(2))
    everything, covered = list(product(*map(range, shape))), []
    found = list(boxes(shape, start, end))
    for box in found:
        assert box.start == start + len(covered)
        covered += product(*(range(at, at + size) for at, size in zip(box.corner, box.shape, strict=True)))
    assert covered == everything[start:end]
    assert len(found) <= 2 * len(shape) - 1
