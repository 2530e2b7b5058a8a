"""Split groups and bytes across leaves, beside other placers on the same seeded clusters.

Run it as `python -m benchmarks.placement`. Inside the test cluster, --scheduler adds the real scheduler.
"""

import argparse
import os
from collections import defaultdict
from contextlib import nullcontext
from random import Random

from kubetron.parallelism.groups import enclosing_span, rank_groups
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.packing import Packing
from kubetron.placement.score import assess, crossing_bytes
from kubetron.placement.solver import place
from kubetron.placement.topology import Tree, path
from tests.support.cluster import Namespace, kubectl, node_of, pod_index
from tests.support.hollow_nodes import ON_HOLLOW_NODES, hollow_node, hollow_nodes
from tests.support.placement import GPU, LEVELS, demand_of, node_bodies, nodes_of
from tests.support.waiting import wait_for

PATIENCE = 180  # seconds
SPINES = [[18, 16, 16, 14], [16, 16, 12, 12], [20, 18, 16, 14], [16, 14, 12, 10]]
# A preset, its nodes, and the share of the cluster that others have taken.
RUNS = [
    ("deepseek_v3", 128, 0.4),
    ("llama31_405b", 64, 0.65),
    ("llama3_70b", 32, 0.65),
    ("mixtral_8x7b", 32, 0.65),
    ("llama3_8b_64k", 16, 0.65),
]


def kubetron(demand, free):
    cluster = Cluster(free, {})
    return nodes_of(place(demand, cluster), cluster)


def label_order(demand, free):
    return sorted(free, key=lambda node: path(node, LEVELS))[: demand.pods]


def slices(demand, free):
    """A model of well-chosen Kueue slices: ranks in order, in the fewest domains.

    The slice is the heaviest group of consecutive pods. Where that does not fit, Kueue would wait; here it
    is dropped.
    """
    spans = (enclosing_span(demand.pods, demand.groups(axis)) for axis in demand.graph.axes)
    size = next((span for span in spans if span < demand.pods), 1)
    tree, by_name = Tree(LEVELS, [(node, 1) for node in free]), {node.name: node for node in free}
    for block_sizes in [(size, size, size, 1), (size, size, 1, 1), (1, 1, 1, 1)]:
        if (packing := Packing(tree, block_sizes)).room(tree.root) >= demand.pods:
            break
    return [by_name[tree.node_at[slot].name] for slot in packing.take(tree.root, demand.pods)]


def scheduler(demand, free):
    by_name = {node.name: node for node in free}
    among = {"key": "kubernetes.io/hostname", "operator": "In", "values": list(by_name)}
    required = {"nodeSelectorTerms": [{"matchExpressions": [among]}]}
    pod = ON_HOLLOW_NODES["spec"] | {
        "restartPolicy": "Never",
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "containers": [{"name": "trainer", "image": "never-pulled", "resources": {"limits": {GPU: "8"}}}],
    }
    counts = {"completions": demand.pods, "parallelism": demand.pods, "completionMode": "Indexed"}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "placement"}}
    namespace = Namespace("default")

    def bound():
        pods = [pod for pod in namespace.list("pods") if "nodeName" in pod["spec"]]
        return len(pods) == demand.pods and pods

    kubectl("create", "-n", "default", "-f", "-", stdin=job | {"spec": counts | {"template": {"spec": pod}}})
    try:
        pods = wait_for(bound, seconds=PATIENCE, interval=2)
        return [by_name[node_of(pod)] for pod in sorted(pods, key=pod_index)]
    finally:
        kubectl("delete", "-n", "default", "job", "placement")
        wait_for(lambda: not namespace.list("pods"), seconds=PATIENCE, interval=2)


def compare(preset, pods, busy, nodes, placers, seeds):
    demand = demand_of({"preset": preset, "resources": {"nodes": pods}, "checks": {"memory": "warn"}})
    axis, sums = demand.graph.axes[0], defaultdict(lambda: [0, 0, 0])
    for seed in range(seeds):
        free = Random(seed).sample(nodes, round(len(nodes) * (1 - busy)))
        for placer in placers:
            placed = placer(demand, free)
            crossing = crossing_bytes(demand.graph, LEVELS, placed)
            sums[placer][0] += assess(demand.recipe, LEVELS, placed).dimensions[axis].split_groups
            sums[placer][1] += sum(crossing["leaf"].values()) / seeds
            sums[placer][2] += sum(crossing["spine"].values()) / seeds
    groups = seeds * len(rank_groups(demand.recipe, axis))
    print(f"{preset} on {pods} nodes, {busy:.0%} of {len(nodes)} busy; {groups} {axis} groups")
    for placer, (split, leaf, spine) in sums.items():
        across = f"{leaf / 1e9:9.1f} GB a step across leaves ({leaf / sums[kubetron][1]:.2f}x)"
        print(
            f"  {placer.__name__:12} {split:4} split, {across}, {spine / 1e9:.1f} across spines", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scheduler", action="store_true")
    arguments = parser.parse_args()
    bodies = [
        hollow_node(body["metadata"]["name"], body["metadata"]["labels"]) for body in node_bodies(SPINES)
    ]
    nodes = [Node.of(body | {"spec": {}}) for body in bodies]
    placers = [kubetron, slices, label_order, *[scheduler] * arguments.scheduler]
    if arguments.scheduler and "KUBETRON_CLUSTER" not in os.environ:
        parser.error("--scheduler makes nodes and Jobs, so run it inside `hack/cluster.sh run`")
    with hollow_nodes(bodies) if arguments.scheduler else nullcontext():
        for run in RUNS:
            compare(*run, nodes, placers, arguments.seeds)


if __name__ == "__main__":
    main()
