"""The Job that looks whether a claim holds anything. It succeeds only if it surely does not."""

from kubetron.manifests import kinds, names
from kubetron.manifests.claim_pod import FILES_LABEL, annotated_fields, claim_pod
from kubetron.recipe.base import Json
from kubetron.recipe.launch import digest
from kubetron.recipe.pod_contract import STORAGE_MOUNT, STORAGE_VOLUME
from kubetron.recipe.pod_template import map_at

DEADLINE_SECONDS = 1800  # the image may have to be pulled
# What a run has in its folder before its first step or token. Steps would be in metrics.jsonl too.
BOOKKEEPING = (
    *("run.json", "result.json", "faults.json", "roster.json", "history.json", "recipe.yaml", ".key-*"),
    *("generations/*", "tensorboard/events.out.tfevents.*", "data/downloads/listings/*"),
)
SCRIPT = """
import fnmatch, os, stat, sys
root, folder, *bookkeeping = sys.argv[1:]
for place, folders, files in os.walk(root, onerror=sys.exit):
    if place == root and "lost+found" in folders:
        folders.remove("lost+found")
    for path in (os.path.join(place, name) for name in folders + files):
        found, name = os.lstat(path), os.path.relpath(path, os.path.join(root, folder))
        if stat.S_ISDIR(found.st_mode) or (name[:3] != "../" and stat.S_ISREG(found.st_mode) and (
            not found.st_size or any(fnmatch.fnmatchcase(name, pattern) for pattern in bookkeeping)
        )):
            continue
        sys.exit(f"the claim holds {path!r}")
"""


def inspection_name(claim: Json) -> str:
    return f"kubetron-inspect-{digest(claim['metadata']['uid'])[:8]}"


def inspection_command(root: str, folder: str) -> list[str]:
    return ["python", "-I", "-S", "-c", SCRIPT, root, folder, *BOOKKEEPING]


def inspection_job(claim: Json, trainer: Json, resources: Json) -> Json:
    """`trainer` is the template that its pod inherits from."""
    metadata, name = claim["metadata"], inspection_name(claim)
    folder = str(map_at(annotated_fields(claim), "storage").get("path"))
    container = {
        "name": "inspect",
        "command": inspection_command(STORAGE_MOUNT, folder.replace("$", "$$")),
        "resources": resources,
        "volumeMounts": [{"name": STORAGE_VOLUME, "mountPath": STORAGE_MOUNT, "readOnly": True}],
    }
    volumes = [
        {"name": STORAGE_VOLUME, "persistentVolumeClaim": {"claimName": metadata["name"], "readOnly": True}}
    ]
    labels = names.MANAGED_BY | {FILES_LABEL: name}
    owner = {"apiVersion": "v1", "kind": kinds.PVC.name, "name": metadata["name"], "uid": metadata["uid"]}
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": DEADLINE_SECONDS,
        "ttlSecondsAfterFinished": 30,  # its pod would keep anyone from deleting the claim
        "template": claim_pod(trainer, container, volumes, labels),
    }
    place = {"name": name, "namespace": metadata["namespace"]}
    return kinds.JOB.new(place | {"labels": labels, "ownerReferences": [owner]}, spec=spec)
