"""Seeded clusters and runs, for the tests and benchmarks of placement."""

from random import Random

from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.schema.runtime import Level
from tests.support.recipes import recipe_of

GPU = "nvidia.com/gpu"
TOPOLOGY = [{"name": "spine", "nodeLabel": "net/spine"}, {"name": "leaf", "nodeLabel": "net/leaf"}]
LEVELS = [Level.model_validate(level) for level in TOPOLOGY]


def node_body(name, labels=None, gpus=8, **spec):
    allocatable = {"cpu": "96", "memory": "1Ti", "pods": "110", GPU: str(gpus)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec,
        "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def node_bodies(spines, gpus=8, seed=0):
    """`spines` has the sizes of each one's leaves. Names do not follow leaves, and leaves' names repeat."""
    labels = [
        {"net/spine": f"s{spine}", "net/leaf": f"l{leaf}"}
        for spine, leaves in enumerate(spines)
        for leaf, size in enumerate(leaves)
        for _ in range(size)
    ]
    numbers = Random(seed).sample(range(len(labels)), len(labels))
    return [node_body(f"n{number}", found, gpus) for number, found in zip(numbers, labels, strict=True)]


def cluster_of(spines, gpus=8, busy=0, seed=0):
    nodes = [Node.of(body) for body in node_bodies(spines, gpus, seed)]
    return Cluster(nodes, {node.name: {GPU: gpus * 1000} for node in Random(seed + 1).sample(nodes, busy)})


def demand_of(spec, topology=TOPOLOGY, **pod_spec):
    recipe = recipe_of(spec, {"topology": topology})
    name, count = recipe.resources.resource_name, recipe.resources.devices_per_node
    containers = [{"resources": {"limits": {name: count} if name else {}}}]
    return Demand.of(recipe, {"containers": containers} | pod_spec, list(map(Level.model_validate, topology)))


def nodes_of(placement, cluster):
    by_name = {node.name: node for node in cluster.nodes}
    return [by_name[name] for name in placement.nodes]


def run_of(pods, devices=8, keep_within=None, experts=0, **parallelism):
    """A mid-sized model. With experts they are its heaviest traffic."""
    return {
        "resources": {"nodes": pods, "devicesPerNode": devices},
        "model": {
            "layers": 48,
            "hiddenSize": 6144,
            "ffnHiddenSize": 6144,
            "attentionHeads": 48,
            "vocabSize": 32000,
            "moe": {"experts": experts, "topK": 4} if experts else None,
        },
        "parallelism": {"sequence": parallelism.get("tensor", 1) > 1, **parallelism},
        "training": {"steps": 10, "globalBatchSize": pods * devices * 8, "sequenceLength": 6144},
        "scheduling": {"keepWithin": keep_within},
        "checks": {"memory": "warn"},
    }


def random_demand(random, pods, devices=8, keep_within=None):
    """Any legal layout, with a batch and a length that let any dimension be the heaviest."""
    while True:
        sizes = {
            "tensor": random.choice([1, 1, 2, 4, 8, 16]),
            "context": random.choice([1, 1, 2, 4]),
            "pipeline": random.choice([1, 2, 2, 3, 4, 4, 6, 8, 16]),
            "virtualPipeline": random.choice([1, 1, 2, 3]),
        }
        if random.random() < 0.5:
            sizes |= {"experts": 192, "expert": random.choice([8, 12, 16, 24, 32, 64]), "expertTensor": 1}
        training = {
            "globalBatchSize": pods * devices * random.choice([1, 2, 8, 32]),
            "sequenceLength": random.choice([768, 3072, 12288]),
        }
        try:
            return demand_of(merge(run_of(pods, devices, keep_within, **sizes), {"training": training}))
        except RecipeError:
            continue


def random_spines(random, slots, largest_leaf):
    """Uneven leaves with that many nodes in all, under one to three spines."""
    spines = [[] for _ in range(random.randint(1, 3))]
    while slots:
        size = min(slots, random.randint(1, largest_leaf))
        random.choice(spines).append(size)
        slots -= size
    return spines
