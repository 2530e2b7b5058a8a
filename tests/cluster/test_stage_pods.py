"""Where the real scheduler and the real Kueue put a stage's pods, among nodes that have no kubelet."""

import pytest

from tests.support.cluster import kubectl, node_of
from tests.support.hollow_nodes import hollow_node
from tests.support.kueue import kueue_queue
from tests.support.markers import adds_nodes
from tests.support.racks import hollow_cluster, whole_nodes

pytestmark = [adds_nodes, pytest.mark.long]

TEXT = {"format": "text", "sources": [{"path": "/runs/a.txt"}], "tokenizer": {"type": "bytes"}}


def first_pod(run):
    def look():
        return next(iter(run.namespace.list("pods", labels="kubetron.dev/stage=prepare")), None)

    return run.wait(look)


def test_a_volume_is_first_used_on_a_node_that_has_the_runs_gpus(namespace):
    late = {"provisioner": "test.kubetron.dev/nobody", "volumeBindingMode": "WaitForFirstConsumer"}
    metadata = {"name": namespace.name}
    namespace.apply({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, **late})
    without_gpus = [
        hollow_node(f"cpu{at}", capacity={"nvidia.com/gpu": "0", "cpu": "999"}) for at in range(3)
    ]
    with hollow_cluster(namespace, [*without_gpus, hollow_node("gpu")]):
        run = namespace.submit(whole_nodes(1, data=TEXT, storage={"storageClassName": namespace.name}))
        first_pod(run)

        def chosen():
            metadata = namespace.get("persistentvolumeclaims", "first-checkpoints")["metadata"]
            return metadata.get("annotations", {}).get("volume.kubernetes.io/selected-node")

        assert run.wait(chosen) == "gpu"
    kubectl("delete", "storageclass", namespace.name)


def test_a_stage_runs_on_tainted_gpu_nodes_where_there_are_no_others_and_says_when_none_fits(namespace):
    with hollow_cluster(namespace, "a1"):
        run = namespace.submit(whole_nodes(1, data=TEXT, stages={"prepare": {"memory": "9Ti"}}))
        assert "stages.prepare.cpu" in run.wait_for_condition("Prepared", "False", "Unschedulable")["message"]
        run.edit(stages=None)
        assert run.wait(lambda: node_of(first_pod(run))) == "a1"
        assert "nvidia.com/gpu" not in str(first_pod(run)["spec"]["containers"][0]["resources"])


def test_a_default_queue_of_kueue_admits_a_stage_and_one_that_is_missing_is_named(namespace):
    with kueue_queue(namespace, gpus=0, queue_name="default"), hollow_cluster(namespace, "a1"):
        run = namespace.submit(whole_nodes(1, data=TEXT, stages={"queue": "absent"}))
        run.wait(lambda: "LocalQueue absent" in run.status.get("message", ""))
        assert run.status["phase"] == "Queued"
        run.edit(stages=None)
        assert run.wait(lambda: node_of(first_pod(run))) == "a1"
