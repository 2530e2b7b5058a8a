"""What the users of one namespace may do, and what they cannot do to another."""

import pytest

from tests.support.cluster import OPERATOR_NAMESPACE, Namespace, kubectl, operator_pods
from tests.support.recipes import parked


@pytest.mark.parametrize(
    ("role", "allowed"),
    [
        ("view", ["watch ktr"]),
        ("edit", ["watch ktr", "create ktr", "delete ktr"]),
        ("admin", ["watch ktr", "create ktr", "delete ktr"]),
    ],
)
def test_kubernetes_own_roles_cover_recipes_but_not_their_status_or_profiles(namespace, role, allowed):
    namespace.kubectl("create", "rolebinding", "user", f"--clusterrole={role}", "--user=user")
    wishes = ["watch ktr", "create ktr", "delete ktr", "update ktr --subresource=status"]
    wishes += ["update trainingprofiles"]
    ask = ["auth", "can-i", "--as=user"]
    assert [
        wish for wish in wishes if not namespace.kubectl(*ask, *wish.split(), check=False).returncode
    ] == allowed


def test_a_runs_network_policy_selects_its_own_pods_and_the_operators(namespace):
    def selected(place, selector):
        labels = ",".join(f"{key}={value}" for key, value in selector["matchLabels"].items())
        return {pod["metadata"]["name"] for pod in place.list("pods", labels=labels)}

    run, other = namespace.submit(parked()), namespace.submit(parked(), "other")
    (pod,), _ = run.wait(lambda: run.pods), other.wait(lambda: other.pods)
    policy = namespace.get("networkpolicies", "first-ranks")
    assert policy["metadata"]["ownerReferences"][0]["name"] == "first"
    assert selected(namespace, policy["spec"]["podSelector"]) == {pod["metadata"]["name"]}
    (operator,) = policy["spec"]["ingress"][1]["from"]
    assert list(operator["namespaceSelector"]["matchLabels"].values()) == [OPERATOR_NAMESPACE]
    assert selected(Namespace(OPERATOR_NAMESPACE), operator["podSelector"]) >= operator_pods().keys() != set()


def test_a_pod_elsewhere_with_a_runs_labels_is_not_part_of_it(namespace):
    run = namespace.submit(parked())
    (pod,) = run.wait(lambda: run.pods)
    with Namespace.fresh() as elsewhere:
        spec = pod["spec"] | {
            "volumes": [],
            "containers": [pod["spec"]["containers"][0] | {"volumeMounts": []}],
        }
        metadata = {"name": "copy", "labels": pod["metadata"]["labels"]}
        elsewhere.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        run.edit(suspend=True)
        run.wait_for_condition("Suspended")  # which it is only once none of its pods is left
        assert elsewhere.get("pods", "copy")["status"]["phase"] == "Pending"


def test_a_recipe_of_200_kb_reconciles_and_nothing_that_is_watched_gains_a_mark(namespace):
    run = namespace.submit(parked(env=[{"name": f"LARGE_{n}", "value": "x" * 50_000} for n in range(4)]))
    run.wait_for_condition("Scheduled", "False", "Unschedulable")
    assert list(run.body["metadata"]["annotations"]) == ["kubectl.kubernetes.io/last-applied-configuration"]
    marks = "{.items[*].metadata['annotations','finalizers']}"
    assert "kopf" not in kubectl("get", "ktr,pods,nodes", "--all-namespaces", f"-o=jsonpath={marks}").stdout
