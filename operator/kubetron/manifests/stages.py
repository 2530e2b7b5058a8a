"""The Jobs of the prepare and export stages, whose pods are the trainer's less all that is for GPUs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import INHERITED, kept_metadata
from kubetron.manifests.limit_ranges import bounds_within
from kubetron.manifests.placers.kueue import QUEUE_LABEL
from kubetron.manifests.pod import node_affinity, pod_template, require_one_of
from kubetron.planning.host import (
    MEMORY_HEADROOM,
    MIB,
    PREPARE_WORKER_BYTES,
    HostNeeds,
    prepare_workers,
    stage_needs,
)
from kubetron.recipe.base import INT32_MAX, Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch, digest
from kubetron.recipe.pod_contract import CONTAINER, LAUNCH_MOUNT
from kubetron.recipe.pod_template import items_at, map_at, required_terms, strategic_merge
from kubetron.recipe.quantities import ONE, quantity_text, thousandths
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.stages import StageSettings, StageSize
from kubetron.stages import (
    INDEX_VARIABLE,
    PODS_VARIABLE,
    WORKERS_VARIABLE,
    StageName,
    needs_export,
    needs_prepare,
    stage_command,
)

GRACE_SECONDS = 10  # a stage saves nothing when it is stopped
SILENT_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")

# A podTemplate does not say what its parts are for, so their names must tell.
FOR_GPUS = re.compile(
    r"gpu|nvidia|nccl|cuda|accelerator|instance-(type|family)|tcpx|rdma|infiniband|aperture|imex|hugepages"
    r"|(?<![a-z])(efa|gib|[abh][12]00|gb[23]00)(?![a-z0-9])",
    re.IGNORECASE,
)
POD_FIELDS = (*INHERITED, "dnsConfig", "dnsPolicy", "hostAliases", "hostUsers")
CONTAINER_FIELDS = ("name", "image", "imagePullPolicy", "env", "envFrom", "workingDir", "securityContext")


@dataclass(frozen=True)
class StageJob:
    """One Job of a stage, with what the cluster makes it need."""

    launch: Launch
    stage: StageName
    settings: StageSettings
    name: str
    pods: int | None = None
    """None for a first pod, which may end at once to ask for more."""
    hosts: Sequence[str] = ()
    """If a volume ties the pods to the training pods' nodes: the hostnames of those."""
    tolerates_gpu_nodes: bool = False
    limit_ranges: Sequence[Json] | None = None
    """The specs of the namespace's, if its containers must have limits."""
    queue: str | None = None
    has_user_ranges: bool = False

    def manifest(self) -> Json:
        template, pods = self.template(), self.pods or 1
        spec = {
            "completionMode": "Indexed",
            "completions": pods,
            "parallelism": pods,
            "backoffLimit": INT32_MAX,  # the operator counts the crashes, and not the evictions
            "template": template,
        }
        labels = names.launch_labels(self.launch) | {names.STAGE_LABEL: self.stage.value}
        if queue := self.settings.queue or self.queue:
            labels[QUEUE_LABEL] = queue
        annotations = {names.SPEC_ANNOTATION: digest([labels, spec])}
        if pods > 1:  # only pod 0 is needed, so Kueue may admit fewer
            annotations["kueue.x-k8s.io/job-min-parallelism"] = "1"
        metadata = names.owned_metadata(self.launch.owner, self.name, labels)
        return kinds.JOB.new(metadata | {"annotations": annotations}, spec=spec)

    def template(self) -> Json:
        whole = pod_template(self.launch, INDEX_LABEL, has_user_ranges=self.has_user_ranges)
        trainer, owner = whole["spec"], self.launch.owner
        volumes = [volume for volume in trainer["volumes"] if not _is_for_gpus(volume)]
        inits = [each for each in items_at(trainer, "initContainers") if not _serves_gpus(each)]
        *inits, main = [_confined(each, volumes) for each in (*inits, self._container(trainer))]
        mounted = {mount["name"] for each in (*inits, main) for mount in each["volumeMounts"]}
        spec = {key: trainer[key] for key in POD_FIELDS if key in trainer and key != "nodeSelector"}
        spec |= self._nodes(trainer) | {
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "initContainers": inits,
            "containers": [main],
            "volumes": [volume for volume in volumes if volume.get("name") in mounted],
        }
        if (runtime := trainer.get("runtimeClassName")) and not FOR_GPUS.search(str(runtime)):
            spec["runtimeClassName"] = runtime
        # Without the recipe's UID, by which a pod is taken for a trainer.
        labels = kept_metadata(whole, "labels", but=[names.UID_LABEL])
        labels |= {names.STAGE_LABEL: self.stage.value, names.STAGE_OF_LABEL: owner.uid}
        return {
            "metadata": {"labels": labels, "annotations": kept_metadata(whole, "annotations")},
            "spec": {key: value for key, value in spec.items() if value not in ([], {})},
        }

    def _container(self, pod: Json) -> Json:
        trainer = next(each for each in pod["containers"] if each["name"] == CONTAINER)
        recipe = self.launch.recipe
        needs, workers = pod_needs(self.stage, recipe, self.settings), _workers(recipe, self.settings)
        # NVIDIA's runtime would show every GPU of the node to a container that has asked for none.
        values = {"NVIDIA_VISIBLE_DEVICES": "void", WORKERS_VARIABLE: workers, PODS_VARIABLE: self.pods}
        index = {"fieldRef": {"fieldPath": f"metadata.labels['{INDEX_LABEL}']"}}
        env: list[Json] = [{"name": name, "value": str(value)} for name, value in values.items() if value]
        ours = {
            "command": stage_command(self.stage, f"{LAUNCH_MOUNT}/{LAUNCH_FILE}"),
            "env": [*env, {"name": INDEX_VARIABLE, "valueFrom": index}],
            "resources": self._resources(needs),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": trainer["volumeMounts"],
        }
        return strategic_merge({key: trainer[key] for key in CONTAINER_FIELDS if key in trainer}, ours)

    def _resources(self, needs: HostNeeds) -> Json:
        requests, limits = needs.as_quantities(), {}
        if self.limit_ranges is None:
            return {"requests": requests}
        roomy = HostNeeds(max(needs.millicores, ONE), ceil(needs.bytes * MEMORY_HEADROOM / MIB) * MIB)
        for name, need in needs.as_amounts().items():
            # With none, the API server's refusal names the LimitRange's bound.
            bounds = bounds_within(self.limit_ranges, name, need, roomy.as_amounts()[name]) or (need, need)
            requests[name], limits[name] = map(quantity_text, bounds)
        return {"requests": requests, "limits": limits}

    def _nodes(self, trainer: Json) -> Json:
        """The pod's nodeSelector, node affinity and tolerations."""
        recipe, settings = self.launch.recipe, self.settings
        is_as_trainer = bool(self.hosts) or not (recipe.resources.on_gpu or recipe.resources.resource_name)
        selector, terms = map_at(trainer, "nodeSelector"), required_terms(trainer)
        tolerations = items_at(trainer, "tolerations") if is_as_trainer or self.tolerates_gpu_nodes else []
        if not is_as_trainer:
            selector = {
                key: value for key, value in selector.items() if not FOR_GPUS.search(f"{key} {value}")
            }
            terms = _without_gpu_conditions(terms)
        if settings.node_selector is not None and not self.hosts:
            selector, terms = settings.node_selector, []
        if settings.tolerations is not None and not self.hosts:
            tolerations = [each.to_json() for each in settings.tolerations]
        lost = {
            "operator": "Exists",
            "effect": "NoExecute",
            "tolerationSeconds": recipe.recovery.node_loss_seconds,
        }
        tolerations = [*tolerations, *({"key": key} | lost for key in SILENT_NODE_TAINTS)]
        found = {"nodeSelector": selector, "tolerations": tolerations} | (
            node_affinity(terms) if terms else {}
        )
        if self.hosts:
            among = {"key": HOSTNAME_LABEL, "operator": "In", "values": list(self.hosts)}
            require_one_of(found, [{"matchExpressions": [among]}])
        return found


