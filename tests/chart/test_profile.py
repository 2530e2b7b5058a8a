import re

import pytest

from tests.chart.helm import Chart, Object, RefusedError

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
    ],
)
def test_defaults_that_the_crd_lacks_are_refused(chart: Chart, defaults: Object, message: str) -> None:
    with pytest.raises(RefusedError, match=re.escape(message)):
        chart.render(with_defaults(defaults))


def test_the_profile_is_made_after_its_crd(chart: Chart) -> None:
    metadata = chart.one("TrainingProfile")["metadata"]
    assert metadata["name"] == "default"
    assert {"post-install", "post-upgrade"} <= set(metadata["annotations"]["helm.sh/hook"].split(","))
