"""Preemption as Volcano and KAI carry it out, of a run that really trains. The test takes their steps."""

import pytest

from tests.support import api
from tests.support.cluster import ROLE_LABEL
from tests.support.endless_run import EndlessRun
from tests.support.pod_groups import bind_all, pod_groups, preempt


@pytest.mark.long
@pytest.mark.parametrize("placer", ["volcano", "kai"])
def test_preemption_loses_no_step_and_is_charged_nothing(
    namespace, upstream_crds, assert_unbroken, backend, placer
):
    upstream_crds(placer)
    nodes = [node["metadata"]["name"] for node in api.list_all("nodes", labels=f"{ROLE_LABEL}=stable")][:2]
    run = EndlessRun(
        namespace, scheduling={"placer": placer, "backend": backend}, recovery={"maxRestarts": 0}
    )
    bind_all(run.start(), nodes)
    run.advance(10)

    for pod in run.gang[1:] if placer == "volcano" else run.gang:
        preempt(pod, says_so=placer == "volcano")
    run.wait(
        lambda: (
            run.status["phase"] == "Queued" and not any("nodeName" in pod["spec"] for pod in run.live_pods)
        )
    )
    run.wait(lambda: run.status.get("checkpoint", {}).get("step") == run.step)

    bind_all(run, nodes)
    run.advance()
    run.edit(training={"steps": run.step + 20})
    bind_all(run, nodes)
    run.wait_for_condition("Succeeded")
    run.wait(lambda: not pod_groups(namespace, placer))
    assert (run.restarts["count"], run.repeated_steps, run.status.get("avoidedNodes", [])) == (0, 0, [])
    assert_unbroken(run)
