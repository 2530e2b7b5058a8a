import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubetron.manifests.names import base_name
from kubetron.manifests.render import render
from kubetron.recipe.launch import Owner
from tests.support.recipes import launch_of, tiny


def objects(spec, profile=None):
    return {body["kind"]: body for body in render(launch_of(spec, profile))}


def pod_of(spec, profile=None):
    return objects(spec | {"scheduling": {"backend": "job"}}, profile)["Job"]["spec"]["template"]["spec"]


def variables(pod):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in pod["containers"][0]["env"]}


def test_a_gpu_pod_gets_its_devices_shared_memory_and_nccl_settings():
    pod = pod_of({"preset": "llama31_405b"})
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert (
        variables(pod)["CUDA_DEVICE_MAX_CONNECTIONS"]
        == variables(pod)["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
        == "1"
    )
    assert pod["automountServiceAccountToken"] is False


def test_blackwell_keeps_all_of_its_queues():
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in variables(
        pod_of({"preset": "llama3_8b", "resources": {"device": "B200"}})
    )


def test_a_cpu_pod_has_no_limit_unless_a_resource_is_named():
    assert "limits" not in pod_of(tiny())["containers"][0]["resources"]
    named = pod_of(tiny(resources={"resourceName": "example.com/slot"}))
    assert named["containers"][0]["resources"]["limits"] == {"example.com/slot": "1"}


@pytest.mark.parametrize(("bound", "count"), [("limits", 0), ("limits", 16), ("requests", "16")])
def test_a_count_of_devices_in_the_pod_template_is_both_the_request_and_the_limit(bound, count):
    resources = {bound: {"nvidia.com/gpu": count}, "claims": [{"name": "gpus"}]}
    template = {"spec": {"containers": [{"name": "trainer", "resources": resources}]}}
    made = pod_of({"preset": "llama3_8b", "podTemplate": template})["containers"][0]["resources"]
    assert int(made["requests"]["nvidia.com/gpu"]) == int(made["limits"]["nvidia.com/gpu"]) == int(count)


def test_the_kubelet_probes_only_a_launcher_that_has_no_peer():
    def probe(spec, **trainer):
        template = {"podTemplate": {"spec": {"containers": [{"name": "trainer", **trainer}]}}}
        return pod_of(spec | template)["containers"][0].get("livenessProbe")

    alone = probe(tiny(recovery={"stallSeconds": 900}))
    assert alone["periodSeconds"] * alone["failureThreshold"] == 900
    assert probe(tiny(resources={"nodes": 2})) is None
    assert probe(tiny(), command=["sleep", "infinity"]) is None
    assert probe(tiny(), livenessProbe={"exec": {"command": ["true"]}}) == {"exec": {"command": ["true"]}}


def test_a_users_variable_replaces_a_default_and_the_token_stays_in_its_secret():
    spec = {"preset": "llama3_8b", "env": [{"name": "NCCL_DEBUG", "value": "INFO"}]}
    pod = pod_of(spec | {"huggingface": {"tokenSecretRef": {"name": "hub"}}})
    assert len(variables(pod)) == len(pod["containers"][0]["env"])
    assert variables(pod)["NCCL_DEBUG"] == "INFO"
    assert variables(pod)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}


@pytest.mark.parametrize(
    "own",
    [
        {"volumes": [{"claimName": "fast", "mountPath": "/dev/shm"}]},
        {
            "podTemplate": {
                "spec": {
                    "containers": [
                        {"name": "trainer", "volumeMounts": [{"name": "x", "mountPath": "/dev/shm"}]}
                    ]
                }
            }
        },
    ],
)
def test_a_users_own_shared_memory_is_not_mounted_twice(own):
    (mount,) = [
        m for m in pod_of(tiny(**own))["containers"][0]["volumeMounts"] if m["mountPath"] == "/dev/shm"
    ]
    assert mount["name"] != "shm"


