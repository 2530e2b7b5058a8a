"""The trainer's pod, which is the same under every backend, and the editing of its node affinity."""

import math
from collections.abc import Sequence
from pathlib import PurePosixPath

from kubetron.manifests import names
from kubetron.planning.gpu_labels import product_terms
from kubetron.planning.hardware import GPUS
from kubetron.planning.host import host_requests
from kubetron.recipe import pod_contract
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch
from kubetron.recipe.pod_contract import (
    CONTAINER,
    GRACE_SECONDS,
    LAUNCH_MOUNT,
    LAUNCH_VOLUME,
    STORAGE_MOUNT,
    STORAGE_VOLUME,
)
from kubetron.recipe.pod_template import (
    PREFERRED,
    REQUIRED,
    items_at,
    map_at,
    required_terms,
    strategic_merge,
)
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Resources
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import LEADER_PORT, REPORT_PATH

USER_ID = 65532
COMMAND = ["python", "-m", "kubetron_trainer.launcher", f"{LAUNCH_MOUNT}/{LAUNCH_FILE}"]

DEFAULT_METADATA = {
    # A mesh's proxy would refuse the operator's plain HTTP, and stand between the ranks.
    "labels": {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"},
    "annotations": {
        "linkerd.io/inject": "disabled",
        # To move one pod is to stop them all.
        "karpenter.sh/do-not-disrupt": "true",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    },
}

PROBE_PERIOD_SECONDS = 10
PROBE_DELAY_SECONDS = 60
MIN_PROBE_FAILURES = 3


def pod_template(launch: Launch, index_label: str, *, has_user_ranges: bool = False) -> Json:
    """The trainer's pod, with the recipe's podTemplate merged in.

    `index_label` is where the workload's controller writes the pod's index, which is its node rank.
    With `has_user_ranges`, as on OpenShift, the cluster gives the pod a user of its namespace's range.
    """
    volumes, mounts = _volumes(launch)
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            **({} if has_user_ranges else dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"], USER_ID)),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **_spread_over_nodes(launch),
        "containers": [_container(launch, index_label) | {"volumeMounts": mounts}],
        "volumes": volumes,
    }
    template = strategic_merge({"metadata": DEFAULT_METADATA, "spec": spec}, launch.recipe.pod_template)
    _require_devices(template["spec"], launch.recipe.resources)
    add_store_secret(items_at(template, "spec", "containers"), launch.recipe)
    _add_liveness_probe(items_at(template, "spec", "containers"), launch.recipe)
    if template["spec"].get("hostNetwork"):  # or the leader's name would not resolve
        template["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    # Last, because the operator finds its pods by these.
    identity = {
        "labels": names.launch_labels(launch),
        "annotations": {names.RECIPE_ANNOTATION: launch.owner.name},
    }
    return strategic_merge(template, {"metadata": identity})


def default_variables(recipe: Recipe) -> dict[str, str]:
    """The environment that workers get by default, in a pod and under `kubetron run` alike."""
    # Each worker would otherwise start a thread for every core of the node.
    variables = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    if not recipe.resources.on_gpu:
        return variables
    variables |= {
        "NCCL_DEBUG": "WARN",
        "NCCL_NVLS_ENABLE": "0",  # its buffers cost memory that the presets need
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # a failed collective ends the worker and does not hang it
    }
    gpu = GPUS.get(recipe.resources.device)
    sizes = recipe.parallelism
    wants_many_queues = (
        sizes.fsdp or recipe.communication.expert_overlap or (gpu is not None and gpu.is_blackwell)
    )
    if max(sizes.tensor, sizes.context) > 1 and not wants_many_queues:
        # Before Blackwell, Megatron overlaps communication with computation by the order of one queue.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    return variables


def add_store_secret(containers: list[Json], recipe: Recipe) -> None:
    """Gives the trainer the keys of `objectStore.secretName`. A merge would replace a podTemplate's list."""
    if not (recipe.object_store and (secret := recipe.object_store.secret_name)):
        return
    for container in containers:
        if container.get("name") == CONTAINER:
            container["envFrom"] = [*items_at(container, "envFrom"), {"secretRef": {"name": secret}}]


def require_one_of(pod: Json, alternatives: Sequence[Json]) -> None:
    """Changes a pod spec so that its node must also meet one of those node selector terms."""
    terms = [
        {key: [*items_at(term, key), *items_at(alternative, key)] for key in term | alternative}
        for term in required_terms(pod) or [{}]
        for alternative in alternatives
    ]
    pod |= strategic_merge(pod, node_affinity(terms))


def restrict_by_name(terms: Sequence[Json], operator: str, nodes: Sequence[str]) -> list[Json]:
    """The node selector terms, each also requiring that the node's name is `In` or `NotIn` those given."""
    # A field requirement takes exactly one value.
    ours = [{"key": "metadata.name", "operator": operator, "values": [node]} for node in nodes]
    return [term | {"matchFields": [*term.get("matchFields", []), *ours]} for term in terms or [{}]]


def node_affinity(terms: list[Json]) -> Json:
    """The part of a pod spec that requires one of those node selector terms."""
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}


def _container(launch: Launch, index_label: str) -> Json:
    resources = launch.recipe.resources
    container: Json = {
        "name": CONTAINER,
        "image": launch.recipe.image,
        "command": list(COMMAND),
        "env": _environment(launch, index_label),
        "ports": [{"name": "launcher", "containerPort": LEADER_PORT}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    devices = {resources.resource_name: _device_count(launch.recipe)} if resources.resource_name else {}
    # No limit on CPU or memory: one would throttle or kill a run over a small error in the estimate.
    bounds = {"requests": host_requests(launch.recipe) | devices, "limits": devices}
    return container | {"resources": {bound: amounts for bound, amounts in bounds.items() if amounts}}


def _device_count(recipe: Recipe) -> str:
    """Kubernetes wants the request and the limit equal, and a podTemplate may give only one of them."""
    given = (
        map_at(container, "resources", bound).get(recipe.resources.resource_name or "")
        for container in items_at(recipe.pod_template, "spec", "containers")
        if container.get("name") == CONTAINER
        for bound in ("limits", "requests")
    )
    counts = (count for count in given if isinstance(count, int | float | str))
    return str(next(counts, recipe.resources.devices_per_node))


def _environment(launch: Launch, index_label: str) -> list[Json]:
    recipe = launch.recipe
    values = default_variables(recipe) | {pod_contract.LEADER_VARIABLE: names.service_name(launch.owner)}
    pod_fields = {
        pod_contract.NODE_RANK_VARIABLE: f"metadata.labels['{index_label}']",
        pod_contract.NODE_NAME_VARIABLE: "spec.nodeName",
        pod_contract.POD_UID_VARIABLE: "metadata.uid",
        pod_contract.POD_ADDRESS_VARIABLE: "status.podIP",
    }
    ours: list[Json] = [{"name": name, "value": value} for name, value in values.items()]
    ours += [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in pod_fields.items()
    ]
    if token := recipe.huggingface.token_secret_ref:
        ours.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token.to_json()}})
    overridden = {variable.name for variable in recipe.env}
    return [item for item in ours if item["name"] not in overridden] + [item.to_json() for item in recipe.env]


