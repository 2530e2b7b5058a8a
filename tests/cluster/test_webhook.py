"""What `kubectl apply` says at once."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.cluster import OPERATOR_NAMESPACE, Namespace, command, kubectl, operator_down
from tests.support.markers import exclusive
from tests.support.recipes import parked, resource
from tests.support.waiting import wait_for

IMPOSSIBLE = parked(parallelism={"tensor": 3})


def apply(namespace, spec, *flags):
    return namespace.kubectl("apply", "-f", "-", *flags, stdin=resource(spec), check=False)


def said_by_validate(spec):
    validated = command(
        Path(sys.executable).with_name("kubetron"), "validate", "-", stdin=resource(spec), check=False
    )
    problems = [line[line.index("spec.") :] for line in validated.stderr.splitlines() if "spec." in line]
    assert problems
    return problems


@pytest.mark.parametrize(
    "spec",
    [
        IMPOSSIBLE,
        {"preset": "lama3_8b"},
        {
            "preset": "llama31_405b",
            "resources": {"nodes": 8, "device": "H100"},
            "parallelism": {"context": 1},
        },
        parked(storage={"path": "../other-team/run"}),
    ],
    ids=["layout", "preset", "memory", "path"],
)
def test_an_impossible_recipe_is_refused_in_the_words_of_validate(namespace, spec):
    refused = apply(namespace, spec)
    assert refused.returncode == 1
    assert [problem for problem in said_by_validate(spec) if problem not in refused.stderr] == []
    assert namespace.list("trainingrecipes") == []


def test_warnings_are_kubectls_and_a_dry_run_makes_nothing(namespace):
    spec = {"preset": "llama31_405b", "storage": {"size": "1Gi"}}
    admitted = apply(namespace, spec, "--dry-run=server")
    assert admitted.returncode == 0
    assert admitted.stderr.splitlines() == [f"Warning: {text}" for text in said_by_validate(spec)]
    assert namespace.made_by_kubetron() == set()


def test_a_pod_template_that_makes_no_pod_is_refused(namespace):
    assert "nodeSelektor" in apply(namespace, parked(podTemplate={"spec": {"nodeSelektor": {}}})).stderr
    assert namespace.list("trainingrecipes") == []


def test_a_forbidden_edit_is_refused_and_another_is_not(namespace):
    run = namespace.submit(parked())
    run.wait(lambda: run.pods)
    refused = apply(namespace, parked(model={"layers": 8}))
    assert "spec.model.layers: it cannot change after launch, from 4 to 8" in refused.stderr
    assert run.body["metadata"]["generation"] == 1
    assert apply(namespace, parked(optimizer={"lr": 0.5})).returncode == 0


def test_a_recipe_may_come_before_its_profile_but_a_bad_profile_is_refused(namespace):
    admitted = apply(namespace, parked(profile="later"))
    assert (admitted.returncode, "no TrainingProfile 'later'" in admitted.stderr) == (0, True)
    profile = resource({"defaults": {"storage": {"path": "all"}}}, "later") | {"kind": "TrainingProfile"}
    refused = kubectl("apply", "-f", "-", stdin=profile, check=False)
    assert "spec.defaults.storage.path: every run would share that folder" in refused.stderr


@exclusive
def test_an_operator_that_is_away_blocks_nothing_and_checks_when_it_is_back(namespace):
    with operator_down():
        run = namespace.submit(IMPOSSIBLE)
    run.wait_for_condition("Validated", "False", "InvalidRecipe")
    wait_for(lambda: apply(namespace, IMPOSSIBLE | {"attempt": 1}, "--dry-run=server").returncode)
    run.edit(suspend=True)
    namespace.kubectl("label", "ktr", "first", "team=a")
    run.wait_for_condition("Suspended")


@exclusive
def test_a_sync_that_replaces_the_secret_and_the_webhook_keeps_the_certificate(namespace):
    home = Namespace(OPERATOR_NAMESPACE)
    before = home.get("secrets", "kubetron-webhook")["data"]
    home.kubectl("patch", "secret", "kubetron-webhook", "--type=merge", "-p", '{"data": null}')
    forget = json.dumps([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}])
    kubectl("patch", "validatingwebhookconfiguration", "kubetron", "--type=json", "-p", forget)
    wait_for(lambda: apply(namespace, IMPOSSIBLE, "--dry-run=server").returncode)
    assert wait_for(lambda: home.get("secrets", "kubetron-webhook").get("data")) == before
