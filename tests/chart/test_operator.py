import pytest

from tests.chart.helm import Chart


def test_two_replicas_elect_a_leader_and_are_never_both_away(chart: Chart) -> None:
    deployment = chart.one("Deployment")["spec"]
    assert (deployment["replicas"], deployment["strategy"]["rollingUpdate"]["maxUnavailable"]) == (2, 0)
    assert {"--namespace=kubetron", "--identity=$(POD_ID)"} <= set(chart.pod()["containers"][0]["args"])
    assert chart.one("PodDisruptionBudget")["spec"]["maxUnavailable"] == 1


def test_the_chart_renders_the_same_every_time_and_holds_no_certificate(chart: Chart) -> None:
    """Argo CD renders it at every sync, with no cluster to look into."""
    assert chart.render() == chart.render()
    assert chart.one("Secret").keys() == {"apiVersion", "kind", "metadata"}
    for webhook in chart.one("ValidatingWebhookConfiguration")["webhooks"]:
        assert (webhook["failurePolicy"], list(webhook["clientConfig"])) == ("Ignore", ["service"])


def test_the_webhook_and_the_policies_can_be_turned_off(chart: Chart) -> None:
    values = {"webhook": {"enabled": False}, "networkPolicy": {"enabled": False}}
    text = str([body for body in chart.render(values) if body["kind"] != "CustomResourceDefinition"]).lower()
    for word in ("validatingwebhook", "--webhook-port", "networkpolicies", "--network-policies"):
        assert word not in text


def test_values_kept_from_before_there_was_a_webhook_still_render(chart: Chart) -> None:
    new = ["watchNamespaces", "webhook", "networkPolicy", "rbac", "replicas", "priorityClassName"]
    assert chart.one("Deployment", dict.fromkeys(new))["spec"]["replicas"] == 1


@pytest.mark.parametrize("kind", ["Deployment", "Job"])
def test_each_pod_meets_the_restricted_level(chart: Chart, kind: str) -> None:
    pod = chart.one(kind)["spec"]["template"]["spec"]
    assert pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert pod["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    assert all("emptyDir" in volume for volume in pod.get("volumes", []))


def test_scheduling_values_reach_the_pod(chart: Chart) -> None:
    values = {
        "imagePullSecrets": [{"name": "pull"}],
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"system": "true"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    }
    pod = chart.pod(values)
    assert {field: pod[field] for field in values} == values


def test_a_namespace_that_looks_like_a_number_stays_text(chart: Chart) -> None:
    objects = chart.render({"watchNamespaces": ["1e3"]}, namespace="2026")
    places = [place for body in objects for place in (body["metadata"], *body.get("subjects", []))]
    assert {place["namespace"] for place in places if "namespace" in place} == {"2026", "1e3"}
