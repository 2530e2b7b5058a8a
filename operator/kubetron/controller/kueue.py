"""Asks Kueue why it holds a workload back."""

from kubetron.controller.api import Api
from kubetron.manifests import kinds
from kubetron.manifests.placers.base import QUEUE_LABEL
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import items_at

JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"
# Why it lost its place, then why it has no new one.
TELLING_CONDITIONS = (("Evicted", "True"), ("QuotaReserved", "False"), ("Admitted", "False"))


async def ask_kueue(api: Api, namespace: str, workload_uid: str) -> str:
    for kind in kinds.KUEUE_WORKLOADS:
        if await api.serves(kind):
            selector = f"{JOB_UID_LABEL}={workload_uid}"
            return explain([item async for item in api.list(kind, namespace, labelSelector=selector)])
    return f"Kueue is not installed; install it, or remove the label {QUEUE_LABEL} and scheduling.placer"


def explain(workloads: list[Json]) -> str:
    if not workloads:
        return f"Kueue has not taken the workload up; it needs the label {QUEUE_LABEL} on the recipe"
    newest = max(workloads, key=lambda workload: workload["metadata"]["creationTimestamp"])
    messages = {
        (condition["type"], condition["status"]): condition.get("message", "")
        for condition in items_at(newest, "status", "conditions")
    }
    told = [messages[key] for key in TELLING_CONDITIONS if messages.get(key)]
    return f"Kueue: {'; '.join(dict.fromkeys(told[:2])) or 'the workload is in its queue'}"
