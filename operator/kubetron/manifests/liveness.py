"""Has the kubelet watch a launcher that has no peer to miss it."""

import math

from kubetron.recipe.base import Json
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import LEADER_PORT, REPORT_PATH

PERIOD_SECONDS = 10
START_SECONDS = 60
LEAST_FAILURES = 3


def probe_a_lone_launcher(containers: list[Json], recipe: Recipe, command: list[str]) -> None:
    """The operator cannot judge this: behind a network policy it hears nothing of a healthy run either."""
    if recipe.resources.nodes > 1:
        return
    # No grace period of the probe's own: in a Job the kubelet stops the whole pod, and would ignore it.
    probe = {
        "httpGet": {"path": REPORT_PATH, "port": LEADER_PORT},
        "initialDelaySeconds": START_SECONDS,
        "periodSeconds": PERIOD_SECONDS,
        "timeoutSeconds": PERIOD_SECONDS,
        "failureThreshold": max(LEAST_FAILURES, math.ceil(recipe.recovery.stall_seconds / PERIOD_SECONDS)),
    }
    for container in containers:
        # Another command may be someone's `sleep`, to look around in the pod.
        if container.get("name") == CONTAINER and container.get("command") == command:
            container.setdefault("livenessProbe", probe)
