import time

import pytest

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.agent import oom

NO_FORK_SERVER = Fault(cause=Cause.WORKER_ERROR, message="cannot start a worker: EOFError()")
VERSIONS = {
    "v1": ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\n", "memory/memory.limit_in_bytes"),
    "v2": ("memory.events", "low 0\nhigh 0\nmax 12\noom 1\n", "memory.max"),
}


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory").mkdir()

    def write(version, kills, limit=2**30):
        events, others, limit_file = VERSIONS[version]
        (tmp_path / events).write_text(f"{others}oom_kill {kills}\n")
        (tmp_path / limit_file).write_text(f"{limit}\n")

    return write


@pytest.mark.parametrize(
    ("version", "limit", "words"),
    [
        ("v1", 2**28, "the memory limit of 256Mi"),
        ("v2", 2**31, "the memory limit of 2Gi"),
        ("v1", 9223372036854771712, "its node's memory ran out"),
        ("v2", "max", "its node's memory ran out"),
    ],
)
def test_a_fault_after_a_kill_is_out_of_memory(write_cgroup, version, limit, words):
    watch = oom.OomWatch()
    write_cgroup(version, 0, limit)
    assert watch.explain(NO_FORK_SERVER) == NO_FORK_SERVER
    write_cgroup(version, 1, limit)
    fault = watch.explain(NO_FORK_SERVER)
    assert (fault.cause, words in fault.message) == (Cause.OUT_OF_MEMORY, True)


def test_a_kill_that_the_run_outlived_explains_nothing(write_cgroup, monkeypatch):
    watch, later = oom.OomWatch(), time.monotonic() + 2 * oom.RECENT_SECONDS
    write_cgroup("v2", 1)
    watch.poll()
    monkeypatch.setattr(oom.time, "monotonic", lambda: later)
    assert watch.explain(NO_FORK_SERVER) == NO_FORK_SERVER


def test_a_fault_with_a_cause_of_its_own_keeps_it_and_so_does_any_without_a_cgroup(write_cgroup):
    assert oom.OomWatch().explain(NO_FORK_SERVER) == NO_FORK_SERVER
    write_cgroup("v2", 1)
    bad_data = Fault(cause=Cause.BAD_DATA, message="line 3")
    assert oom.OomWatch().explain(bad_data) == bad_data
