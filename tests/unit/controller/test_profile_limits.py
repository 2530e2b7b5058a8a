"""What a profile lets its users choose, and the ways round it that they would try."""

from dataclasses import replace

import pytest

from kubetron.cli.doctor.cluster import ClusterRequest
from kubetron.controller.kube.profile_readers import reader_rules
from kubetron.controller.policy.observation import Action
from kubetron.manifests.placers.kueue import QUEUE_LABEL
from kubetron.objects.recipe import Workload
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import validate_profile
from kubetron.rules.profile_limits import ProfileLimits
from tests.support.recipes import launch_of, tiny
from tests.unit.controller.recipes import Operator
from tests.unit.controller.runs import START

DEFAULTS = {
    "image": "site/trainer:1",
    "podTemplate": {
        "spec": {
            "nodeSelector": {"pool": "shared"},
            "containers": [{"name": "proxy", "image": "site/proxy:1"}],
        }
    },
}
AUTO = {"scheduling": {"placer": "auto"}}


def limited(**allowed):
    return Operator(default={"defaults": DEFAULTS, "allowed": allowed})


def pod(**spec):
    return {"podTemplate": {"spec": spec}}


def trainer(**fields):
    return pod(containers=[{"name": "trainer", **fields}])


def label(operator, name, labels):
    operator.put(replace(operator.recipes[name], labels=labels))


FIELDS = {
    "podTemplate": [
        "spec.tolerations",
        "spec.containers.resources",
        "spec.nodeSelector.zone",
        "metadata.labels",
    ]
}
IMAGES, PLACERS, CLASSES = {"images": ["ours/*"]}, {"placers": ["scheduler"]}, {"priorityClasses": ["low"]}


@pytest.mark.parametrize(
    ("allowed", "sections", "beginning"),
    [
        (
            IMAGES,
            {"image": "evil/ours/x"},
            "image: TrainingProfile default does not allow evil/ours/x; use ours/*",
        ),
        (IMAGES, trainer(image="x"), "podTemplate.spec.containers: "),
        (IMAGES, pod(containers=[{"name": "proxy", "image": "x"}]), "podTemplate.spec.containers: "),
        (IMAGES, pod(initContainers=[{"name": "i", "image": "x"}]), "podTemplate.spec.initContainers: "),
        (IMAGES, pod(volumes=[{"name": "v", "image": {"reference": "x"}}]), "podTemplate.spec.volumes: "),
        (PLACERS, {"scheduling": {"placer": "kubetron"}}, "scheduling.placer: "),
        (PLACERS, AUTO, "scheduling.placer: auto means kubetron"),
        (PLACERS, pod(nodeName="n1"), "podTemplate.spec.nodeName: it takes the pods away"),
        (PLACERS, pod(schedulerName="mine"), "podTemplate.spec.schedulerName: "),
        (PLACERS, pod(schedulingGates=[{"name": "mine"}]), "podTemplate.spec.schedulingGates: "),
        (
            PLACERS,
            {"podTemplate": {"metadata": {"labels": {QUEUE_LABEL: "q"}}}},
            "podTemplate.metadata.labels.kueue",
        ),
        (
            CLASSES,
            pod(priorityClassName="high"),
            "podTemplate.spec.priorityClassName: TrainingProfile default",
        ),
        (
            CLASSES,
            {"podTemplate": {"metadata": {"labels": {"priorityClassName": "high"}}}},
            "podTemplate.metadata",
        ),
        (FIELDS, pod(hostNetwork=True), "podTemplate.spec.hostNetwork: "),
        (FIELDS, trainer(command=["sh"]), "podTemplate.spec.containers.command: "),
        (
            FIELDS,
            pod(containers=[{"name": "more", "image": "site/proxy:1"}]),
            "podTemplate.spec.containers.image: ",
        ),
        (FIELDS, pod(containers=[{"name": "proxy", "$patch": "delete"}]), "podTemplate.spec.containers"),
        (FIELDS, pod(securityContext={"$patch": "delete"}), "podTemplate.spec.securityContext: "),
        (FIELDS, pod(nodeSelector={"$patch": "replace", "zone": "a"}), "podTemplate.spec.nodeSelector: "),
        (FIELDS, pod(nodeSelector={"pool": {"$patch": "delete"}}), "podTemplate.spec.nodeSelector.pool: "),
        ({"podTemplate": []}, pod(tolerations=[]), "podTemplate.spec.tolerations: "),
    ],
)
def test_a_choice_outside_the_limits_is_refused_by_its_field(allowed, sections, beginning):
    assert limited(**allowed).ask("one", **sections).startswith(f"spec.{beginning}")


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"image": "ours/trainer:2"},
        DEFAULTS,  # as a run's own recipe.yaml repeats them
        pod(tolerations=[{"operator": "Exists"}], nodeSelector={"zone": "a"}),
        trainer(resources={"limits": {"memory": "64Gi"}}),
    ],
)
def test_the_profiles_defaults_and_what_it_lists_are_allowed(sections):
    assert limited(**FIELDS, **IMAGES, **PLACERS, **CLASSES).ask("one", **sections) is None


def test_a_profiles_low_class_cannot_be_dropped_for_the_clusters_default():
    operator = Operator(
        default={"defaults": pod(priorityClassName="low"), "allowed": {"priorityClasses": []}}
    )
    for value in ("", {"$patch": "delete"}):
        assert "does not allow an empty value" in operator.ask("one", **pod(priorityClassName=value))


