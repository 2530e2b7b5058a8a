"""The PodGroups of Volcano and KAI, and what the rules say of each."""

from collections import Counter, defaultdict

import pytest

from kubetron.manifests.kinds import KAI_POD_GROUP, VOLCANO_POD_GROUP, Kind
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.pod_group import AXES_ANNOTATION, SUBGROUP_GATE, subgroup_names
from kubetron.manifests.placers.registry import PLACERS, placer_for, placer_labels, warnings_of
from kubetron.manifests.pod import pod_template
from kubetron.manifests.render import render
from kubetron.parallelism.groups import pod_groups
from kubetron.placement.cluster import Node
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.runtime import BACKEND_NAMES
from tests.support.racks import PROFILE, RACK, SPINE, TWO_NODE_EXPERTS, whole_nodes
from tests.support.recipes import OWNER, launch_of, problems_of

VOLCANO_QUEUE, KAI_QUEUE = "scheduling.volcano.sh/queue-name", "kai.scheduler/queue"
KINDS = {"volcano": VOLCANO_POD_GROUP, "kai": KAI_POD_GROUP}
both = pytest.mark.parametrize("placer", KINDS)


def spec_of(placer, pod=None, **scheduling):
    """Eight pods: two stages of four, in which pairs share their experts."""
    two_stages = merge(TWO_NODE_EXPERTS, {"model": {"layers": 2}, "parallelism": {"pipeline": 2}})
    return merge(
        whole_nodes(8, scheduling={"placer": placer} | scheduling, **two_stages), {"podTemplate": pod}
    )


def launched(placer, profile=PROFILE["spec"], owner=OWNER, **options):
    return launch_of(spec_of(placer, **options), profile, owner)


def group_of(launch, labels=None, nodes=()):
    objects = render(launch, PlacerContext(labels or {}, nodes))
    (group,) = [body for body in objects if body["kind"] == "PodGroup"]
    return group


def pod_of(launch):
    return placer_for(launch, {}).patch_pod(pod_template(launch, "index"), launch, PlacerContext())


def members(launch):
    """The pods of each subgroup, as the operator labels them."""
    found, axes = defaultdict(list), pod_of(launch)["metadata"]["annotations"][AXES_ANNOTATION]
    for pod, name in sorted(subgroup_names(launch.recipe, axes.split(",")).items()):
        found[name].append(pod)
    return dict(found)


@both
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_under_every_backend_all_pods_join_one_group_that_is_made_before_them(placer, backend):
    launch = launched(placer, {}, backend=backend, pod={"spec": {"priorityClassName": "train"}})
    objects, group = render(launch), group_of(launch)
    assert (Kind.of(group), group["spec"]["minMember"]) == (KINDS[placer], 8)
    assert group["spec"]["priorityClassName"] == "train"
    after = str(objects[objects.index(group) + 1 :])
    key, name = {
        "volcano": ("scheduling.k8s.io/group-name", "volcano"),
        "kai": ("pod-group-name", "kai-scheduler"),
    }[placer]
    assert f"'{key}': '{group['metadata']['name']}'" in after
    assert f"'schedulerName': '{name}'" in after
    assert "schedulingGates" not in after
    assert "opology" not in str(group)


@both
def test_runs_of_one_name_in_two_namespaces_have_groups_of_two_names(placer):
    owners = [Owner(name="first", namespace=namespace, uid="") for namespace in "ab"]
    assert len({group_of(launched(placer, owner=owner))["metadata"]["name"] for owner in owners}) == 2


@pytest.mark.parametrize(
    ("written", "made"),
    [("runai-scheduler",) * 2, ("default-scheduler", "kai-scheduler"), ("volcano", "kai-scheduler")],
)
def test_a_pod_template_may_rename_the_scheduler_but_not_choose_another(written, made):
    assert pod_of(launched("kai", pod={"spec": {"schedulerName": written}}))["spec"]["schedulerName"] == made


@pytest.mark.parametrize(
    ("metadata", "placer"),
    [
        ({"labels": {VOLCANO_QUEUE: "team"}}, "volcano"),
        ({"annotations": {VOLCANO_QUEUE: "team"}}, "volcano"),
        ({"labels": {KAI_QUEUE: "team"}}, "kai"),
    ],
)
def test_a_queue_on_the_recipe_makes_auto_choose_its_scheduler(metadata, placer):
    group = group_of(
        launched("auto"), placer_labels(metadata.get("labels", {}), metadata.get("annotations", {}))
    )
    assert (Kind.of(group), group["spec"]["queue"]) == (KINDS[placer], "team")


@both
def test_the_queue_is_the_labels_or_else_the_profiles_or_else_the_schedulers_default(placer):
    launch = launched(placer, {"defaults": {"scheduling": {"queue": "shared"}}})
    assert group_of(launch, {PLACERS[placer].queue_label: "own"})["spec"]["queue"] == "own"
    assert group_of(launch)["spec"]["queue"] == "shared"
    assert (
        group_of(launched(placer))["spec"].get("queue") == {"volcano": None, "kai": "default-queue"}[placer]
    )


def test_a_queue_in_the_spec_reaches_kueue_too():
    assert (
        render(launched("kueue", queue="shared"))[-1]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]
        == "shared"
    )


def test_a_queue_that_no_scheduler_would_read_is_pointed_out():
    (refusal,) = problems_of(spec_of("auto", queue="team"))
    assert "scheduling.queue" in refusal
    assert any("not in team" in warning for warning in launched("kubetron", queue="team").warnings)
    by_name = launched("auto", pod={"spec": {"schedulerName": "volcano"}})
    assert any("set scheduling.placer to volcano" in warning for warning in by_name.warnings)


