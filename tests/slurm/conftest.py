import os

import pytest

from tests.slurm.jobs import queue, slurm
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def cluster():
    if os.environ.get("KUBETRON_SLURM") != "running":
        pytest.skip("these submit jobs, so they run only in the cluster of hack/slurm.sh")
    yield
    if jobs := queue():
        slurm("scancel", *jobs)
        wait_for(lambda: not queue())