def job_name(launch: Launch, stage: StageName, *subject: object) -> str:
    """A name of its own for each thing that a stage is tried with, so no Job waits for another to go."""
    return f"{names.base_name(launch.owner)}-{stage}-{digest([launch.owner.uid, launch.hash, *subject])[:6]}"


def size_of(stage: StageName, settings: StageSettings) -> StageSize:
    return settings.prepare if stage is StageName.PREPARE else settings.export


def stages_of(recipe: Recipe, settings: StageSettings) -> list[StageName]:
    """The stages of a new run that have pods of their own."""
    needed = {StageName.PREPARE: needs_prepare(recipe), StageName.EXPORT: needs_export(recipe)}
    return [stage for stage in needed if needed[stage] and size_of(stage, settings).separate]


def first_job(launch: Launch, stage: StageName, settings: StageSettings) -> Json:
    """The Job that a stage begins with, where nothing is known of the cluster."""
    job = StageJob(launch, stage, settings, job_name(launch, stage))
    is_alone = stage is StageName.EXPORT or launch.recipe.storage.access_mode == "ReadWriteOnce"
    return (replace(job, pods=1) if is_alone else job).manifest()


def pod_needs(stage: StageName, recipe: Recipe, settings: StageSettings) -> HostNeeds:
    """What each of a stage's pods requests."""
    needs, size = stage_needs(stage, recipe), size_of(stage, settings)
    further = (
        max(0, _workers(recipe, settings) - prepare_workers(recipe)) if stage is StageName.PREPARE else 0
    )
    return HostNeeds(
        round(size.cpu * ONE) if size.cpu else needs.millicores,
        thousandths(size.memory) // ONE if size.memory else needs.bytes + further * PREPARE_WORKER_BYTES,
    )


