"""What admission says of a topology, of keepWithin and of a podTemplate's constraints."""

import pytest

from kubetron.recipe.merge import merge
from kubetron.recipe.pod_template import PREFERRED, REQUIRED
from tests.support.placement import TOPOLOGY
from tests.support.recipes import launch_of, problems_of, tiny

PROFILE = {"topology": TOPOLOGY}
SPINE, LEAF = TOPOLOGY


def limited(placer="auto", **keep_within):
    scheduling = {"placer": placer, "keepWithin": keep_within}
    return tiny(resources={"nodes": 4}, parallelism={"pipeline": 2}, scheduling=scheduling)


@pytest.mark.parametrize(
    ("topology", "words"),
    [
        ([SPINE, LEAF | {"name": "node"}], "topology[1].name, the level node is implied"),
        ([SPINE, LEAF | {"name": "spine"}], "topology[1].name, two levels are called spine"),
        ([SPINE, SPINE | {"name": "leaf"}], "topology[1].nodeLabel, two levels read net/spine"),
        ([SPINE | {"nvlink": True}, LEAF], "topology[1].nvlink, leaf lies inside spine"),
        ([LEAF | {"nodeLabel": "rack=1"}], "topology[0].nodeLabel, 'rack=1' is not allowed"),
    ],
)
def test_a_bad_topology_is_refused(topology, words):
    (problem,) = problems_of(tiny(), {"topology": topology})
    assert words in problem


def test_a_limit_must_name_a_level_of_the_profile():
    assert problems_of(limited(data="lef"), PROFILE) == [
        "spec.scheduling.keepWithin.data: the profile default has no level 'lef'; did you mean leaf?"
    ]
    assert "give the TrainingProfile a topology" in problems_of(limited(data="leaf"))[0]


def test_a_recipe_lifts_a_profiles_limit_with_cluster():
    profile = PROFILE | {"defaults": {"scheduling": {"keepWithin": {"data": "leaf", "expert": "leaf"}}}}
    (problem,) = problems_of(limited("scheduler"), profile)
    assert problem.startswith("spec.scheduling.keepWithin.data: the scheduler places one pod at a time")
    launch = launch_of(limited("scheduler", data="cluster"), profile)
    assert launch.recipe.scheduling.keep_within.limits == {"expert": "leaf"}


def test_a_limit_that_kueue_must_tighten_draws_a_warning():
    (warning,) = launch_of(limited("kueue", pipeline="leaf"), PROFILE).warnings
    assert "so 4 must share a leaf where 2 would do" in warning
    assert launch_of(limited("kueue", data="leaf"), PROFILE).warnings == []


@pytest.mark.parametrize(
    ("pod", "beginning"),
    [
        ({"affinity": {"podAffinity": {REQUIRED: [{}]}}}, "affinity.podAffinity: Kubetron chooses"),
        (
            {"affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone"}]}}},
            "affinity.podAntiAffinity: Kub",
        ),
        ({"affinity": {"nodeAffinity": {PREFERRED: [{}]}}}, "affinity.nodeAffinity: a preference"),
        ({"topologySpreadConstraints": [{"topologyKey": "zone"}]}, "topologySpreadConstraints: Kubetron"),
        ({"resourceClaims": [{"name": "nic"}]}, "resourceClaims: Kubetron chooses"),
    ],
)
def test_a_constraint_that_is_not_weighed_draws_a_warning(pod, beginning):
    spec = tiny(podTemplate={"spec": pod})
    (warning,) = launch_of(spec).warnings
    assert warning.startswith(f"spec.podTemplate.spec.{beginning}")
    assert launch_of(merge(spec, {"scheduling": {"placer": "scheduler"}})).warnings == []
