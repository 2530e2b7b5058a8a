"""What the users of one namespace may do, and what they cannot do to another."""

import pytest

from tests.support import api
from tests.support.cluster import OPERATOR_NAMESPACE, Namespace, kubectl, operator_pods
from tests.support.recipes import parked, resource
from tests.support.waiting import wait_for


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


def test_a_tenant_reads_the_profiles_but_none_that_holds_a_token(strict):
    def reads(*words):
        return kubectl("get", "trainingprofiles", *words, "--as=user", check=False).returncode == 0

    def set_env(*variables):
        api.patch("trainingprofiles", strict, {"spec": {"defaults": {"env": variables}}})

    set_env({"name": "WANDB_API_KEY", "value": "abcdef123456"})
    wait_for(lambda: not reads(strict))
    assert (reads(), reads("default"), reads("--watch-only", "--request-timeout=1s")) == (False, True, False)
    set_env({"name": "WANDB_API_KEY", "valueFrom": {"secretKeyRef": {"name": "wandb", "key": "key"}}})
    wait_for(reads)


@pytest.fixture
def strict(namespace):
    """The name of a profile of this namespace alone."""
    spec = {
        "namespaces": [namespace.name],
        "allowed": {"placers": ["scheduler"], "images": [], "podTemplate": ["spec.nodeSelector"]},
        "defaults": {"image": "localhost/kubetron-trainer:dev"},
    }
    head = {"apiVersion": "kubetron.dev/v1alpha1", "kind": "TrainingProfile"}
    api.apply("trainingprofiles", head | {"metadata": {"name": namespace.name}, "spec": spec})
    yield namespace.name
    api.delete("trainingprofiles", namespace.name)


def test_a_profiles_limits_hold_at_apply_and_without_the_webhook(namespace, strict):
    def answer(spec):
        return namespace.kubectl(
            "apply", "--dry-run=server", "-f", "-", stdin=resource(spec), check=False
        ).stderr

    assert f"may not use TrainingProfile default; set it to {strict}" in answer(parked())
    assert "does not allow other:1" in answer(parked(profile=strict, image="other:1"))
    namespace.bypass_webhook()
    run = namespace.submit(parked(profile=strict, image="other:1"))
    assert "does not allow other:1" in run.wait_for_condition("Validated", "False", "NotAllowed")["message"]
    assert namespace.made_by_kubetron() == set()
    api.patch("trainingprofiles", strict, {"spec": {"allowed": {"images": ["other:*"]}}})
    run.wait(lambda: run.pods)


def test_a_label_cannot_take_a_run_to_a_placer_that_is_not_allowed(namespace, strict):
    api.patch("trainingprofiles", strict, {"spec": {"allowed": {"placers": ["kubetron"]}}})
    run = namespace.submit(parked(profile=strict, scheduling={"placer": "auto"}))
    run.wait_for_condition("Scheduled", "False", "CannotFit")
    label = ["label", "ktr", "first", "kueue.x-k8s.io/queue-name=team"]
    assert "auto means kueue" in namespace.kubectl(*label, check=False).stderr
    namespace.bypass_webhook()
    run.wait(lambda: namespace.kubectl(*label, check=False).returncode == 0)
    run.wait_for_condition("Validated", "False", "NotAllowed")
    assert namespace.list("jobs") == []


@pytest.mark.parametrize(
    ("name", "is_stored", "words"),
    [("system-node-critical", False, "for the cluster's own pods"), ("hihg", True, "no PriorityClass hihg")],
)
def test_a_priority_class_that_cannot_be_used_is_named_at_apply(namespace, name, is_stored, words):
    recipe = resource(parked(podTemplate={"spec": {"priorityClassName": name}}))
    applied = namespace.kubectl("apply", "-f", "-", stdin=recipe, check=False)
    assert (applied.returncode == 0, words in applied.stderr) == (is_stored, True)
