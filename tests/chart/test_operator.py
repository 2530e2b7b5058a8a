import pytest

from tests.chart.helm import Chart, RefusedError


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


def test_on_the_hosts_network_it_needs_no_spare_node_and_its_ports_can_move(chart: Chart) -> None:
    deployment = chart.one("Deployment", {"hostNetwork": True, "httpPort": 18080})["spec"]
    pod = deployment["template"]["spec"]
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert {"--host-network", "--health=http://0.0.0.0:18080/healthz"} <= set(pod["containers"][0]["args"])
    assert pod["containers"][0]["ports"][0]["containerPort"] == 18080
    with pytest.raises(RefusedError, match="httpPort has the same number"):
        chart.render({"httpPort": 9443})


def test_pod_labels_and_annotations_reach_each_pod_and_leave_the_selector_whole(chart: Chart) -> None:
    values = {"podLabels": {"cost": "42", "app.kubernetes.io/name": "x"}, "podAnnotations": {"mesh": "false"}}
    specs = {body["kind"]: body.get("spec") for body in chart.render(values)}
    for metadata in (specs[kind]["template"]["metadata"] for kind in ("Deployment", "Job")):
        assert (metadata["labels"]["cost"], metadata["annotations"]["mesh"]) == ("42", "false")
    deployment = specs["Deployment"]
    assert (
        deployment["selector"]["matchLabels"].items() <= deployment["template"]["metadata"]["labels"].items()
    )


def test_the_admission_policy_covers_all_that_the_roles_may_write(chart: Chart) -> None:
    def resources(rules):
        return {(group, name) for rule in rules for group in rule["apiGroups"] for name in rule["resources"]}

    objects = {(body["kind"], body["metadata"]["name"]): body for body in chart.render()}
    roles = ("kubetron", "kubetron-runs", "kubetron-home", "kubetron-uninstall")
    rules = [rule for role in roles for rule in objects["ClusterRole", role]["rules"]]
    writable = resources(rule for rule in rules if set(rule["verbs"]) - {"get", "list", "watch"})
    policy = objects["ValidatingAdmissionPolicy", "kubetron-own-objects"]["spec"]
    assert resources(policy["matchConstraints"]["resourceRules"]) == writable >= {("batch", "jobs")}


def test_a_cluster_with_no_admission_policies_gets_none_and_still_runs_nothing_in_kube_system(
    chart: Chart,
) -> None:
    text = chart.helm("template", "--kube-version=v1.29.9-gke.1", "release")
    assert ("ValidatingAdmissionPolicy" in text, "--protect=kube-system" in text) == (False, True)
    assert "kube-system" not in chart.helm("template", "release", values={"protectedNamespaces": []})


def test_the_uninstall_hook_stays_out_of_a_mesh_that_the_operator_is_in(chart: Chart) -> None:
    values = {"podLabels": {"sidecar.istio.io/inject": "true"}}
    pods = {body["kind"]: body.get("spec", {}).get("template") for body in chart.render(values)}
    assert pods["Deployment"]["metadata"]["labels"]["sidecar.istio.io/inject"] == "true"
    assert pods["Job"]["metadata"] == {
        "labels": {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"},
        "annotations": {"linkerd.io/inject": "disabled"},
    }
