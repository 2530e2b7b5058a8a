"""A stopped launcher stands for a node that is cut off: its connections stay open and say nothing."""

import os
import signal
import socket
import time

import pytest

from kubetron.report import Cause, Outcome
from kubetron_trainer.launcher.leader import server
from kubetron_trainer.launcher.leader.fenced_writer import FencedWriter
from tests.launcher.gang import is_gone
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def impatient(gang):
    gang.spec["recovery"] = {"nodeLossSeconds": 18, "maxRestarts": 0}


def test_a_silent_pod_is_named_and_free_and_stops_by_itself_once_it_is_replaced(gang):
    leader, cut_off = gang.start_all({"1/*": "train", "2/*": "train"})
    survivor, stale = gang.worker(1, 0), gang.worker(1, 1)
    os.kill(cut_off.pid, signal.SIGSTOP)
    (absence,) = wait_for(lambda: gang.report().absent)
    assert (absence.index, absence.seconds > 2) == (1, True)
    wait_for(lambda: is_gone(survivor["pid"]))

    gang.start(1, node="spare")
    gang.worker(2, 1)
    os.kill(cut_off.pid, signal.SIGCONT)
    assert gang.finish(cut_off) == [143]
    assert is_gone(stale["pid"])
    restarted = gang.start(1, pod_uid=cut_off.config.pod_uid)  # as its kubelet might
    assert gang.finish(restarted) == [143]

    report = gang.report()
    assert (report.absent, report.restarts.by_cause) == ([], {Cause.NODE_LOST: 1})
    assert (report.restarts.last.node, report.restarts.lost_steps) == ("node1", 3)
    assert leader.is_alive()


def test_followers_report_a_silent_leader_which_gives_way_to_the_next(gang):
    gang.script, port = {"1/*": "train"}, gang.reserve_port()
    old, follower = gang.start(0), gang.start(1, report_port=port)
    worker, _ = gang.worker(1, 1), gang.worker(1, 0)
    wait_for(lambda: gang.report().kept_seconds == 3)
    assert gang.report(port).absent == []
    os.kill(old.pid, signal.SIGSTOP)
    assert wait_for(lambda: gang.report(port).absent)[0].index == 0
    wait_for(lambda: is_gone(worker["pid"]))

    old.kill()
    old.join()  # on loopback, its successor needs its port
    assert gang.finish(gang.start(0, node="spare"), follower) == [0, 0]
    restarts = gang.result.restarts
    assert (restarts.by_cause, restarts.last.node, restarts.lost_steps) == ({Cause.NODE_LOST: 1}, "node0", 3)


def test_a_leader_that_is_cut_off_stops_its_workers_and_itself_once_the_volume_shows_another(gang):
    gang.spec["resources"]["nodes"] = 1
    (stale,) = gang.start_all({"1/*": "train", "2/*": "train"})
    worker = gang.worker(1, 0)
    gang.start(0, leader_port=gang.reserve_port())
    assert gang.finish(stale) == [143]
    assert is_gone(worker["pid"])
    gang.worker(2, 0)
    assert gang.finish(gang.start(0, pod_uid=stale.config.pod_uid)) == [143]
    assert not (gang.folder / "generations/3").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["lost", "evicted"])
def test_a_pod_that_hears_from_no_one_gives_up(gang, number):
    gang.spec["recovery"] = {"nodeLossSeconds": 5, "gangSeconds": 1}
    leader, follower = gang.start_all({"1/*": "train"})
    gang.worker(1, 1)
    os.kill(leader.pid, number)
    assert gang.finish(follower) == [143]


def test_a_leader_whose_volume_hangs_exits_and_takes_its_workers_along(gang, monkeypatch):
    hang = gang.root / "hang"
    monkeypatch.setattr(server, "MIN_VOLUME_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(FencedWriter, "ensure_newest", lambda _: time.sleep(600 * hang.exists()))
    gang.spec["resources"]["nodes"], gang.spec["recovery"] = 1, {"stallSeconds": 5}
    (leader,) = gang.start_all({"*/*": "train"})
    worker = gang.worker(1, 0)
    hang.touch()
    assert gang.finish(leader) == [1]
    wait_for(lambda: is_gone(worker["pid"]))


@pytest.fixture
def late_name(gang, monkeypatch):
    """`leader.test` resolves once the file exists."""
    record, lookups, resolve = gang.root / "record", gang.root / "lookups", socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host == "leader.test" and not record.exists():
            with lookups.open("a") as file:
                file.write(".")
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return record, lookups


def test_no_restart_is_spent_on_a_leader_that_comes_last_and_whose_name_comes_later_still(gang, late_name):
    record, lookups = late_name
    follower = gang.start(1, leader_host="leader.test")
    wait_for(lookups.exists)
    leader = gang.start(0)
    wait_for(lambda: (gang.folder / "generations").exists() and len(lookups.read_text()) > 30)
    record.touch()
    assert gang.finish(leader, follower) == [0, 0]
    assert (gang.result.outcome, gang.result.restarts.count) == (Outcome.SUCCEEDED, 0)


def test_a_leader_whose_name_does_not_resolve_is_found_by_the_address_that_it_posts(gang, late_name):
    pods = gang.start(1, leader_host="leader.test"), gang.start(0, address="127.0.0.1")
    assert gang.finish(*pods) == [0, 0]
