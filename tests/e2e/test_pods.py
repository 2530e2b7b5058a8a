"""Pods as other clusters have them: with sidecars, under another user, and with a memory limit."""

import pytest

from tests.support.cluster import TRAINING_SECONDS
from tests.support.recipes import tiny

IMAGE = "localhost/kubetron-trainer:dev"
# As process 1 with no handler, it ignores SIGTERM.
SIDECAR = {
    "name": "shipper",
    "image": IMAGE,
    "command": ["sleep", "infinity"],
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
LAUNCHER = "exec python -m kubetron_trainer.launcher /etc/kubetron/launch.json"


def with_pod(trainer, *others, **spec):
    return {"spec": {"containers": [{"name": "trainer"} | trainer, *others]} | spec}


@pytest.mark.long
def test_beside_a_sidecar_a_crash_is_healed_and_the_end_frees_the_node_all_under_another_user(
    namespace, backend
):
    """The user is in no list of the image's, as on OpenShift."""
    script = f'touch "$HOME/written" || exit 2; mkdir /runs/once && exit 1; {LAUNCHER}'
    user = {"runAsUser": 1000680000, "runAsGroup": 1000680000, "fsGroup": 1000680000}
    pod = with_pod({"command": ["sh", "-c", script]}, SIDECAR, securityContext=user)
    run = namespace.submit(tiny(scheduling={"backend": backend}, podTemplate=pod))
    run.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS // 4)
    assert run.status["progress"]["step"] == 4
    run.wait(lambda: not run.live_pods, seconds=60)


@pytest.mark.long
def test_a_trainer_that_keeps_crashing_beside_a_sidecar_fails_the_run(namespace):
    pod = with_pod({"command": ["false"]}, SIDECAR)
    run = namespace.submit(tiny(scheduling={"backend": "job"}, recovery={"maxRestarts": 1}, podTemplate=pod))
    run.wait_for_condition("Failed", reason="ContainerCrashed")


def test_a_limit_that_the_imports_exceed_is_out_of_memory_with_no_restart(namespace):
    run = namespace.submit(tiny(podTemplate=with_pod({"resources": {"limits": {"memory": "256Mi"}}})))
    failed = run.wait_for_condition("Failed", reason="OutOfMemory", seconds=TRAINING_SECONDS // 4)
    assert "killed at the memory limit of 256Mi" in failed["message"]
    assert (run.status["restarts"]["count"], "a memory limit of 256Mi" in run.status["warnings"][0]) == (
        0,
        True,
    )
