from kubetron.recipe.pod_template import REQUIRED
from tests.support.recipes import tiny

POOL = {"key": "pool", "operator": "In", "values": ["mine"]}
TERMS = f"spec.podTemplate.spec.affinity.nodeAffinity.{REQUIRED}"


def with_pod(**spec):
    return tiny(podTemplate={"spec": spec})


def requiring(required):
    return with_pod(affinity={"nodeAffinity": {REQUIRED: required}})


def limited_to(limits, **resources):
    pod = with_pod(containers=[{"name": "trainer", "resources": {"limits": limits, **resources}}])
    return pod | {"resources": {"device": "gpu", "devicesPerNode": 2}}


CASES = [
    (with_pod(tolerations=POOL), "spec.podTemplate.spec.tolerations: it is not a list of maps"),
    (with_pod(tolerations=[POOL] * 257), "spec.podTemplate.spec: 257 tolerations and conditions on nodes"),
    (requiring([{"nodeSelectorTerms": []}]), f"{TERMS}: it is not a map"),
    (requiring({"nodeSelectorTerms": {"matchExpressions": [POOL]}}), f"{TERMS}.nodeSelectorTerms: it is not"),
    (
        requiring({"nodeSelectorTerms": [{"matchExpressions": POOL}]}),
        f"{TERMS}.nodeSelectorTerms[0].matchExpressions: it is not a list",
    ),
    (
        limited_to({"memory": "100GB"}),
        "spec.podTemplate.spec.containers[0].resources.limits.memory: '100GB' is not a quantity",
    ),
    (
        limited_to({"nvidia.com/gpu": 1}),
        "spec.podTemplate.spec.containers[0].resources.limits.nvidia.com/gpu: the pod has 2 workers, and",
    ),
    (
        limited_to({"nvidia.com/gpu": 1}, claims=[{"name": "channel"}]),
        "spec.podTemplate.spec.containers[0].resources.limits.nvidia.com/gpu: the pod has 2 workers, and",
    ),
    (
        limited_to({"nvidia.com/gpu": 4}, requests={"nvidia.com/gpu": 2}),
        "spec.podTemplate.spec.containers[0].resources: the request and the limit of a device must be equal",
    ),
    (
        limited_to({"nvidia.com/gpu": "9" * 400}),
        "spec.podTemplate.spec.containers[0].resources.limits.nvidia.com/gpu: '999",
    ),
    (with_pod(nodeSelector=["a"]), "spec.podTemplate.spec.nodeSelector: it is not a map"),
    (with_pod(nodeSelector={"spot": True}), "spec.podTemplate.spec.nodeSelector.spot: it is not text"),
]