def test_volcano_is_told_what_all_of_the_pods_request():
    sized = {"name": "trainer", "resources": {"requests": {"cpu": "100m", "memory": "1Ki"}}}
    launch = launched("volcano", pod={"spec": {"hostNetwork": True, "containers": [sized]}})
    assert group_of(launch)["spec"]["minResources"] == {
        "cpu": "800m",
        "memory": "8192",
        "nvidia.com/gpu": "64",
        "pods": "8",
    }


def test_volcano_is_asked_to_keep_the_heaviest_groups_close_and_waits_for_nothing():
    launch = launched("volcano")
    spec = group_of(launch)["spec"]
    (policy,) = spec["subGroupPolicy"]
    assert spec["networkTopology"] == policy["networkTopology"] == {"mode": "soft"}
    assert (policy["subGroupSize"], policy["minSubGroups"]) == (2, 4)
    assert list(members(launch).values()) == pod_groups(launch.recipe, "expert")
    assert pod_of(launch)["spec"]["schedulingGates"] == [{"name": SUBGROUP_GATE}]


def test_volcano_keeps_together_pods_that_are_not_consecutive():
    launch = launched("volcano", keepWithin={"pipeline": "rack", "all": "spine"})
    spec = group_of(launch)["spec"]
    assert spec["networkTopology"] == {"mode": "hard", "highestTierName": SPINE}
    assert spec["subGroupPolicy"][0]["networkTopology"] == {"mode": "hard", "highestTierName": RACK}
    assert list(members(launch).values()) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert not [warning for warning in launch.warnings if "keepWithin" in warning]


@pytest.mark.parametrize(("placer", "labels"), [("volcano", {}), ("auto", {VOLCANO_QUEUE: "team"})])
def test_two_layers_become_one_stricter_layer_under_volcano_with_a_warning(placer, labels):
    launch = launched(placer, keepWithin={"expert": "rack", "data": "spine"})
    (policy,) = group_of(launch, labels)["spec"]["subGroupPolicy"]
    assert (policy["subGroupSize"], policy["networkTopology"]["highestTierName"]) == (4, RACK)
    assert any("4 pods must share a rack where 2 would do" in text for text in warnings_of(launch, labels))


def test_volcano_cannot_keep_pods_on_one_node():
    (refusal,) = problems_of(spec_of("volcano", keepWithin={"expert": "node"}), PROFILE["spec"])
    assert "scheduling.keepWithin.expert" in refusal


def test_kai_waits_for_a_replacement_as_long_as_kubetron_does():
    launch = launch_of(merge(spec_of("kai"), {"recovery": {"gangSeconds": 1234}}))
    assert group_of(launch)["spec"]["stalenessGracePeriod"] == "1234s"
    assert pod_of(launch)["metadata"]["annotations"]["kai.scheduler/skip-podgrouper"] == "true"


def test_kai_is_told_of_a_preference_only_with_a_topology_and_at_a_level_that_nodes_have():
    assert "opology" not in str(group_of(launched("kai")))
    launch = launched("kai", kaiTopology="fabric")
    for nodes, level in [((), RACK), ([Node("a", {SPINE: "s"})], SPINE)]:
        spec = group_of(launch, nodes=nodes)["spec"]
        constraints = [each["topologyConstraint"] for each in (spec, *spec["subGroups"])]
        assert constraints == [{"topology": "fabric", "preferredTopologyLevel": level}] * 5


def test_a_limit_is_never_dropped_for_want_of_a_topology():
    launch = launched("kai", keepWithin={"all": "rack"})
    assert group_of(launch)["spec"]["topologyConstraint"] == {
        "topology": "racks",
        "requiredTopologyLevel": RACK,
    }
    assert any("scheduling.kaiTopology" in warning for warning in launch.warnings)


@pytest.mark.parametrize(
    "limits",
    [
        {"expert": "rack", "data": "spine"},
        {"expert": "rack", "pipeline": "spine"},
        {"data": "spine"},
        {"pipeline": "rack", "all": "spine"},
        {"expert": "node", "data": "rack", "all": "spine"},
    ],
    ids=str,
)
def test_kais_tree_counts_every_pod_and_holds_each_group_within_its_level(limits):
    launch = launched("kai", keepWithin=limits, kaiTopology="fabric")
    spec, leaves = group_of(launch)["spec"], members(launch)
    tree = {each.get("name"): each for each in (spec, *spec["subGroups"])}
    children = Counter(each.get("parent") for each in spec["subGroups"])
    assert len(tree) == len(spec["subGroups"]) + 1
    for name, each in tree.items():
        counts = (None, children[name]) if children[name] else (len(leaves[name]), None)
        assert (each.get("minMember"), each.get("minSubGroup")) == counts

    def ancestors(name):
        return {name} | (ancestors(tree[name].get("parent")) if name else set())

    above = {pod: ancestors(name) for name, pods in leaves.items() for pod in pods}
    labels = {"spine": SPINE, "rack": RACK, "node": "kubernetes.io/hostname"}
    for axis, level in limits.items():
        for group in pod_groups(launch.recipe, axis):
            shared = set.intersection(*(above[pod] for pod in group))
            assert labels[level] in {
                tree[name]["topologyConstraint"].get("requiredTopologyLevel") for name in shared
            }