def _workers(recipe: Recipe, settings: StageSettings) -> int:
    return max(1, int(settings.prepare.cpu or prepare_workers(recipe)))


def _is_for_gpus(volume: Json) -> bool:
    """Only of a node's own paths and of huge pages, since any other volume may hold data."""
    path, medium = map_at(volume, "hostPath").get("path"), map_at(volume, "emptyDir").get("medium")
    is_device = str(path).startswith(("/dev", "/sys", "/proc"))
    return is_device or bool(FOR_GPUS.search(f"{volume.get('name')} {path}" if path else str(medium)))


def _serves_gpus(container: Json) -> bool:
    is_privileged = map_at(container, "securityContext").get("privileged")
    return bool(is_privileged or FOR_GPUS.search(str(container.get("name"))))


def _confined(container: Json, volumes: list[Json]) -> Json:
    """The container with no device, no added privilege, and no mount but of those volumes."""
    security = {k: v for k, v in map_at(container, "securityContext").items() if k != "privileged"}
    security |= {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    resources = {
        bound: {name: amount for name, amount in amounts.items() if name in ("cpu", "memory")}
        for bound in ("requests", "limits")
        if (amounts := map_at(container, "resources", bound))
    }
    known = {volume.get("name") for volume in volumes}
    mounts = [mount for mount in items_at(container, "volumeMounts") if mount.get("name") in known]
    return container | {"securityContext": security, "resources": resources, "volumeMounts": mounts}


def _without_gpu_conditions(terms: list[Json]) -> list[Json]:
    """Any term that is left empty is met by every node, and so are the terms as a whole."""
    kept = [
        {
            kind: rest
            for kind in term
            if (rest := [each for each in items_at(term, kind) if not _is_on_gpus(each)])
        }
        for term in terms
    ]
    return [term for at, term in enumerate(kept) if term not in kept[:at]] if all(kept) else []


def _is_on_gpus(requirement: Json) -> bool:
    values = requirement.get("values") if requirement.get("operator") == "In" else None
    return bool(FOR_GPUS.search(f"{requirement.get('key')} {values}"))
