"""Replicas that share one lease, on a virtual clock."""

import asyncio
from copy import deepcopy

import pytest

from kubetron.controller.kube.client import ApiError
from kubetron.controller.kube.leader_election import (
    LEASE_SECONDS,
    WRITE_SECONDS,
    LeaderElection,
    LeaseLostError,
)


class Server:
    def __init__(self):
        self.lease, self.version, self.now, self.delay = None, 0, 0.0, 0

    def replica(self, name):
        return LeaderElection(self, "kubetron", name, clock=lambda: self.now)

    async def get(self, *_):
        found = deepcopy(self.lease)
        await asyncio.sleep(0)
        return found

    async def replace(self, body):
        if body["metadata"].get("resourceVersion") != (self.lease and self.version):
            raise ApiError(409, "conflict")
        self.version, self.now = self.version + 1, self.now + self.delay
        self.lease = deepcopy(body)
        self.lease["metadata"]["resourceVersion"] = self.version

    create = replace


def writers(*replicas):
    """After each has tried once, all at the same moment."""

    async def main():
        await asyncio.gather(*(replica.try_once() for replica in replicas))

    asyncio.run(main())
    return [replica.may_write() for replica in replicas]


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def pair(server):
    first, second = server.replica("first"), server.replica("second")
    assert writers(first, second) == [True, False]
    assert writers(second) == [False]
    return first, second


def test_a_leader_that_renews_keeps_the_lease(server, pair):
    for _ in range(20):
        server.now += 2
        assert writers(*pair) == [True, False]


def test_a_paused_leader_stops_writing_before_the_other_starts_and_never_writes_again(server, pair):
    first, second = pair
    server.now = WRITE_SECONDS
    assert (first.may_write(), writers(second)) == (False, [False])
    server.now = LEASE_SECONDS
    assert writers(second) == [True]
    asyncio.run(second.resign())
    with pytest.raises(LeaseLostError):
        writers(first)
    assert not first.may_write()


def test_a_leader_that_nobody_replaced_goes_on_after_an_outage(server, pair):
    server.now = 600
    assert writers(pair[0]) == [True]


def test_a_renewal_counts_from_when_it_was_sent(server):
    server.delay = WRITE_SECONDS
    assert writers(server.replica("slow")) == [False]


def test_a_lease_that_is_handed_back_is_taken_at_once(pair):
    first, second = pair
    asyncio.run(first.resign())
    assert (first.may_write(), writers(second)) == (False, [True])


def test_a_replica_that_stands_by_hands_back_nothing(pair):
    asyncio.run(pair[1].resign())
    assert writers(*pair) == [True, False]


def test_a_deleted_lease_is_not_taken_while_its_holder_may_write(server, pair):
    server.lease = None
    assert writers(pair[1]) == [False]
    server.now = LEASE_SECONDS
    assert (pair[0].may_write(), writers(pair[1])) == (False, [True])


def test_a_container_that_restarts_takes_its_own_lease_at_once(server, pair):
    assert writers(server.replica("first"), pair[1]) == [True, False]
