import pytest

from kubetron.parallelism.grid import ABBREVIATIONS, Grid, sizes_in


@pytest.mark.parametrize(
    ("grid", "layout"),
    [
        (Grid(1, 1, 1, 1, 1, 1, 1), "dp1"),
        (Grid(512, 8, 4, 8, 2, 1, 8), "tp8 pp8 vp2 cp4 dp2"),
        (Grid(1024, 2, 1, 16, 1, 64, 1), "tp2 pp16 ep64 etp1 dp32"),
    ],
)
def test_a_stored_layout_gives_back_every_size(grid, layout):
    assert str(grid) == layout
    assert sizes_in(layout) == {name: getattr(grid, name) for name in ABBREVIATIONS}
