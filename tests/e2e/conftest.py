import math

import pytest

from tests.support.cluster import Namespace
from tests.support.endless_run import train_unbroken
from tests.support.markers import breaks_nodes
from tests.support.nodes import wait_for_recovery

ROUND_STEPS = 200


@pytest.fixture(autouse=True)
def whole_nodes_at_the_start(request, chart):
    """The test before may have left nodes that are still coming back."""
    if breaks_nodes.mark in request.node.iter_markers():
        wait_for_recovery()


@pytest.fixture(scope="session")
def unbroken_curve(chart):
    """Gives that many steps of an EndlessRun that met no fault. It trains again only for more than it has."""
    curve = []

    def first(steps):
        if len(curve) < steps:
            with Namespace.fresh() as namespace:
                curve[:] = train_unbroken(namespace, math.ceil(steps / ROUND_STEPS) * ROUND_STEPS)
        return curve[:steps]

    return first


@pytest.fixture
def assert_unbroken(unbroken_curve):
    """Ends a run, and checks that each of its losses and gradient norms is that of an unbroken run."""

    def check(run):
        curve = run.curve
        run.namespace.kubectl("delete", "ktr", run.name, "--wait=false")
        assert curve == unbroken_curve(curve[-1][0])

    return check
