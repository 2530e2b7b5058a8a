"""What a namespace's LimitRanges, quotas and Pod Security do to a run's pods is told at apply."""

import asyncio
import re

import pytest
import yaml

from kubetron.controller.kube.client import Api
from kubetron.controller.observe.rehearsal import rehearse_pod
from kubetron.recipe.launch import Owner
from tests.support import api
from tests.support.recipes import launch_of, on, resource, tiny
from tests.support.waiting import wait_for

DEFAULTS = {"default": {"cpu": "500m", "memory": "256Mi"}, "defaultRequest": {"memory": "128Mi"}}


def limit(namespace, kind="Container", **bounds):
    spec = {"limits": [{"type": kind} | bounds]}
    namespace.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "usual"}, "spec": spec})


def quota(namespace, hard):
    namespace.kubectl("create", "quota", "compute", f"--hard={hard}")
    namespace.kubectl("wait", "--for=jsonpath={.status.used}", "quota/compute")


def rehearse(namespace, spec):
    wait_for(lambda: namespace.kubectl("get", "serviceaccount", "default", check=False).returncode == 0)
    api.require_test_cluster()
    launch = launch_of(spec, owner=Owner(name="first", namespace=namespace.name, uid="uid-1"))

    async def ask():
        async with Api(1) as client:
            return await rehearse_pod(client, launch)

    return asyncio.run(ask())


def advised(message):
    return yaml.safe_load(re.search(r"set (podTemplate: \{.*\})", message)[1])


@pytest.mark.parametrize(
    ("bounds", "words"),
    [
        (DEFAULTS, "less than or equal to memory limit"),
        ({"default": {"cpu": "10m"}}, "less than or equal to cpu limit"),
        ({"min": {"cpu": "100m", "memory": "1Gi"}}, None),
        ({"min": {"memory": "1Gi"}, "max": {"cpu": "8", "memory": "2Gi"}}, None),
        ({"maxLimitRequestRatio": {"cpu": "3", "memory": "1200m"}}, "max limit to request ratio"),
        ({"max": {"cpu": "8"}, "maxLimitRequestRatio": {"cpu": "4"}}, "max limit to request ratio"),
        ({"kind": "Pod", "max": {"cpu": "1", "memory": "600Mi"}}, "maximum memory usage per Pod"),
    ],
    ids=["memory", "cpu", "min", "min and max", "ratio", "ratio of a default", "max"],
)
def test_the_pod_is_fitted_to_a_limit_range_which_is_named_with_advice_that_works(namespace, bounds, words):
    limit(namespace, **bounds)
    pod = rehearse(namespace, tiny())
    assert (pod.refusal, "priority" in pod.spec, bool(pod.warnings)) == (None, True, bool(words))
    if words:
        assert ("LimitRange usual" in pod.warnings[0], words in pod.warnings[0]) == (True, True)
        mended = rehearse(namespace, tiny(**advised(pod.warnings[0])))
        assert (mended.refusal, mended.warnings, "priority" in mended.spec) == (None, (), True)


def test_a_users_own_request_is_left_as_it_is_and_refused(namespace):
    limit(namespace, **DEFAULTS)
    own = {"containers": [{"name": "trainer", "resources": {"requests": {"memory": "2Gi"}}}]}
    assert "under LimitRange usual" in rehearse(namespace, tiny(podTemplate={"spec": own})).refusal


def test_a_run_gets_its_pods_under_a_default_limit_below_its_request(namespace):
    limit(namespace, **DEFAULTS)
    quota(namespace, "limits.memory=768Mi")
    spec = tiny(image="localhost/no-such-image:1")
    rehearse(namespace, spec)
    run = namespace.submit(spec)
    run.wait_for_condition("Scheduled")
    assert run.pods[0]["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "500m", "memory": "768Mi"}
    assert "or LimitRange usual would refuse it" in str(run.status["warnings"])
    other = namespace.submit(spec, "other")
    assert (
        "needs 768Mi of limits.memory"
        in other.wait_for_condition("Scheduled", "False", "OverQuota")["message"]
    )


def test_a_maximum_below_the_needs_gets_no_advice_that_would_not_work(namespace):
    limit(namespace, max={"memory": "256Mi"})
    assert "needs 512Mi of memory, so have the LimitRange's max raised" in rehearse(namespace, tiny()).refusal


def test_a_default_limit_that_would_throttle_the_workers_is_a_warning(namespace):
    limit(namespace, default={"cpu": "500m", "memory": "4Gi"})
    pod = rehearse(namespace, on(2))
    (warning,) = pod.warnings
    assert "under LimitRange usual, a cpu limit of 500m is below the 2 that the trainer needs" in warning
    assert (pod.refusal, rehearse(namespace, on(2) | advised(warning)).warnings) == (None, ())


def test_a_quota_that_wants_limits_refuses_and_one_that_is_only_full_does_not(namespace):
    quota(namespace, "limits.memory=1Mi")
    refusal = rehearse(namespace, tiny()).refusal
    assert "failed quota: compute: must specify limits.memory" in refusal
    assert rehearse(namespace, tiny(**advised(refusal))).refusal is None


def test_the_webhook_refuses_at_apply_and_a_stored_recipe_starts_once_the_limit_range_has_gone(namespace):
    limit(namespace, max={"memory": "256Mi"})
    spec = tiny(image="localhost/no-such-image:1")
    rehearse(namespace, spec)
    refused = namespace.kubectl("apply", "-f", "-", stdin=resource(spec), check=False)
    assert "no pod can be made under LimitRange usual" in refused.stderr
    namespace.bypass_webhook()
    run = namespace.submit(spec)
    assert "LimitRange usual" in run.wait_for_condition("Validated", "False", "Rejected")["message"]
    namespace.kubectl("delete", "limitrange", "usual")
    run.wait_for_condition("Scheduled")


def test_pod_security_is_named_at_apply(namespace):
    spec = tiny(podTemplate={"spec": {"hostNetwork": True}})
    rehearse(namespace, spec)
    refused = namespace.kubectl("apply", "-f", "-", stdin=resource(spec), check=False)
    assert "spec.podTemplate: the pod violates PodSecurity" in refused.stderr


def test_the_queue_counts_what_admission_adds(namespace):
    limit(namespace, defaultRequest={"ephemeral-storage": "900Ti"})
    rehearse(namespace, tiny())
    run = namespace.submit(tiny())
    assert "ephemeral-storage" in run.wait_for_condition("Scheduled", "False", "CannotFit")["message"]
    assert not run.pods
