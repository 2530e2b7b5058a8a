"""Where pods really land, with the real scheduler, on nodes with no kubelet."""

import json
import random

from tests.support.cluster import command, kubectl
from tests.support.hollow_nodes import ON_HOLLOW_NODES, hollow_node
from tests.support.markers import adds_nodes, exclusive
from tests.support.racks import (
    PROFILE,
    RACK,
    SPINE,
    TWO_NODE_EXPERTS,
    hollow_cluster,
    occupy,
    wait_for_nodes,
    whole_nodes,
)
from tests.support.recipes import resource

pytestmark = adds_nodes


def uneven_cluster(count):
    """Racks of 6 to 18 nodes, ten to a spine. Names do not follow racks, and rack names repeat."""
    rng = random.Random(4)
    racks = [rack for rack in range(count) for _ in range(rng.randint(6, 18))][:count]
    rng.shuffle(racks)
    return [
        hollow_node(f"h{index:04}", {SPINE: f"s{rack // 10}", RACK: f"r{rack % 10}"})
        for index, rack in enumerate(racks)
    ]


def planned(spec, folder):
    dump = folder / "cluster.json"
    dump.write_text(kubectl("get", "nodes,pods", "--all-namespaces", "--output=json").stdout)
    documents = {"kind": "List", "items": [resource(spec), PROFILE]}
    plan = command("kubetron", "plan", "-", "--cluster", dump, "--output=json", stdin=documents)
    return json.loads(plan.stdout)["placement"]["nodes"]


@exclusive
def test_the_largest_presets_bind_exactly_as_planned_among_1000_nodes(namespace, tmp_path):
    namespace.claim("runs")
    common = {"profile": "racks", "podTemplate": ON_HOLLOW_NODES, "storage": {"claimName": "runs"}}
    with hollow_cluster(namespace, uneven_cluster(1000)):
        for name, preset, count in [("deepseek", "deepseek_v3", 128), ("llama", "llama31_405b", 64)]:
            spec = common | {"preset": preset}
            plan = planned(spec, tmp_path)
            run = namespace.submit(spec, name)
            assert wait_for_nodes(run, count, seconds=240) == plan
            run.wait_for_condition("Scheduled")
            assert run.status["placement"]["tensor"] == {"widest": "node", "splitGroups": 0}
            assert ("Warning", "RankOrderLost") not in run.events


def test_groups_stay_whole_in_uneven_racks(namespace):
    with hollow_cluster(namespace, "a1 a2 a3 b1 c1 c2 c3 d1 d2 d3"):
        occupy(namespace, "d2")
        run = namespace.submit(whole_nodes(6, **TWO_NODE_EXPERTS))
        racks = [node[0] for node in wait_for_nodes(run, 6)]
        assert racks[::2] == racks[1::2]
        run.wait_for_condition("Scheduled")
        assert run.status["placement"]["expert"] == {"widest": "rack", "splitGroups": 0}


def test_keep_within_waits_and_says_why_where_best_effort_starts(namespace):
    with hollow_cluster(namespace, "a1 a2 a3 b1"):
        limit = {"keepWithin": {"expert": "rack"}}
        run = namespace.submit(whole_nodes(4, scheduling=limit, **TWO_NODE_EXPERTS))
        assert "keepWithin" in run.wait_for_condition("Scheduled", "False", "CannotFit")["message"]
        run.edit(scheduling={"keepWithin": {"expert": "cluster"}})
        run.wait_for_condition("Scheduled")
        assert run.status["placement"]["expert"] == {"widest": "spine", "splitGroups": 1}


def test_the_scheduler_as_placer_gates_nothing_and_a_scrambled_order_is_reported(namespace):
    by_hand = {"spec": {"schedulerName": "absent"}}
    with hollow_cluster(namespace, "a1 a2 b1 b2"):
        spec = whole_nodes(4, scheduling={"placer": "scheduler"}, podTemplate=by_hand, **TWO_NODE_EXPERTS)
        run = namespace.submit(spec)
        pods = run.wait(lambda: len(run.pods) == 4 and run.pods)
        assert not any("schedulingGates" in pod["spec"] for pod in pods)
        for pod, node in zip(pods, ["a1", "b1", "a2", "b2"], strict=True):
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
            namespace.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "Binding"} | binding)
        run.wait(lambda: ("Warning", "RankOrderLost") in run.events)
        assert run.status["placement"]["expert"] == {"widest": "spine", "splitGroups": 2}
