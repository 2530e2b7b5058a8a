"""Pods that count differently in a ResourceQuota, and quotas of every scope to count them in."""


def container(name, requests=None, limits=None, **fields):
    return {
        "name": name,
        "image": "none",
        "resources": {"requests": requests or {}, "limits": limits or {}},
        **fields,
    }


ELSEWHERE = {"topologyKey": "zone", "namespaceSelector": {}}
PODS = {
    "plain": {"containers": [container("a")]},
    "limits-alone": {
        "containers": [
            container("a", limits={"cpu": 2, "memory": "1Gi", "hugepages-2Mi": "4Mi", "nvidia.com/gpu": 8})
        ]
    },
    "sidecars": {
        "initContainers": [
            container("early", {"cpu": "3"}, {"cpu": "3"}),
            container("sidecar", {"cpu": "250m", "memory": "64Mi"}, restartPolicy="Always"),
            container("late", {"memory": "2Gi"}, {"memory": "3Gi"}),
        ],
        "containers": [
            container("a", {"ephemeral-storage": "1G"}, {"ephemeral-storage": "2G"}),
            container("b"),
        ],
    },
    "pod-level": {
        "resources": {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {"cpu": 4, "memory": "2Gi"}},
        "containers": [container("a")],
    },
    "deadline": {"activeDeadlineSeconds": 900, "containers": [container("a")]},
    "cross-namespace": {
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 1, "podAffinityTerm": ELSEWHERE}
                ]
            }
        },
        "containers": [container("a")],
    },
    "with-class": {"priorityClassName": "system-cluster-critical", "containers": [container("a")]},
}
LIMIT_RANGE = {
    "limits": [
        {
            "type": "Container",
            "default": {"cpu": "500m", "memory": "512Mi"},
            "defaultRequest": {"cpu": "100m"},
        }
    ]
}
NAMES = """pods count/pods cpu memory ephemeral-storage hugepages-2Mi requests.cpu requests.memory
    requests.ephemeral-storage requests.hugepages-2Mi requests.nvidia.com/gpu limits.cpu limits.memory
    limits.ephemeral-storage nvidia.com/gpu limits.nvidia.com/gpu"""
SCOPES = ("Terminating", "NotTerminating", "BestEffort", "NotBestEffort", "CrossNamespacePodAffinity")


def by_class(operator, *values):
    requirement = {"scopeName": "PriorityClass", "operator": operator, "values": list(values)}
    return {"hard": {"pods": "99"}, "scopeSelector": {"matchExpressions": [requirement]}}


QUOTAS = {
    "all": {"hard": dict.fromkeys(NAMES.split(), "1Ti")},
    **{scope.lower(): {"hard": {"pods": "99"}, "scopes": [scope]} for scope in SCOPES},
    "in": by_class("In", "system-cluster-critical"),
    "not-in": by_class("NotIn", "system-cluster-critical"),
    "exists": by_class("Exists"),
    "does-not-exist": by_class("DoesNotExist"),
}