def test_a_class_that_does_not_exist_is_named_and_a_profile_may_have_no_system_class():
    assert "there is no PriorityClass high" in Operator().ask("one", **pod(priorityClassName="high"))
    with pytest.raises(RecipeError, match=r"defaults\.podTemplate\.spec\.priorityClassName: system-"):
        validate_profile({"defaults": pod(priorityClassName="system-node-critical")})


def test_a_namespace_cannot_escape_to_a_laxer_profile():
    operator = Operator(
        default={"allowed": {"images": []}},
        open={},
        team={"namespaces": ["team-*"]},
        lab={"namespaces": ["lab"]},
    )

    def ask(namespace, profile):
        return operator.ask("one", namespace=namespace, profile=profile, image="mine")

    assert ask("team-a", "team") is None
    for profile in ("default", "open", "lab"):
        assert ask("team-a", profile).endswith(f"may not use TrainingProfile {profile}; set it to team")
    assert ask("other", "lab").endswith("set it to default or open")
    assert "does not allow mine" in ask("other", "open")


def test_the_limits_are_not_frozen_with_a_run():
    operator = Operator(default={"namespaces": ["team"], "allowed": PLACERS}, next={"namespaces": ["team"]})
    for profile in ("default", "next"):
        operator.edit("one", profile=profile)
        assert operator.launches.frozen("uid-0").basis.profile == {}


def test_a_tightened_profile_bars_a_waiting_run_and_leaves_one_that_has_trained():
    operator = Operator()
    for name in ("waiting", "live"):
        operator.edit(name, image="mine", training={"steps": 50}, **pod(hostname="h"))
    operator.train("live", 5, saved=5)
    operator.api.profiles["default"] = {
        "namespaces": ["other"],
        "allowed": {"images": [], "placers": [], "podTemplate": []},
    }

    barred = operator.reconcile("waiting")
    assert (barred.action, barred.status.condition("Validated").reason) == (Action.NONE, "NotAllowed")
    going_on = operator.train("live", 6, saved=6)
    assert (going_on.action, going_on.status.phase) == (Action.NONE, "Running")
    assert operator.reconcile("live").action is Action.START  # as after it has lost its nodes
    assert operator.ask("live", training={"steps": 999}) is None
    assert "does not allow mine:2" in operator.ask("live", image="mine:2")
    assert "spec.hostname" in operator.ask("live", **pod(hostname="another"))


def test_a_label_that_leaves_the_allowed_queue_stops_no_workload_and_makes_none():
    operator = limited(placers=["kueue"])
    operator.store("one", **AUTO)
    label(operator, "one", {QUEUE_LABEL: "team"})
    assert operator.reconcile("one").action is Action.START
    workload = Workload("w", "uid-0", operator.status("one").launch.hash, START, route="kueue-1234")
    label(operator, "one", {})
    for facts in ({"workload": workload}, {}):
        decision = operator.reconcile("one", **facts)
        assert (decision.action, decision.status.condition("Validated").reason) == (Action.NONE, "NotAllowed")


def test_a_refusal_outlasts_the_moment_in_which_helm_replaces_the_default_profile():
    operator = Operator(open={})
    operator.edit("frozen", image="mine")
    operator.api.profiles["default"] = {"allowed": IMAGES}
    operator.store("new", profile="open", image="mine")

    def actions():
        return {operator.reconcile(name).action for name in ("frozen", "new")}

    assert actions() == {Action.NONE}
    del operator.api.profiles["default"]
    assert actions() == {Action.NONE}
    operator.api.profiles["default"] = {}
    assert actions() == {Action.START}


def test_every_profile_allows_the_doctors_pods_and_no_part_of_them_to_a_run():
    def template(*node_names):
        request = ClusterRequest("default", None, list(node_names), None, 300, {})
        return request.recipe("one", {"nodes": 2})["spec"]["podTemplate"]["spec"]

    operator = limited(podTemplate=[], images=[])
    assert operator.ask("one", **pod(**template())) is None
    assert "affinity.nodeAffinity" in operator.ask("one", **pod(**template("n1")))
    assert "hostNetwork" in operator.ask("one", **pod(**template(), hostNetwork=True))
    assert "podAntiAffinity" in operator.ask("one", **pod(affinity=template()["affinity"]))


def test_tenants_are_shown_every_profile_but_those_with_a_token():
    def shown(**profiles):
        return [(rule["verbs"], rule.get("resourceNames")) for rule in reader_rules(profiles)]

    plain = {"defaults": {"env": [{"name": "NCCL_IB_PKEY", "value": "0x8001"}]}}
    token = {"defaults": trainer(env=[{"name": "HF_TOKEN", "value": "abc123"}])}
    assert shown(default=plain, team={}) == [(["get", "list"], None)]
    assert shown(default=plain, team=token) == [(["get"], ["default"])]
    assert shown(team=token) == []  # a rule with no names would show them all


def test_a_stages_selector_may_not_replace_a_node_affinity_that_the_recipe_may_not_set():
    term = {"matchExpressions": [{"key": "tenant", "operator": "In", "values": ["ours"]}]}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    }
    launch, spec = launch_of(tiny(**pod(affinity=affinity))), {"stages": {"nodeSelector": {"zone": "a"}}}
    (problem,) = ProfileLimits(launch, {"podTemplate": ["spec.nodeSelector"]}).stage_problems(spec)
    assert "stages.nodeSelector" in str(problem)
    assert not list(
        ProfileLimits(launch, {"podTemplate": ["spec.nodeSelector", "spec.affinity"]}).stage_problems(spec)
    )
