"""What the API server lets the operator's ServiceAccount write. Every other test shows that it is enough."""

import json

import pytest

from tests.support import api
from tests.support.cluster import OPERATOR_NAMESPACE, kubectl
from tests.support.recipes import resource, tiny

OURS = {"app.kubernetes.io/managed-by": "kubetron"}
NOT_OURS, PROTECTED = (
    "may write only objects with the label",
    "may write nothing in the namespace kube-system",
)
POD = {
    "restartPolicy": "Never",
    "nodeSelector": {"no": "such-node"},
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [
        {
            "name": "idle",
            "image": "none",
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
    ],
}
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
KINDS = {
    "ConfigMap": {"apiVersion": "v1"},
    "Job": {"apiVersion": "batch/v1", "spec": {"suspend": True, "template": {"spec": POD}}},
    "NetworkPolicy": {"apiVersion": "networking.k8s.io/v1", "spec": {"podSelector": {}}},
    "PersistentVolumeClaim": {"apiVersion": "v1", "spec": CLAIM},
    "Service": {"apiVersion": "v1", "spec": {"clusterIP": "None"}},
}


def refusal(place, *words, stdin=None):
    """What the API server says to the operator's account, which is nothing if it may."""
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:kubetron-operator"
    done = kubectl(account, "--namespace", place, *words, "--dry-run=server", stdin=stdin, check=False)
    return done.stderr if done.returncode else ""


def write(verb, place, *bodies):
    items = {"apiVersion": "v1", "kind": "List", "items": bodies}
    return refusal(place, verb, "--validate=false", "-f", "-", stdin=items)


def body(kind, name, labels):
    fields = KINDS.get(kind) or {"apiVersion": "v1", "spec": POD}
    return {"kind": kind, "metadata": {"name": name, "labels": labels}, **fields}


def test_it_makes_only_its_own_objects_and_none_in_kube_system(namespace):
    ours, others = ([body(kind, "new", labels) for kind in KINDS] for labels in (OURS, {}))
    assert write("create", namespace.name, *ours) == ""
    assert write("create", namespace.name, *others).count(NOT_OURS) == len(KINDS)
    assert write("create", "kube-system", *ours).count(PROTECTED) == len(KINDS)


def test_it_cannot_change_delete_or_adopt_what_is_not_its_own(namespace):
    made = [
        body(kind, *each) for kind in ("ConfigMap", "Job", "Pod") for each in (("ours", OURS), ("theirs", {}))
    ]
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": made})
    patch = f"--patch={json.dumps({'metadata': {'labels': OURS | {'new': 'label'}}})}"
    for name, refusals in (("ours", 0), ("theirs", 1)):
        answers = [
            write("replace", namespace.name, body("ConfigMap", name, OURS)),
            refusal(namespace.name, "patch", "pod", name, patch),
            *(refusal(namespace.name, "delete", kind, name) for kind in ("configmap", "job", "pod")),
        ]
        assert [answer.count(NOT_OURS) for answer in answers] == [refusals] * 5
        assert refusals or not any(answers)
    assert PROTECTED in refusal("kube-system", "delete", "configmap", "kube-root-ca.crt")


@pytest.mark.parametrize(("kind", "is_allowed"), [("TrainingRecipe", True), ("Pod", False)])
def test_its_events_are_about_recipes(namespace, kind, is_allowed):
    about = {"kind": kind, "namespace": namespace.name, "name": "first"}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "e-"}, "involvedObject": about}
    answer = write("create", namespace.name, event)
    assert answer == "" if is_allowed else NOT_OURS in answer


def test_at_home_it_keeps_to_its_lease_and_its_certificate(chart):
    lease = {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": "other", "labels": OURS},
    }
    assert NOT_OURS in write("create", OPERATOR_NAMESPACE, lease)
    assert (
        write("replace", OPERATOR_NAMESPACE, api.get("secrets", "kubetron-webhook", OPERATOR_NAMESPACE)) == ""
    )

    stored = kubectl("get", "validatingwebhookconfiguration", "kubetron", "--output=json").stdout
    renewed, widened, moved = (json.loads(stored) for _ in range(3))
    renewed["webhooks"][0]["clientConfig"]["caBundle"] = "bmV3"
    widened["webhooks"][0]["rules"][0] |= {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}
    moved["webhooks"][0]["clientConfig"]["service"]["name"] = "another"
    assert write("replace", OPERATOR_NAMESPACE, renewed) == ""
    assert write("replace", OPERATOR_NAMESPACE, widened, moved).count("no other rules or address") == 2


@pytest.mark.parametrize(("group", "kind"), [("kubetron.dev", "trainingrecipes"), ("", "pods")])
def test_it_can_let_tenants_read_profiles_and_nothing_else(chart, group, kind):
    def answer(*kinds):
        rules = [{"apiGroups": [group], "resources": [kind], "verbs": ["list"]} for group, kind in kinds]
        role = json.loads(kubectl("get", "clusterrole", "kubetron-profile-reader", "--output=json").stdout)
        del role["metadata"]["resourceVersion"]
        return write("replace", OPERATOR_NAMESPACE, role | {"rules": rules})

    assert answer() == answer(("kubetron.dev", "trainingprofiles")) == ""
    assert "and nothing else" in answer((group, kind))


def test_a_recipe_in_kube_system_is_refused_at_apply(chart):
    words = ["--namespace=kube-system", "apply", "--dry-run=server", "-f", "-"]
    answer = kubectl(*words, stdin=resource(tiny()), check=False).stderr
    assert f"{PROTECTED}, so this would never run" in answer


@pytest.mark.parametrize("field", ["serviceAccountName", "serviceAccount"])
def test_a_recipe_in_its_namespace_cannot_take_its_account(chart, field):
    def answer(account):
        recipe = resource(tiny(suspend=True, podTemplate={"spec": {field: account}}))
        words = [f"--namespace={OPERATOR_NAMESPACE}", "apply", "--dry-run=server", "-f", "-"]
        return kubectl(*words, stdin=recipe, check=False)

    assert "that account is Kubetron's own" in answer("kubetron-operator").stderr
    assert answer("default").returncode == 0
