from tests.support.recipes import tiny

CASES = [
    (
        tiny(podTemplate={"spec": {"priorityClassName": "system-node-critical"}}),
        "spec.podTemplate.spec.priorityClassName: system-node-critical is for the cluster's own pods",
    ),
    (
        tiny(podTemplate={"spec": {"priority": 2_000_000_000}}),
        "spec.podTemplate.spec.priority: 2000000000 is for the cluster's own pods",
    ),
    (
        tiny(podTemplate={"metadata": {"labels": {"priorityClassName": "system-cluster-critical"}}}),
        "spec.podTemplate.metadata.labels.priorityClassName: system-cluster-critical is for",
    ),
]
