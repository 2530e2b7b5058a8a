"""A large cluster for `scale.py`: Node objects as heavy as a GPU node's, and the recipes that fill them."""

from concurrent.futures import ThreadPoolExecutor

from kubernetes import client, config

from kubetron.manifests.render import render
from kubetron.recipe.schema.spec import GROUP, VERSION
from tests.support.hollow_nodes import ON_HOLLOW_NODES, RAW, hollow_node
from tests.support.racks import PROFILE, RACK, SPINE
from tests.support.recipes import OWNER, launch_of, resource

CLAIM = "runs"
RUN_SIZES = (2, 4, 8, 16, 32)
CONNECTIONS = 4


def gpu_node(number):
    """About 12 kB, with the labels of node-feature-discovery and the most images that a kubelet lists."""
    labels = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{flag}": "true" for flag in range(60)}
    labels |= {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.memory": "81559"}
    node = hollow_node(f"gpu-{number}", labels | {SPINE: f"s{number // 500}", RACK: f"r{number // 20}"})
    names = [f"registry.example.com/team/image-{image}@sha256:{image:064x}" for image in range(50)]
    node["status"]["images"] = [{"names": [name], "sizeBytes": 10**9} for name in names]
    return node


def run_on(nodes, preset="llama3_8b", **sections):
    return {
        "preset": preset,
        "profile": "racks",
        "resources": {"nodes": nodes, "device": "H100"},
        "training": {"globalBatchSize": 32 * nodes},
        "storage": {"claimName": CLAIM},
        "scheduling": {"backend": "job"},
        "recovery": {"gangSeconds": 86400},  # no pod ever starts here
        "podTemplate": ON_HOLLOW_NODES,
    } | sections


def gang(name, pods):
    return resource(run_on(pods, "llama31_405b"), name)


def bare_job(name, pods):
    container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 8}}}
    pod = ON_HOLLOW_NODES["spec"] | {"restartPolicy": "Never", "containers": [container]}
    template = {"metadata": {"labels": {"kubetron.dev/recipe": name}}, "spec": pod}
    spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def job_of_the_same_pods(name, pods):
    """The recipe's own Job, which the scheduler places with no regard to the topology."""
    spec = run_on(pods, "llama31_405b", scheduling={"backend": "job", "placer": "scheduler"})
    job = render(launch_of(spec, PROFILE["spec"], OWNER.model_copy(update={"name": name})))[-1]
    return job | {"metadata": {"name": name}}


def add_nodes(numbers):
    with config.new_client_from_config() as api, ThreadPoolExecutor(CONNECTIONS) as pool:
        core = client.CoreV1Api(api)
        list(pool.map(lambda number: core.create_node(gpu_node(number), **RAW).read(), numbers))


def add_recipes(namespace, numbers):
    """One in ten is suspended, and the others ask for twice the nodes that there are, at five to a recipe."""
    with config.new_client_from_config() as api:
        create = client.CustomObjectsApi(api).create_namespaced_custom_object
        for number in numbers:
            spec = run_on(RUN_SIZES[number % len(RUN_SIZES)], suspend=number % 50 < len(RUN_SIZES))
            create(
                GROUP, VERSION, namespace, "trainingrecipes", resource(spec, f"run-{number}"), **RAW
            ).read()
