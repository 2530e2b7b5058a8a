"""The Job that copies a run's folder to the claim that an edit has named. It takes no GPU."""

from importlib.resources import files

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import claim_pod
from kubetron.manifests.pod import pod_template
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, Owner, digest
from kubetron.recipe.schema.spec import GROUP
from kubetron.rules.storage import read_from_own_volume

MOVE_LABEL = f"{GROUP}/move-of"
KEPT_SECONDS = 300  # a pod that has ended still keeps its claims from being deleted
FROM_MOUNT, TO_MOUNT = "/mnt/from", "/mnt/to"


def move_name(owner: Owner) -> str:
    return f"{names.base_name(owner)}-move-{digest(owner.uid)[:8]}"


def move_job(
    launch: Launch, source_claim: str, resources: Json, *, is_required: bool, has_user_ranges: bool = False
) -> Json:
    """Unless it `is_required`, a folder with no checkpoint is not copied, nor one that the new claim has."""
    owner, template = launch.owner, pod_template(launch, INDEX_LABEL, has_user_ranges=has_user_ranges)
    need, read = "required" if is_required else "optional", read_from_own_volume(launch.recipe)
    script = files(__package__).joinpath("move.sh").read_text()
    arguments = [FROM_MOUNT, TO_MOUNT, str(launch.recipe.storage.path).rstrip("/"), owner.uid, need, *read]
    container: Json = {
        "name": "move",
        # The kubelet expands $(NAME) in a command, and takes $$ for $.
        "command": [word.replace("$", "$$") for word in ("bash", "-c", script, "move", *arguments)],
        "resources": resources,
        "volumeMounts": [
            {"name": "from", "mountPath": FROM_MOUNT, "readOnly": True},
            {"name": "to", "mountPath": TO_MOUNT},
        ],
    }
    volumes = [
        {"name": "from", "persistentVolumeClaim": {"claimName": source_claim, "readOnly": True}},
        {"name": "to", "persistentVolumeClaim": {"claimName": names.claim_name(launch)}},
    ]
    spec = {
        "backoffLimit": 0,
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "template": claim_pod(template, container, volumes, names.MANAGED_BY | {MOVE_LABEL: owner.uid}),
    }
    return kinds.JOB.new(
        names.owned_metadata(owner, move_name(owner), names.launch_labels(launch)), spec=spec
    )
