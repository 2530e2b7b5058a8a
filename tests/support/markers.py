"""The markers that keep cluster tests out of each other's way.

A helper that disturbs other tests requires its marker, so a missing one fails at once and not by chance.
"""

import pytest

# pytest-xdist runs the tests of a group one after another, beside all others.
breaks_nodes = pytest.mark.xdist_group("breakable-nodes")
adds_nodes = pytest.mark.xdist_group("hollow-nodes")
exclusive = pytest.mark.exclusive

running_test = None
"""Set by tests/conftest.py. A benchmark has none, and has the cluster to itself."""


def require(marker):
    """An exclusive test may do anything."""
    if running_test is not None:
        marks = list(running_test.iter_markers())
        assert exclusive.mark in marks or marker.mark in marks, (
            f"this would disturb other tests; mark {running_test.name} with {marker.name}{marker.args or ''}"
        )
