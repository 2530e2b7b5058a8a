"""The bar, the curve, and the points that a status keeps for it."""

import io
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from kubetron.cli.views.widgets import Bar, Curve, duration
from kubetron.report import MAX_POINTS, append_loss_point, parse_loss_curve


def drawn(picture, width=80, encoding="utf-8"):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=width)
    console.print(picture)
    return console.file.buffer.getvalue().decode(encoding).splitlines()


def test_a_duration_has_its_two_largest_units():
    expected = {-5: "0 s", 59.6: "1 min", 61: "1 min 1 s", 4350: "1 h 12 min", 90_000: "1 d 1 h"}
    assert {seconds: duration(seconds) for seconds in expected} == expected


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (0, "----------  0/1,000  0%"),
        (999, "#########-  999/1,000  99%"),
        (2000, "##########  2,000/1,000  100%"),
    ],
)
def test_a_bar_is_full_only_at_the_last_step(step, expected):
    assert drawn(Bar(step, 1000), len(expected), "ascii") == [expected]


def test_a_curve_is_drawn_to_scale():
    fall = Curve([(0, 8), (10, 8), (11, 1), (23, 1)])
    assert drawn(fall, 15, "ascii") == ["8 |******", *["  |     *"] * 6, "1 |     *******", "   step 0    23"]
    assert drawn(fall, 15)[0] == "8 │⠉⠉⠉⠉⠉⡇"


@given(st.dictionaries(st.integers(0, 2**31), st.floats(-1e38, 1e38), min_size=2), st.integers(40, 200))
def test_any_curve_fits_the_terminal(points, width):
    lines = drawn(Curve(sorted(points.items())), width)
    assert (len(lines), max(map(len, lines)) <= width) == (9, True)


def test_a_long_runs_curve_keeps_its_ends_and_stays_small_and_even():
    curve = None
    for step in range(1, 3001):
        curve = append_loss_point(curve, step, 1 + 10 / step)
    steps = [step for step, _ in parse_loss_curve(curve)]
    assert (len(steps), steps[0], steps[-1]) == (MAX_POINTS, 1, 3000)
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 2 * 3000 / MAX_POINTS


def test_going_back_to_the_start_leaves_no_curve():
    assert append_loss_point("1:5 2:4", 0, None) is None


def test_what_is_not_a_point_is_passed_over():
    assert parse_loss_curve("3:1 x 2:nan :4 1:2 3:0.5") == [(1, 2), (3, 0.5)]
