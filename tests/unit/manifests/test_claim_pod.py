"""The pods that work on a claim, and what recipes use of one."""

import subprocess
import sys

import pytest

from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import annotated_fields, bare_launch, claim_pod, small_resources
from kubetron.manifests.inspection import inspection_command
from kubetron.manifests.pod import pod_template
from kubetron.manifests.render import new_claim
from kubetron.objects.claim_use import reads_folder
from kubetron.objects.status import RunFolder
from tests.support.recipes import OWNER, launch_of, tiny


def test_a_claim_keeps_what_a_pod_on_it_needs_and_no_secret():
    trainer = {"name": "trainer", "imagePullPolicy": "Never", "env": [{"name": "KEY", "value": "hidden"}]}
    pod = {
        "securityContext": {"runAsUser": 7},
        "imagePullSecrets": [{"name": "pull"}],
        "containers": [trainer],
    }
    launch = launch_of(tiny(image="own:1", podTemplate={"spec": pod}, storage={"path": "a/b"}))
    claim = new_claim(launch)
    later = bare_launch(OWNER, annotated_fields(claim), {"defaults": {"resources": {"device": "cpu"}}})
    before, after = (claim_pod(pod_template(each, INDEX_LABEL), {}, [], {}) for each in (launch, later))
    assert before == after
    assert (after["spec"]["securityContext"]["runAsUser"], later.recipe.storage.path) == (7, "a/b")
    assert "hidden" not in str(claim)
    assert "ownerReferences" not in claim["metadata"]


@pytest.mark.parametrize(
    ("bounds", "left", "requests", "limits"),
    [
        ({}, {}, ("100m", "128Mi"), ("1", "1Gi")),
        ({"max": {"cpu": "50m", "memory": "256Mi"}}, {}, ("50m", "128Mi"), ("50m", "256Mi")),
        ({"min": {"cpu": "2", "memory": "256Mi"}}, {}, ("2", "256Mi"), ("2", "1Gi")),
        ({"maxLimitRequestRatio": {"cpu": "1", "memory": "2"}}, {}, ("100m", "128Mi"), ("100m", "256Mi")),
        ({}, {"limits.cpu": "300m"}, ("100m", "128Mi"), ("300m", "1Gi")),
    ],
)
def test_its_resources_suit_the_namespace(bounds, left, requests, limits):
    found = small_resources(
        [{"spec": {"limits": [{"type": "Container", **bounds}]}}], [{"status": {"hard": left}}]
    )
    assert (tuple(found["requests"].values()), tuple(found["limits"].values())) == (requests, limits)


@pytest.mark.parametrize(
    ("name", "text", "is_empty"),
    [
        ("team/first/generations/1/traceback.txt", "x", True),
        ("team/first/metrics.jsonl", "", True),
        ("lost+found/x", "x", True),
        ("team/first/metrics.jsonl", "x", False),
        ("team/first/checkpoints/step-1/x", "x", False),
        ("team/first/data/tokens.bin", "x", False),
        ("team/second/run.json", "x", False),
        ("corpus", "", False),
    ],
)
def test_only_a_starts_bookkeeping_counts_as_nothing(tmp_path, name, text, is_empty):
    for path, written in {"team/first/run.json": "{}", name: text}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(written)
    command = [sys.executable, *inspection_command(str(tmp_path), "team/first")[1:]]
    assert (subprocess.run(command, capture_output=True).returncode == 0) == is_empty


MOUNTED = {"volumes": [{"claimName": "runs", "mountPath": "/earlier"}]}


@pytest.mark.parametrize(
    ("own_claim", "spec", "reads"),
    [
        ("runs", {"initFrom": {"checkpoint": "team/first"}}, True),
        ("runs", {"initFrom": {"huggingface": "/runs/team/first/export"}}, True),
        ("runs", {"data": {"sources": [{"path": "/runs/team/*/text.jsonl"}]}}, True),
        ("runs", {"initFrom": {"checkpoint": "team/first-long"}}, False),
        ("own", {"initFrom": {"checkpoint": "team/first"}}, True),
        ("own", {"initFrom": {"checkpoint": "team/first"}, "storage": {"claimName": "own"}}, False),
        ("own", {"initFrom": {"checkpoint": "pvc/runs:team/first/checkpoints/step-1"}}, True),
        ("own", {"initFrom": {"checkpoint": "/earlier/team/first"}} | MOUNTED, True),
        ("own", {"initFrom": {"checkpoint": "/earlier/team/second"}} | MOUNTED, False),
    ],
)
def test_a_recipe_that_reads_a_folder_is_seen(own_claim, spec, reads):
    assert reads_folder(spec, own_claim, RunFolder(claim_name="runs", path="team/first")) == reads
