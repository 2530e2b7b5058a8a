"""The Job that tries an edit's images and Secrets on a node, which only a kubelet can. It takes no GPU."""

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import claim_pod
from kubetron.manifests.pod import pod_template
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.schema.spec import GROUP

CHECK_LABEL = f"{GROUP}/check"
LONGEST_SECONDS = 300  # then it fails and goes, so that an edit which is undone leaves nothing
KEPT_SECONDS = 120


def fetched_by_kubelet(launch: Launch) -> Json:
    """The part of a pod spec that names the launch's images and Secrets, with nothing to do."""
    pod = pod_template(launch, INDEX_LABEL)["spec"]
    volumes = [volume for volume in items_at(pod, "volumes") if _holds_a_secret(volume)]
    containers = [_idle(each) for kind in ("containers", "initContainers") for each in items_at(pod, kind)]
    # The kubelet sets up only the volumes that are mounted.
    containers[0]["volumeMounts"] = [{"name": v["name"], "mountPath": f"/mnt/{v['name']}"} for v in volumes]
    pulled_with = {key: pod[key] for key in ("serviceAccountName", "imagePullSecrets") if key in pod}
    return {"containers": containers, "volumes": volumes} | pulled_with


def check_name(launch: Launch) -> str:
    """It follows what is tried, so other edits meanwhile do not start the Job again."""
    return (
        f"{names.base_name(launch.owner)}-check-{digest([launch.owner.uid, fetched_by_kubelet(launch)])[:8]}"
    )


def check_job(launch: Launch, node: str, resources: Json, *, has_user_ranges: bool) -> Json:
    owner, name, tried = launch.owner, check_name(launch), fetched_by_kubelet(launch)
    tried["containers"] = [each | {"resources": resources} for each in tried["containers"]]
    trainer = pod_template(launch, INDEX_LABEL, has_user_ranges=has_user_ranges)
    template = claim_pod(trainer, {}, [], names.MANAGED_BY | {CHECK_LABEL: name})
    template["spec"].pop("nodeSelector", None)  # the edit may choose other nodes than this one
    template["spec"] |= tried | {"nodeName": node, "terminationGracePeriodSeconds": 1}
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": LONGEST_SECONDS,
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "template": template,
    }
    return kinds.JOB.new(names.owned_metadata(owner, name, names.launch_labels(launch)), spec=spec)


def _idle(container: Json) -> Json:
    kept = ("name", "image", "imagePullPolicy", "securityContext")
    return {key: container[key] for key in kept if key in container} | {
        "command": ["true"],
        "env": [item for item in items_at(container, "env") if map_at(item, "valueFrom", "secretKeyRef")],
        "envFrom": [item for item in items_at(container, "envFrom") if "secretRef" in item],
    }


def _holds_a_secret(volume: Json) -> bool:
    return any("secret" in source for source in (volume, *items_at(volume, "projected", "sources")))
