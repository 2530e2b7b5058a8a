"""The cluster autoscaler's ProvisioningRequest: the objects that ask for a run's nodes, and its answer."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from kubetron.manifests import kinds, names
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.schema.spec import GROUP, Provisioning

SHAPE_ANNOTATION = f"{GROUP}/shape"
ATTEMPT_ANNOTATION = f"{GROUP}/attempt"
CONSUME_ANNOTATION = "autoscaling.x-k8s.io/consume-provisioning-request"
CLASS_ANNOTATION = "autoscaling.x-k8s.io/provisioning-class-name"
ENDINGS = ("Failed", "CapacityRevoked", "BookingExpired")

# The autoscaler would find no node for a pod whose claims are yet to be made. And `env` may hold a token.
LEFT_OUT_OF_POD = ("volumes", "resourceClaims", "schedulingGates")
KEPT_OF_CONTAINER = ("name", "image", "ports", "restartPolicy", "securityContext")


class RequestCondition(NamedTuple):
    """One of a request's conditions."""

    type: str
    is_true: bool
    reason: str
    message: str
    time: datetime

    def __str__(self) -> str:
        return f"{self.type}={self.is_true} ({self.message.rstrip('.') or self.reason})"


@dataclass(frozen=True)
class ProvisioningRequest:
    """A request that the operator has made. Its PodTemplate has the same name."""

    name: str
    uid: str
    recipe_uid: str
    created: datetime
    class_name: str
    pods: int
    shape: str
    """A digest of all that it asks, but for the number of pods."""
    attempt: int
    """How many requests of that shape came to nothing before it."""
    conditions: tuple[RequestCondition, ...] = ()

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, annotations = body["metadata"], map_at(body, "metadata", "annotations")
        conditions = tuple(
            RequestCondition(
                each["type"],
                each["status"] == "True",
                each.get("reason", ""),
                each.get("message", ""),
                datetime.fromisoformat(each["lastTransitionTime"]),
            )
            for each in items_at(body, "status", "conditions")
            if each["status"] != "Unknown"
        )
        return cls(
            metadata["name"],
            metadata["uid"],
            metadata["labels"][names.UID_LABEL],
            datetime.fromisoformat(metadata["creationTimestamp"]),
            body["spec"]["provisioningClassName"],
            sum(pod_set["count"] for pod_set in body["spec"]["podSets"]),
            annotations.get(SHAPE_ANNOTATION, ""),
            int(annotations.get(ATTEMPT_ANNOTATION, 0)),
            conditions,
        )

    def condition(self, kind: str) -> RequestCondition | None:
        return next((each for each in self.conditions if each.type == kind), None)

    @property
    def ending(self) -> RequestCondition | None:
        """The condition by which it will bring no more nodes, if any."""
        return next((each for kind in ENDINGS if (each := self.condition(kind)) and each.is_true), None)

    @property
    def is_provisioned(self) -> bool:
        """Whether the autoscaler has begun to add the nodes, or found that they exist."""
        return not self.ending and bool((found := self.condition("Provisioned")) and found.is_true)

    @property
    def pod_annotations(self) -> dict[str, str]:
        """What tells the autoscaler that a pod is one of those asked for."""
        return {CONSUME_ANNOTATION: self.name, CLASS_ANNOTATION: self.class_name}


@dataclass(frozen=True)
class WantedNodes:
    """The room that a run would ask for."""

    launch: Launch
    pod_spec: Json
    pods: int
    settings: Provisioning

    @property
    def shape(self) -> str:
        return digest([self._template(), self.settings.to_json()])

    def objects(self, attempt: int) -> list[Json]:
        """The PodTemplate and the request. A request cannot be edited, so each has a name of its own."""
        owner, shape = self.launch.owner, self.shape
        name = f"{names.base_name(owner)}-{digest([owner.uid, shape, self.pods, attempt])[:8]}"
        metadata = names.owned_metadata(owner, name, names.recipe_labels(owner))
        spec: Json = {
            "provisioningClassName": self.settings.class_name,
            "podSets": [{"podTemplateRef": {"name": name}, "count": self.pods}],
        }
        if self.settings.parameters:
            spec["parameters"] = self.settings.parameters
        annotations = {SHAPE_ANNOTATION: shape, ATTEMPT_ANNOTATION: str(attempt)}
        return [
            kinds.POD_TEMPLATE.new(metadata, template=self._template()),
            kinds.PROVISIONING_REQUEST.new(metadata | {"annotations": annotations}, spec=spec),
        ]

    def _template(self) -> Json:
        spec = {key: value for key, value in self.pod_spec.items() if key not in LEFT_OUT_OF_POD}
        for key in spec.keys() & {"containers", "initContainers"}:
            spec[key] = [_what_takes_room(container) for container in spec[key]]
        return {"metadata": {"labels": names.recipe_labels(self.launch.owner)}, "spec": spec}


def _what_takes_room(container: Json) -> Json:
    resources = {key: value for key, value in map_at(container, "resources").items() if key != "claims"}
    return {key: container[key] for key in KEPT_OF_CONTAINER if key in container} | {"resources": resources}
