"""What the queue is told that a run's pods request."""

import asyncio
from copy import deepcopy
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.controller.observe.placement import SchedulerClient
from kubetron.controller.policy.observation import LaunchCheck, Observation
from kubetron.objects.pod import Pod
from kubetron.placement.cluster import IMEX_CHANNEL, Node, Taint
from tests.support.recipes import launch_of, tiny
from tests.unit.controller.recipes import Objects
from tests.unit.controller.runs import Run


class Admission(Objects):
    """Does to a pod what a RuntimeClass does, or refuses it."""

    def __init__(self, refusal=None):
        super().__init__({})
        self.refusal, self.dry_runs = refusal, 0

    async def create(self, body, dry_run=False):
        self.dry_runs += dry_run
        if self.refusal:
            raise ApiError(403, self.refusal)
        admitted = deepcopy(body)
        admitted["spec"] |= {"overhead": {"cpu": "1"}, "nodeSelector": {"runtime": "kata"}}
        return admitted


class Entries(list):
    submit = list.append

    def withdraw(self, uid, is_vacated):
        self.clear()


def join(api, run, *observed):
    """The entries, and the last observation."""
    entries = Entries()
    client = SchedulerClient(api, Cache(), entries)
    for facts in observed:
        seen = Observation(run.resource, LaunchCheck(run.launch, run.launch), run.now, **facts)
        seen = asyncio.run(client.join_queue(seen, run.launch))
    return entries, seen


def test_what_admission_adds_is_counted_and_asked_once():
    api = Admission()
    (first, second), _ = join(api, Run(placer="kubetron"), {}, {})
    assert (first.demand.requests["cpu"], first == second, api.dry_runs) == (1020, True, 1)
    assert (
        first.demand.filter.key != join(Admission("no"), Run(placer="kubetron"), {})[0][0].demand.filter.key
    )


def test_the_pods_of_an_earlier_release_count_for_what_they_request_also_while_one_is_replaced():
    api, run, old = Admission(), Run(placer="kubetron"), {"pods": 1000}
    pods = tuple(replace(pod, requests=old) for pod in run.pods)
    entries, _ = join(api, run, {"workload": run.workload, "pods": pods}, {"workload": run.workload})
    assert ([entry.demand.requests for entry in entries], api.dry_runs) == ([old, old], 0)


def test_a_run_whose_pods_would_be_refused_stays_out_of_the_queue_unless_a_quota_is_only_full():
    entries, seen = join(Admission("failed quota: q: must specify limits.cpu"), Run(placer="kubetron"), {})
    assert (entries, seen.start_blocker.reason) == ([], "CreateFailed")
    entries, seen = join(Admission("exceeded quota: q, requested: pods=1"), Run(placer="kubetron"), {})
    assert (len(entries), seen.start_blocker) == (1, None)


def test_two_pods_that_need_an_imex_channel_are_not_promised_one_node():
    run, resources = Run(placer="kubetron"), {"device": "GB200", "nodes": 2, "devicesPerNode": 2}
    run.launch = launch_of(tiny(resources=resources, training={"globalBatchSize": 24}))
    (entry,), _ = join(Admission(), run, {})
    assert IMEX_CHANNEL in entry.demand.requests


def test_a_new_operator_places_a_replacement_by_the_selector_that_admission_gave_the_pods():
    run = Run(placer="kubetron")
    spec = {"containers": [], "nodeSelector": {"runtime": "kata"}, "tolerations": [{"key": "kata"}]}
    real = Pod.of({"metadata": {"name": "", "uid": "", "creationTimestamp": str(run.now)}, "spec": spec})
    pods = (replace(run.pods[0], node_fields=real.node_fields),)
    (entry,), _ = join(Admission(), run, {"workload": run.workload, "pods": pods})
    assert entry.demand.filter.why_not(Node("plain")) == "outside the nodeSelector"
    assert (
        entry.demand.filter.why_not(Node("n", {"runtime": "kata"}, (Taint("kata", "", "NoSchedule"),)))
        is None
    )
