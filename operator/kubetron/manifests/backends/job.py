"""An Indexed Job, which needs no add-on."""

from kubetron.recipe.base import INT32_MAX, Json

INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
SUSPEND = {"suspend": True}


def spec(template: Json, nodes: int) -> Json:
    """It only keeps N pods alive and replaces a lost one alone; the launchers decide when to give up."""
    template["spec"]["restartPolicy"] = "Never"
    return {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimitPerIndex": INT32_MAX,  # per index, or each lost pod would double the wait for the next
        "podReplacementPolicy": "Failed",  # never two pods with one index
        "template": template,
    }