def _volumes(launch: Launch) -> tuple[list[Json], list[Json]]:
    # One volume for each claim: a pod that lists a claim twice never starts.
    claims = {names.claim_name(launch): STORAGE_VOLUME}
    mounts: list[Json] = [
        {"name": LAUNCH_VOLUME, "mountPath": LAUNCH_MOUNT, "readOnly": True},
        {"name": STORAGE_VOLUME, "mountPath": STORAGE_MOUNT},
    ]
    writable = {names.claim_name(launch)}
    for volume in launch.recipe.mounted_volumes:
        name = claims.setdefault(volume.claim_name, f"claim-{len(claims)}")
        mounts.append({"name": name, "mountPath": volume.mount_path, "readOnly": volume.read_only})
        writable |= set() if volume.read_only else {volume.claim_name}
    volumes: list[Json] = [
        {"name": LAUNCH_VOLUME, "configMap": {"name": names.config_map_name(launch.owner, launch.hash)}}
    ]
    for claim, name in claims.items():
        # The kubelet would change the group of every file on a volume that is not read-only.
        volumes.append(
            {"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": claim not in writable}}
        )
    if not any(PurePosixPath(mount["mountPath"]) == PurePosixPath("/dev/shm") for mount in mounts):
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})  # the runtime's 64 MB is too little for NCCL
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    return volumes, mounts


def _add_liveness_probe(containers: list[Json], recipe: Recipe) -> None:
    """Has the kubelet watch the launcher of a one-node run, which has no peer to miss it.

    The operator cannot judge this: behind a network policy it hears nothing of a healthy run either.
    """
    if recipe.resources.nodes > 1:
        return
    # No grace period of the probe's own: in a Job the kubelet stops the whole pod, and would ignore it.
    probe = {
        "httpGet": {"path": REPORT_PATH, "port": LEADER_PORT},
        "initialDelaySeconds": PROBE_DELAY_SECONDS,
        "periodSeconds": PROBE_PERIOD_SECONDS,
        "timeoutSeconds": PROBE_PERIOD_SECONDS,
        "failureThreshold": max(
            MIN_PROBE_FAILURES, math.ceil(recipe.recovery.stall_seconds / PROBE_PERIOD_SECONDS)
        ),
    }
    for container in containers:
        # Another command may be someone's `sleep`, to look around in the pod.
        if container.get("name") == CONTAINER and container.get("command") == COMMAND:
            container.setdefault("livenessProbe", probe)


def _spread_over_nodes(launch: Launch) -> Json:
    """An anti-affinity for pods that request no devices, which would otherwise share one node."""
    if launch.recipe.resources.resource_name:
        return {}
    apart = {
        "labelSelector": {"matchLabels": names.launch_labels(launch)},
        "topologyKey": HOSTNAME_LABEL,
    }
    return {"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": apart}]}}}


def _require_devices(pod: Json, resources: Resources) -> None:
    """Adds a toleration and a node affinity. A merge would replace the podTemplate's lists."""
    if resources.resource_name:
        ours = {"key": resources.resource_name, "operator": "Exists", "effect": "NoSchedule"}
        pod["tolerations"] = [*items_at(pod, "tolerations"), ours]
    if gpu := GPUS.get(resources.device):
        require_one_of(pod, product_terms(gpu.products))