def test_a_claim_that_is_mounted_twice_is_one_volume():
    mounts = [
        {"claimName": name, "mountPath": f"/{name}-data", "readOnly": True} for name in ("runs", "corpus")
    ]
    pod = pod_of(tiny(storage={"claimName": "runs"}, volumes=mounts))
    claims = [
        volume["persistentVolumeClaim"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume
    ]
    assert claims == [{"claimName": "runs", "readOnly": False}, {"claimName": "corpus", "readOnly": True}]


def test_pod_templates_of_the_profile_and_the_recipe_both_apply():
    def template(**limits):
        return {
            "podTemplate": {"spec": {"containers": [{"name": "trainer", "resources": {"limits": limits}}]}}
        }

    pod = pod_of({"preset": "llama3_8b"} | template(memory="1Ti"), {"defaults": template(**{"rdma/ib": 1})})
    assert pod["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": "8",
        "rdma/ib": 1,
        "memory": "1Ti",
    }


def test_a_pod_templates_own_placement_adds_to_that_of_the_gpus():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pool = {"key": "pool", "operator": "Exists"}
    own = {
        "tolerations": [pool],
        "affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [pool]}]}}},
    }
    pod = pod_of({"preset": "llama3_8b", "resources": {"device": "H100"}, "podTemplate": {"spec": own}})
    assert [item["key"] for item in pod["tolerations"]] == ["pool", "nvidia.com/gpu"]
    terms = pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    starts = {tuple(item["key"] for item in term["matchExpressions"][:2]) for term in terms}
    assert starts == {("pool", "nvidia.com/gpu.product")}


def test_a_pod_on_the_hosts_network_can_still_resolve_the_leader():
    assert pod_of(tiny(podTemplate={"spec": {"hostNetwork": True}}))["dnsPolicy"] == "ClusterFirstWithHostNet"


def test_the_claim_has_no_owner_and_room_for_the_model():
    made = objects({"preset": "llama31_405b"})
    claim = made.pop("PersistentVolumeClaim")
    assert "ownerReferences" not in claim["metadata"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) > 3 * 405e9 * 12 / 2**30
    assert [body["metadata"]["ownerReferences"][0]["uid"] for body in made.values()] == ["uid-1"] * 4


def test_a_pytorchjob_has_only_workers_and_the_service_finds_the_first():
    made = objects(tiny(scheduling={"backend": "pytorchjob"}, resources={"nodes": 2}))
    ((role, replicas),) = made["PyTorchJob"]["spec"]["pytorchReplicaSpecs"].items()
    assert (role, replicas["replicas"], replicas["restartPolicy"]) == ("Worker", 2, "OnFailure")
    assert replicas["template"]["spec"]["containers"][0]["name"] == "pytorch"
    assert "restartPolicy" not in replicas["template"]["spec"]  # Kubeflow's warning would hide real ones
    assert made["Service"]["spec"]["selector"]["training.kubeflow.org/replica-index"] == "0"


def child_name(name):
    return base_name(Owner(name=name, namespace="team", uid=""))


@given(
    st.lists(st.sampled_from(["a", "9", "a-b", "x" * 17, "1.x", "y.0"]), min_size=1, max_size=14).map("".join)
)
def test_any_legal_name_gives_a_legal_jobset_pod_name(name):
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,62}", f"{child_name(name)}-node-0-99999-abcde")


def test_names_that_look_alike_stay_apart():
    names = ["a.b", "a-b", "x" * 60 + "1", "x" * 60 + "2", "1a", "r1a"]
    assert len(set(map(child_name, names))) == len(names)


def test_a_run_admits_its_own_pods_and_the_operator_on_one_port():
    made = {
        body["kind"]: body for body in render(launch_of(tiny(scheduling={"backend": "job"})), None, "ops")
    }
    policy, labels = made["NetworkPolicy"]["spec"], made["Job"]["spec"]["template"]["metadata"]["labels"]
    assert policy["podSelector"]["matchLabels"].items() <= labels.items()
    assert policy["podSelector"]["matchLabels"]["kubetron.dev/recipe-uid"] == "uid-1"
    peers, operator = policy["ingress"]
    assert peers == {"from": [{"podSelector": policy["podSelector"]}]}
    assert operator["from"][0]["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "ops"}
    assert (operator["ports"], policy["policyTypes"]) == ([{"protocol": "TCP", "port": 29400}], ["Ingress"])
    assert "NetworkPolicy" not in {body["kind"] for body in render(launch_of(tiny()), polled_from=None)}


def test_an_operator_on_its_nodes_network_may_poll_from_any_address():
    (policy,) = (body for body in render(launch_of(tiny()), None, "*") if body["kind"] == "NetworkPolicy")
    assert policy["spec"]["ingress"][1] == {"ports": [{"protocol": "TCP", "port": 29400}]}
