"""Views of a recipe and of its workload, with only what the operator and the command read."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from kubetron.manifests import names
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.placers.base import ROUTE_LABEL
from kubetron.manifests.placers.registry import placer_annotations, placer_labels
from kubetron.objects.status import Status
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.schema.spec import DEFAULT_PROFILE

COMPLETE = {"Complete", "Completed", "Succeeded"}  # one word for each kind


@dataclass(frozen=True)
class RecipeResource:
    """A TrainingRecipe as the API server holds it, with its spec not yet resolved."""

    owner: Owner
    version: str
    generation: int
    spec: Json
    status: Status
    created: datetime
    is_deleting: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    """Those that a placer reads."""
    annotations: dict[str, str] = field(default_factory=dict)
    """Likewise."""

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata = body["metadata"]
        return cls(
            owner=Owner(name=metadata["name"], namespace=metadata["namespace"], uid=metadata["uid"]),
            version=metadata.get("resourceVersion", ""),  # the webhook sees it before it is stored
            generation=metadata["generation"],
            spec=body.get("spec") or {},
            status=Status.model_validate(body.get("status") or {}),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            is_deleting="deletionTimestamp" in metadata,
            labels=placer_labels(metadata.get("labels", {}), metadata.get("annotations", {})),
            annotations=placer_annotations(metadata.get("annotations", {})),
        )

    @property
    def profile(self) -> str:
        return str(self.spec.get("profile") or DEFAULT_PROFILE)

    @property
    def is_suspended(self) -> bool:
        return self.spec.get("suspend") is True

    @property
    def ttl_seconds(self) -> int | None:
        return self.spec.get("ttlSecondsAfterFinished")


@dataclass(frozen=True)
class Workload:
    """A run's Job, JobSet, PyTorchJob or TrainJob."""

    uid: str
    recipe_uid: str | None
    launch_hash: str | None
    created: datetime
    is_deleting: bool = False
    is_complete: bool = False
    failure: str | None = None
    route: str | None = None
    """The `Placer.route` that it was made with."""
    is_suspended: bool = False
    suspended_at: datetime | None = None
    stage: str | None = None
    """Set for the Job of a stage."""
    spec_digest: str | None = None
    """Of such a Job, as it was rendered."""

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, labels = body["metadata"], body["metadata"].get("labels", {})
        conditions = (body.get("status") or {}).get("conditions") or []
        true_conditions = {item["type"]: item for item in conditions if item["status"] == "True"}
        suspended_at = true_conditions.get("Suspended", {}).get("lastTransitionTime")
        return cls(
            uid=metadata["uid"],
            recipe_uid=labels.get(names.UID_LABEL),
            launch_hash=labels.get(names.LAUNCH_LABEL),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            is_deleting="deletionTimestamp" in metadata,
            is_complete=bool(true_conditions.keys() & COMPLETE),
            failure=true_conditions["Failed"].get("message", "") if "Failed" in true_conditions else None,
            route=labels.get(ROUTE_LABEL),
            # Each backend is asked, since the items of a list name no kind.
            is_suspended=any(backend.is_suspended(body["spec"]) for backend in BACKENDS.values()),
            suspended_at=datetime.fromisoformat(suspended_at) if suspended_at else None,
            stage=labels.get(names.STAGE_LABEL),
            spec_digest=metadata.get("annotations", {}).get(names.SPEC_ANNOTATION),
        )
