import re

import pytest
import yaml

from kubetron.recipe.resolve import validate_profile
from tests.chart.helm import CHART, Chart, Object, RefusedError

TRAINER_IMAGE = {"trainerImage": {"repository": "team/trainer", "tag": "26.10"}}


def with_defaults(defaults: Object) -> Object:
    return {"profile": {"defaults": defaults}}


def test_the_trainer_image_becomes_the_default_image(chart: Chart) -> None:
    assert chart.profile_defaults(TRAINER_IMAGE)["image"] == "team/trainer:26.10"


def test_an_image_among_the_defaults_wins(chart: Chart) -> None:
    assert chart.profile_defaults(TRAINER_IMAGE | with_defaults({"image": "mine:1"}))["image"] == "mine:1"


def test_the_defaults_arrive_unchanged(chart: Chart) -> None:
    defaults = {
        "image": "mine:1",
        "env": [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
        "volumes": [{"claimName": "corpus", "mountPath": "/data", "readOnly": True}],
        "podTemplate": {"spec": {"activeDeadlineSeconds": 31_536_000}},
        "storage": {"size": "2Ti", "storageClassName": "shared"},
        "scheduling": {"backend": "jobset"},
        "recovery": {"maxRestarts": 0},
        "resources": {"device": "H100", "devicesPerNode": 8, "resourceName": "nvidia.com/gpu"},
    }
    assert chart.profile_defaults(with_defaults(defaults)) == defaults


@pytest.mark.parametrize(
    "text", ["{{ .Release.Name }}", "true", "007", "a: b # c", "one\n---\nkind: Pod\n", ""]
)
def test_user_text_stays_text(chart: Chart, text: str) -> None:
    env = [{"name": "TEXT", "value": text}]
    assert chart.profile_defaults(with_defaults({"env": env}))["env"] == env


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"model": {"layers": 2}}, "profile.defaults.model: no such field"),
        ({"recovery": {"maxRestart": 1}}, "profile.defaults.recovery.maxRestart: no such field"),
        ({"env": [{"name": "A", "value": 1}]}, "profile.defaults.env[0].value: expected string, got number"),
        ({"env": {"A": "1"}}, "profile.defaults.env: expected array, got object"),
        ({"scheduling": {"backend": "slurm"}}, "profile.defaults.scheduling.backend: expected one of"),
        ({"storage": {"size": "2TB"}}, "profile.defaults.storage.size: expected the form"),
        ({"storage": {"claimName": "c" * 254}}, "claimName: expected at most 253 characters"),
        ({"storage": {"path": "shared"}}, "profile.defaults.storage.path: every run would share"),
        ({"resources": {"resourceName": ""}}, "resourceName: it is empty"),
        ({"resources": {"devicesPerNode": 0}}, "devicesPerNode: expected at least 1, got 0"),
        ({"resources": {"devicesPerNode": 129}}, "devicesPerNode: expected at most 128"),
        ({"resources": {"devicesPerNode": 1.5}}, "devicesPerNode: expected a whole number"),
        ({"volumes": [{"claimName": "data"}]}, "profile.defaults.volumes[0].mountPath: it is required"),
    ],
)
def test_defaults_that_the_crd_lacks_are_refused(chart: Chart, defaults: Object, message: str) -> None:
    with pytest.raises(RefusedError, match=re.escape(message)):
        chart.render(with_defaults(defaults))


def test_a_new_profile_shows_in_an_object_that_is_no_hook_and_restarts_nothing(chart: Chart) -> None:
    before, after = chart.one("Deployment"), chart.one("Deployment", TRAINER_IMAGE)
    assert before["metadata"] != after["metadata"]
    assert before["spec"] == after["spec"]


def test_the_profile_is_made_after_its_crd(chart: Chart) -> None:
    metadata = chart.one("TrainingProfile")["metadata"]
    assert metadata["name"] == "default"
    assert {"post-install", "post-upgrade"} <= set(metadata["annotations"]["helm.sh/hook"].split(","))


RACK = {"name": "rack", "nodeLabel": "example.com/rack", "cost": 2.5}


def topology_of(chart: Chart, topology: object) -> list[Object]:
    return chart.one("TrainingProfile", {"profile": {"topology": topology}})["spec"]["topology"]


@pytest.mark.parametrize("name", yaml.safe_load((CHART / "files/topologies.yaml").read_text()))
def test_a_ready_made_topology_is_valid_and_ends_in_a_leaf_or_nvlink(chart: Chart, name: str) -> None:
    levels = topology_of(chart, name)
    validate_profile({"topology": levels})
    assert levels[-1]["name"] == ("nvlink" if name == "nvlink" else "leaf")


def test_ready_made_levels_mix_with_ones_own(chart: Chart) -> None:
    levels = topology_of(chart, ["gke", RACK, "nvlink"])
    assert [level["name"] for level in levels] == ["spine", "leaf", "rack", "nvlink"]
    assert levels[2] == RACK


def test_there_is_no_topology_by_default(chart: Chart) -> None:
    assert "topology" not in chart.one("TrainingProfile")["spec"]


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ("GKE", "GKE is not ready-made; there are coreweave,"),
        (["gke", "eks"], "the name spine is taken"),
        (["nvlink", "gke"], "spine lies inside nvlink"),
        ([RACK | {"name": "node"}], "the name node is taken"),
        ([RACK, RACK | {"name": "row"}], "two levels read example.com/rack"),
        ([{"name": "rack"}], "nodeLabel"),
        ([RACK | {"nodeLabel": "rack=a"}], "nodeLabel"),
        ([RACK | {"cost": 0}], "cost"),
    ],
)
def test_a_topology_that_the_operator_would_refuse_is_refused(
    chart: Chart, topology: object, message: str
) -> None:
    with pytest.raises(RefusedError, match=re.escape(message)):
        topology_of(chart, topology)


def test_the_default_profile_takes_limits_and_no_system_class(chart: Chart) -> None:
    limits = {"namespaces": ["team-*"], "allowed": {"placers": ["kueue"], "images": []}}
    assert chart.one("TrainingProfile", {"profile": limits})["spec"].items() >= limits.items()
    with pytest.raises(RefusedError, match=r"profile\.allowed\.image: no such field"):
        chart.render({"profile": {"allowed": {"image": []}}})
    defaults = {"podTemplate": {"spec": {"priorityClassName": "system-node-critical"}}}
    with pytest.raises(RefusedError, match="for the cluster's own pods"):
        chart.render({"profile": {"defaults": defaults}})
