"""A profile with a topology, and runs on nodes that have no kubelet."""

from contextlib import contextmanager

from kubetron.recipe.merge import merge
from tests.support import api
from tests.support.cluster import node_of, pod_index
from tests.support.hollow_nodes import ON_HOLLOW_NODES, hollow_node, hollow_nodes
from tests.support.recipes import tiny

SPINE, RACK = "test.kubetron.dev/spine", "test.kubetron.dev/rack"
# The batch is large enough for the experts' traffic to outweigh the gradients'.
TWO_NODE_EXPERTS = {
    "training": {"globalBatchSize": 3072},
    "model": {"moe": {"experts": 16, "topK": 4}},
    "parallelism": {"expert": 16},
}
PROFILE = {
    "apiVersion": "kubetron.dev/v1alpha1",
    "kind": "TrainingProfile",
    "metadata": {"name": "racks"},
    "spec": {
        "topology": [{"name": "spine", "nodeLabel": SPINE}, {"name": "rack", "nodeLabel": RACK}],
        "defaults": {"image": "localhost/kubetron-trainer:dev"},
    },
}


@contextmanager
def hollow_cluster(namespace, nodes):
    """`nodes` are Node objects, or names that begin with the letter of their rack."""
    if isinstance(nodes, str):
        nodes = [hollow_node(name, {SPINE: "s", RACK: name[0]}) for name in nodes.split()]
    api.apply("trainingprofiles", PROFILE)
    with hollow_nodes(nodes):
        try:
            yield
        finally:
            api.delete("trainingrecipes", namespace=namespace.name)


def whole_nodes(nodes, **sections):
    spec = tiny(
        profile="racks",
        resources={"nodes": nodes, "devicesPerNode": 8, "resourceName": "nvidia.com/gpu"},
        training={"globalBatchSize": 8 * nodes},
        scheduling={"backend": "job"},
        podTemplate=ON_HOLLOW_NODES,
    )
    return merge(spec, sections)


def bound_nodes(run):
    """The node of each pod index that has one."""
    pods = [pod for pod in run.live_pods if "deletionTimestamp" not in pod["metadata"]]
    return {pod_index(pod): node_of(pod) for pod in pods if "nodeName" in pod["spec"]}


def wait_for_nodes(run, count, seconds=90):
    found = run.wait(lambda: (bound := bound_nodes(run)) and len(bound) == count and bound, seconds)
    return [found[index] for index in range(count)]


def occupy(namespace, node, gpus=8):
    """With a pod that is not Kubetron's."""
    container = {
        "name": "other",
        "image": "none",
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"nodeName": node, "containers": [container], "securityContext": security}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"on-{node}"}, "spec": spec})
