from tests.chart.helm import Chart


def test_two_operators_never_run_at_once(chart: Chart) -> None:
    deployment = chart.one("Deployment")["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})


def test_the_pod_meets_the_restricted_level(chart: Chart) -> None:
    pod = chart.pod()
    assert pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert pod["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    assert all("emptyDir" in volume for volume in pod["volumes"])


def test_scheduling_values_reach_the_pod(chart: Chart) -> None:
    values = {
        "imagePullSecrets": [{"name": "pull"}],
        "nodeSelector": {"system": "true"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    }
    pod = chart.pod(values)
    assert {field: pod[field] for field in values} == values


def test_a_namespace_that_looks_like_a_number_stays_text(chart: Chart) -> None:
    objects = {document["kind"]: document for document in chart.render(namespace="2026")}
    assert objects["Deployment"]["metadata"]["namespace"] == "2026"
    assert objects["ServiceAccount"]["metadata"]["namespace"] == "2026"
    assert objects["ClusterRoleBinding"]["subjects"][0]["namespace"] == "2026"


def test_the_role_grants_this_and_no_more(chart: Chart) -> None:
    granted = [
        (f"{resource}.{group}".rstrip("."), " ".join(rule["verbs"]))
        for rule in chart.one("ClusterRole")["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    ]
    assert sorted(granted) == [
        ("configmaps", "get list create update delete"),
        ("events", "list create"),
        ("jobs.batch", "get create delete"),
        ("jobsets.jobset.x-k8s.io", "get create delete"),
        ("leases.coordination.k8s.io", "get"),
        ("namespaces", "get"),
        ("nodes", "get list watch"),
        ("persistentvolumeclaims", "get create"),
        ("persistentvolumes", "get"),
        ("pods", "get list watch patch delete"),
        ("priorityclasses.scheduling.k8s.io", "list"),
        ("pytorchjobs.kubeflow.org", "get create delete"),
        ("services", "get create"),
        ("storageclasses.storage.k8s.io", "get"),
        ("trainingprofiles.kubetron.dev", "get list watch"),
        ("trainingrecipes.kubetron.dev", "get list watch"),
        ("trainingrecipes/status.kubetron.dev", "update"),
        ("workloads.kueue.x-k8s.io", "list"),
    ]
