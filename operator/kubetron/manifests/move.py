"""The Job that copies a run's folder to the claim that an edit has named. It takes no GPU."""

from importlib.resources import files

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.pod import pod_template
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, Owner, digest
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.schema.spec import GROUP
from kubetron.rules.storage import read_from_own_volume

MOVE_LABEL = f"{GROUP}/move-of"
KEPT_SECONDS = 300  # a pod that has ended still keeps its claims from being deleted
FROM_MOUNT, TO_MOUNT = "/mnt/from", "/mnt/to"
RESOURCES = {"cpu": "500m", "memory": "1Gi"}  # as request and limit, which suits any quota and ratio
# What lets the trainer's pod in, gives its files their owner, and puts it where the volumes can be mounted.
INHERITED = (
    *("securityContext", "serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"),
    *("nodeSelector", "tolerations", "priorityClassName", "enableServiceLinks"),
)


def move_name(owner: Owner) -> str:
    return f"{names.base_name(owner)}-move-{digest(owner.uid)[:8]}"


def move_job(launch: Launch, source_claim: str, *, is_required: bool, has_user_ranges: bool = False) -> Json:
    """Unless it `is_required`, a folder with no checkpoint is not copied, nor one that the new claim has."""
    owner, template = launch.owner, pod_template(launch, INDEX_LABEL, has_user_ranges=has_user_ranges)
    trainer = next(item for item in items_at(template, "spec", "containers") if item["name"] == CONTAINER)
    need, read = "required" if is_required else "optional", read_from_own_volume(launch.recipe)
    script = files(__package__).joinpath("move.sh").read_text()
    arguments = [FROM_MOUNT, TO_MOUNT, str(launch.recipe.storage.path).rstrip("/"), owner.uid, need, *read]
    container: Json = {
        **{key: trainer[key] for key in ("image", "imagePullPolicy", "securityContext") if key in trainer},
        "name": "move",
        # The kubelet expands $(NAME) in a command, and takes $$ for $.
        "command": [word.replace("$", "$$") for word in ("bash", "-c", script, "move", *arguments)],
        "resources": {"requests": RESOURCES, "limits": RESOURCES},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "from", "mountPath": FROM_MOUNT, "readOnly": True},
            {"name": "to", "mountPath": TO_MOUNT},
        ],
    }
    pod = {key: template["spec"][key] for key in INHERITED if key in template["spec"]} | {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [
            {"name": "from", "persistentVolumeClaim": {"claimName": source_claim, "readOnly": True}},
            {"name": "to", "persistentVolumeClaim": {"claimName": names.claim_name(launch)}},
        ],
    }
    # Without the run's own labels, or it would be taken for a trainer.
    ours = names.launch_labels(launch)
    labels = {key: value for key, value in map_at(template, "metadata", "labels").items() if key not in ours}
    metadata = template["metadata"] | {"labels": labels | names.MANAGED_BY | {MOVE_LABEL: owner.uid}}
    spec = {
        "backoffLimit": 0,
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "template": {"metadata": metadata, "spec": pod},
    }
    return kinds.JOB.new(names.owned_metadata(owner, move_name(owner), ours), spec=spec)
