import pytest

from benchmarks.chaos import differing_steps, draw_faults, train_with_faults
from tests.support.faults import FAULTS
from tests.support.markers import breaks_nodes


@breaks_nodes
def test_after_mixed_faults_a_run_ends_with_the_losses_of_an_unbroken_one(namespace):
    quick = [fault for fault in FAULTS if fault != "a kubelet stops"]
    run = train_with_faults(namespace, draw_faults(seed=1, count=4, kinds=quick), "job")
    assert differing_steps(run) == []


@pytest.mark.long
@pytest.mark.timeout(3600)
@breaks_nodes
def test_after_two_faults_of_every_kind_a_run_ends_with_the_losses_of_an_unbroken_one(namespace):
    run = train_with_faults(namespace, draw_faults(seed=2, count=2 * len(FAULTS), kinds=list(FAULTS)), "job")
    assert differing_steps(run) == []
