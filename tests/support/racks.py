"""A profile with a topology, and runs on nodes that have no kubelet."""

from contextlib import contextmanager

from kubetron.recipe.merge import merge
from tests.support import api
from tests.support.cluster import INDEX_LABELS, kubectl, node_of, pod_index
from tests.support.hollow_nodes import ON_HOLLOW_NODES, hollow_node, hollow_nodes
from tests.support.recipes import tiny
from tests.support.waiting import wait_for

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
    with hollow_nodes(nodes) as add_node:
        try:
            yield add_node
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


def ban_second_pods(namespace):
    """Has the API server refuse each pod of index 1, which nothing foretells. Returns what lifts the ban."""
    name, index = namespace.name, INDEX_LABELS[0]
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": name}}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "validations": [{"expression": f"object.metadata.?labels['{index}'].orValue('') != '1'"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    items = [head | {"kind": kind, "spec": spec} for kind, spec in specs.items()]
    ban = {"apiVersion": "v1", "kind": "List", "items": items}
    kubectl("apply", "-f", "-", stdin=ban)
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    dropped = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec = {
        "securityContext": security,
        "containers": [{"name": "c", "image": "none", "securityContext": dropped}],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "labels": {index: "1"}}, "spec": spec}
    attempt = ["create", "--dry-run=server", "-f", "-"]
    wait_for(
        lambda: "ValidatingAdmissionPolicy" in namespace.kubectl(*attempt, stdin=pod, check=False).stderr
    )
    return lambda: kubectl("delete", "-f", "-", stdin=ban)
