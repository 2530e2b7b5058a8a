"""The names, labels and ownership of a run's objects."""

import re

from kubetron.recipe import pod_contract
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, Owner, digest
from kubetron.recipe.schema.spec import API_VERSION, GROUP, RECIPE_KIND

OPERATOR = "kubetron"  # the chart's name for its objects
OPERATOR_LABELS = {"app.kubernetes.io/name": OPERATOR, "app.kubernetes.io/component": "operator"}
MANAGED_BY = {"app.kubernetes.io/managed-by": "kubetron"}
RECIPE_LABEL = pod_contract.RECIPE_LABEL
UID_LABEL = f"{GROUP}/recipe-uid"
LAUNCH_LABEL = f"{GROUP}/launch"
RESERVATION_LABEL = f"{GROUP}/assignment-of"
STAGE_LABEL = f"{GROUP}/stage"
STAGE_OF_LABEL = f"{GROUP}/stage-of"
SPEC_ANNOTATION = f"{GROUP}/spec-digest"
RECIPE_ANNOTATION = f"{GROUP}/recipe-name"

# JobSet appends `-node-0-<index>-<5 letters>`, and the whole must be a DNS-1035 label.
MAX_BASE_LENGTH = 63 - len("-node-0-99999-abcde")


def base_name(owner: Owner) -> str:
    """The recipe's name where that is legal for every child, else a similar legal name that is unique."""
    if len(owner.name) <= MAX_BASE_LENGTH and re.fullmatch(r"[a-z][-a-z0-9]*", owner.name):
        return owner.name
    suffix = f"-{digest(owner.name)[:8]}"
    similar = re.sub(r"^(?=[0-9])", "r", owner.name).replace(".", "-")
    return similar[: MAX_BASE_LENGTH - len(suffix)].rstrip("-") + suffix


def config_map_name(owner: Owner, launch_hash: str) -> str:
    return f"{base_name(owner)}-{launch_hash}"


def reservation_name(owner: Owner) -> str:
    """The name of a reservation's ConfigMap. It has the UID, so no earlier recipe can have left one."""
    return f"{base_name(owner)}-nodes-{digest(owner.uid)[:8]}"


def service_name(owner: Owner) -> str:
    return f"{base_name(owner)}-leader"


def policy_name(owner: Owner) -> str:
    return f"{base_name(owner)}-ranks"


def claim_name(launch: Launch) -> str:
    return launch.recipe.storage.claim_name or new_claim_name(launch.owner)


def new_claim_name(owner: Owner) -> str:
    """The name of the claim that is made for a recipe which names none."""
    return f"{base_name(owner)}-checkpoints"


def recipe_labels(owner: Owner) -> dict[str, str]:
    return MANAGED_BY | {RECIPE_LABEL: base_name(owner), UID_LABEL: owner.uid}


def launch_labels(launch: Launch) -> dict[str, str]:
    return recipe_labels(launch.owner) | {LAUNCH_LABEL: launch.hash}


def owned_metadata(owner: Owner, name: str, labels: dict[str, str]) -> Json:
    """The metadata of an object that is deleted with its recipe."""
    metadata: Json = {"name": name, "namespace": owner.namespace, "labels": labels}
    if owner.uid:  # a recipe that is only being rendered has none
        reference = {"apiVersion": API_VERSION, "kind": RECIPE_KIND, "name": owner.name, "uid": owner.uid}
        metadata["ownerReferences"] = [reference | {"controller": True}]
    return metadata


def companion_metadata(launch: Launch) -> Json:
    """The metadata of a workload's companion, which has the workload's name."""
    return owned_metadata(launch.owner, base_name(launch.owner), launch_labels(launch))


def recipe_uid_of(body: Json) -> str | None:
    """The UID of the recipe that an object is labeled with, if it is one of a run's."""
    uid: str | None = body["metadata"].get("labels", {}).get(UID_LABEL)
    return uid
