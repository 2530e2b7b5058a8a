from tests.chart.helm import Chart, Object


def is_hook(body: Object) -> bool:
    return "helm.sh/hook" in body["metadata"].get("annotations", {})


def grants(chart: Chart, role: str) -> list[tuple[str, str]]:
    (found,) = (body for body in chart.render() if (body["kind"], name_of(body)) == ("ClusterRole", role))
    return sorted(
        (
            " ".join([f"{resource}.{group}".rstrip("."), *rule.get("resourceNames", [])]),
            " ".join(rule["verbs"]),
        )
        for rule in found["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    )


def name_of(body: Object) -> str:
    return body["metadata"]["name"]


def test_of_the_whole_cluster_the_operator_only_reads(chart: Chart) -> None:
    assert grants(chart, "kubetron") == [
        ("clusterroles.rbac.authorization.k8s.io kubetron-profile-reader", "get update"),
        ("deviceclasses.resource.k8s.io", "list watch"),
        ("leases.coordination.k8s.io", "get"),
        ("limitranges", "list watch"),
        ("namespaces", "get"),
        ("nodes", "get list watch"),
        ("persistentvolumes", "get"),
        ("pods", "get list watch"),
        ("priorityclasses.scheduling.k8s.io", "list"),
        ("resourceclaims.resource.k8s.io", "list watch"),
        ("resourcequotas", "list watch"),
        ("resourceslices.resource.k8s.io", "list watch"),
        ("runtimeclasses.node.k8s.io", "get"),
        ("storageclasses.storage.k8s.io", "get list"),
        ("trainingprofiles.kubetron.dev", "get list watch"),
        ("trainingrecipes.kubetron.dev", "get list watch"),
        ("validatingwebhookconfigurations.admissionregistration.k8s.io kubetron", "get update"),
    ]


def test_where_runs_are_it_has_this_and_no_more(chart: Chart) -> None:
    assert grants(chart, "kubetron-runs") == [
        ("computedomains.resource.nvidia.com", "get list create delete"),
        ("configmaps", "get list create update delete"),
        ("events", "list create"),
        ("jobs.batch", "get list watch create delete"),
        ("jobsets.jobset.x-k8s.io", "get list watch create delete"),
        ("networkpolicies.networking.k8s.io", "get create"),
        ("persistentvolumeclaims", "get list create patch delete"),
        ("podgroups.scheduling.run.ai", "get list create delete"),
        ("podgroups.scheduling.volcano.sh", "get list create delete"),
        ("pods", "create patch delete"),
        ("podtemplates", "create delete"),
        ("provisioningrequests.autoscaling.x-k8s.io", "list watch create delete"),
        ("pytorchjobs.kubeflow.org", "get list watch create delete"),
        ("services", "get create"),
        ("trainingrecipes.kubetron.dev", "delete"),
        ("trainingrecipes/status.kubetron.dev", "update"),
        ("trainingruntimes.trainer.kubeflow.org", "get list create delete"),
        ("trainingruntimes/finalizers.trainer.kubeflow.org", "update"),
        ("trainjobs.trainer.kubeflow.org", "get list watch create delete"),
        ("workloads.kueue.x-k8s.io", "list"),
    ]


def test_the_only_secret_that_it_reads_is_its_own(chart: Chart) -> None:
    assert grants(chart, "kubetron-home") == [
        ("leases.coordination.k8s.io", "create"),
        ("leases.coordination.k8s.io kubetron", "update"),
        ("secrets kubetron-webhook", "get update"),
    ]


def test_watched_namespaces_confine_its_writes(chart: Chart) -> None:
    def bindings(values: Object) -> set[tuple[str, str | None]]:
        found = [body for body in chart.render(values) if body["kind"].endswith("RoleBinding")]
        lasting = [body for body in found if not is_hook(body)]
        return {(body["roleRef"]["name"], body["metadata"].get("namespace")) for body in lasting}

    always = {("kubetron", None), ("kubetron-home", "kubetron"), ("kubetron-profile-reader", None)}
    assert bindings({}) == always | {("kubetron-runs", None)}
    assert bindings({"watchNamespaces": ["a", "b"]}) == always | {
        ("kubetron-runs", "a"),
        ("kubetron-runs", "b"),
    }


def test_an_upgrade_takes_all_roles_from_an_operator_that_knows_no_lease(chart: Chart) -> None:
    """It ran as `kubetron`, and a rolling update leaves it up beside the new leader."""
    lasting = [body for body in chart.render() if not is_hook(body)]
    (deployment,) = (body for body in lasting if body["kind"] == "Deployment")
    accounts = {name_of(body) for body in lasting if body["kind"] == "ServiceAccount"}
    subjects = [subject for body in lasting for subject in body.get("subjects", [])]
    bound = {subject["name"] for subject in subjects if subject["kind"] == "ServiceAccount"}
    assert accounts == bound == {deployment["spec"]["template"]["spec"]["serviceAccountName"]} != {"kubetron"}


def test_the_users_roles_can_stay_out_of_the_built_in_ones(chart: Chart) -> None:
    assert "aggregate-to" in str(chart.render())
    assert "aggregate-to" not in str(chart.render({"rbac": {"aggregate": False}}))


def test_the_chart_alone_shows_no_profile_to_all_who_are_signed_in(chart: Chart) -> None:
    found = {body["kind"]: body for body in chart.render() if name_of(body) == "kubetron-profile-reader"}
    assert [subject["name"] for subject in found["ClusterRoleBinding"]["subjects"]] == [
        "system:authenticated"
    ]
    assert "rules" not in found["ClusterRole"]
