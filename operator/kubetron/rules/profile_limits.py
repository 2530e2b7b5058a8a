"""What a profile lets its users choose, and which namespaces may use it.

The limits are read from the profiles as they are now, and not from the copy that a run has frozen.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch, digest
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_contract import CONTAINER, LAUNCH_MOUNT, RECIPE_LABEL
from kubetron.recipe.pod_template import (
    DIRECTIVE,
    PRIORITY_LABELS,
    REQUIRED,
    SYSTEM_CLASS_PREFIX,
    is_list_of_maps,
    items_at,
    map_at,
    required_terms,
    strategic_merge,
)
from kubetron.recipe.problems import Problem, either
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL
from kubetron.recipe.schema.spec import DEFAULT_PROFILE, Platform
from kubetron.rules.base import Problems

CONTAINER_LISTS = ("containers", "initContainers")
PRIORITY_FIELDS = ("spec.priorityClassName", "spec.priority")
# With one of these, something other than the placer admits a pod or chooses its node.
PLACING_FIELDS = (
    *("spec.nodeName", "spec.schedulerName", "spec.schedulingGates"),
    "metadata.labels.kueue.x-k8s.io/queue-name",
)

# The field of `podTemplate` whose limit holds for each field of `stages`.
STAGE_FIELDS = {
    "nodeSelector": "spec.nodeSelector",
    "tolerations": "spec.tolerations",
    **{
        f"{stage}.{name}": "spec.containers.resources"
        for stage in ("prepare", "export")
        for name in ("cpu", "memory")
    },
}

DOCTOR_COMMAND = ["python", "-m", "kubetron_trainer.doctor", f"{LAUNCH_MOUNT}/{LAUNCH_FILE}"]
DOCTOR_GRACE_SECONDS = 30

type Profiles = Mapping[str, Json]
"""The spec of each TrainingProfile, by its name."""


def doctor_template(recipe_name: str) -> Json:
    """The podTemplate of `kubetron doctor`, which every profile allows as a whole: its pods cannot train."""
    apart = {"labelSelector": {"matchLabels": {RECIPE_LABEL: recipe_name}}, "topologyKey": HOSTNAME_LABEL}
    pod = {
        "containers": [{"name": CONTAINER, "command": list(DOCTOR_COMMAND)}],
        "terminationGracePeriodSeconds": DOCTOR_GRACE_SECONDS,
        "affinity": {"podAntiAffinity": {REQUIRED: [apart]}},
    }
    return {"spec": pod}


def namespace_problems(profile: str, namespace: str, profiles: Profiles) -> Problems:
    """A namespace that some profile names may use only such profiles, or it would choose a laxer one."""
    reserved = {name: spec["namespaces"] for name, spec in profiles.items() if spec.get("namespaces")}
    own = [name for name, patterns in reserved.items() if _matches(namespace, patterns)]
    usable = sorted(own or profiles.keys() - reserved.keys())
    if profile not in usable and (own or profile in reserved):
        fix = (
            f"set it to {either(usable)}" if usable else "have the namespace added to a profile's namespaces"
        )
        yield Problem("profile", f"namespace {namespace} may not use TrainingProfile {profile}", fix)


@dataclass(frozen=True)
class ProfileLimits:
    """The limits on one launch."""

    launch: Launch
    allowed: Json
    """The lists of `allowed` that are set."""

    @classmethod
    def of(cls, launch: Launch, profiles: Profiles) -> Self:
        """Any namespace can choose a profile that names none, so the default one's limits hold for it."""
        spec = profiles.get(launch.recipe.profile, {})
        inherited = {} if spec.get("namespaces") else map_at(profiles.get(DEFAULT_PROFILE), "allowed")
        return cls(launch, merge(merge({}, inherited), map_at(spec, "allowed")))

    def spec_problems(self, earlier: Launch | None = None) -> Problems:
        """What the spec may not choose. It keeps what an `earlier` launch that has trained had chosen."""
        if not self.allowed:
            return
        kept = _choices(earlier) if earlier else set()
        problems = (self._problem(choice) for choice in sorted(_choices(self.launch) - kept))
        yield from dict.fromkeys(filter(None, problems))

    def stage_problems(self, spec: Json) -> Problems:
        """What the spec's own `stages` may not set, since it may not set the same for the training pods."""
        given, fields = map_at(spec, "stages"), self.allowed.get("podTemplate")
        limited = list(STAGE_FIELDS.items())
        if required_terms(map_at(self.launch.recipe.pod_template, "spec")):  # which the selector replaces
            limited.append(("nodeSelector", f"spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms"))
        for path, field in limited:
            *section, name = path.split(".")
            is_set = map_at(given, *section).get(name) is not None
            if is_set and fields is not None and not _is_within(field, fields):
                message = f"{self._source} does not allow a recipe to set its pods' {field}"
                yield Problem(f"stages.{path}", message, "remove it, or have it set in the profile")

    def label_problems(self, labels: Mapping[str, str], auto_placer: str) -> Problems:
        """What the recipe's labels may not choose. `auto_placer` is the placer that they give `auto`."""
        if self.launch.recipe.scheduling.placer == "auto" and not self._allows_placer(auto_placer):
            message = (
                f"auto means {auto_placer} with this recipe's labels, which {self._source} does not allow"
            )
            yield Problem("scheduling.placer", message, self._placer_fix)
        for key in sorted(labels.keys() & PRIORITY_LABELS):
            if labels[key].startswith(SYSTEM_CLASS_PREFIX):
                message = f"{labels[key]}, in the recipe's label {key}, is for the cluster's own pods"
                yield Problem("", message, "remove the label")
            elif not self._allows("priorityClasses", labels[key]):
                message = f"{self._source} does not allow {labels[key]} in the recipe's label {key}"
                yield Problem("profile", message, self._fix("priorityClasses"))

    def _problem(self, choice: "_Choice") -> Problem | None:
        if choice.limit == "podTemplate":
            return self._field_problem(choice.field)
        if choice.limit == "placers":
            is_allowed, fix = self._allows_placer(choice.value), self._placer_fix
        else:
            is_allowed, fix = self._allows(choice.limit, choice.value), self._fix(choice.limit)
        message = f"{self._source} does not allow {choice.value or 'an empty value'}"
        return None if is_allowed else Problem(choice.field, message, fix)

    def _field_problem(self, field: str) -> Problem | None:
        fields = self.allowed.get("podTemplate")
        if "placers" in self.allowed and _is_within(field, PLACING_FIELDS) and field not in (fields or ()):
            message = f"it takes the pods away from the placers that {self._source} allows"
            return Problem(f"podTemplate.{field}", message, "remove it")
        governed = PRIORITY_FIELDS if "priorityClasses" in self.allowed else ()
        if fields is None or _is_within(field, [*fields, *governed]):
            return None
        fix = f"remove it: only {either(fields)} may be set" if fields else "remove it"
        return Problem(f"podTemplate.{field}", f"{self._source} does not allow a recipe to set it", fix)

    def _allows(self, limit: str, value: str) -> bool:
        return limit not in self.allowed or _matches(value, self.allowed[limit])

    def _allows_placer(self, name: str) -> bool:
        return "placers" not in self.allowed or name in self._placers

    @property
    def _placers(self) -> list[str]:
        """Those that are listed, and the profile's own."""
        own = _defaults(self.launch).scheduling.placer
        listed: list[str] = self.allowed.get("placers", [])
        return [name for name in dict.fromkeys([*listed, own]) if name != "auto"] or ["kubetron"]

    @property
    def _placer_fix(self) -> str:
        return f"use {either(self._placers)}"

    @property
    def _source(self) -> str:
        return f"TrainingProfile {self.launch.recipe.profile}"

    def _fix(self, limit: str) -> str:
        listed = self.allowed.get(limit)
        return f"use {either(listed)}, or leave it out" if listed else "leave it out"


@dataclass(frozen=True, order=True)
class _Choice:
    """One value of a recipe that a list of `allowed` speaks of."""

    limit: str
    field: str
    value: str


def _choices(launch: Launch) -> set[_Choice]:
    """How the recipe differs from its profile's defaults. To remove a field of theirs is a choice too."""
    ours, given = set(_values(launch.recipe)), set(_values(_defaults(launch)))
    given_images = {choice.value for choice in given if choice.limit == "images"}
    added = {
        choice for choice in ours - given if choice.limit != "images" or choice.value not in given_images
    }
    return added | {choice for choice in given - ours if choice.limit == "podTemplate"}


def _defaults(launch: Launch) -> Platform:
    defaults = launch.basis.parsed_profile.defaults
    containers = items_at(launch.recipe.pod_template, "spec", "containers")
    if not any((each.get("name"), each.get("command")) == (CONTAINER, DOCTOR_COMMAND) for each in containers):
        return defaults
    template = strategic_merge(
        defaults.pod_template, doctor_template(launch.owner.name), keep_directives=True
    )
    return defaults.model_copy(update={"pod_template": template})


def _values(spec: Platform) -> Iterator[_Choice]:
    template, pod = spec.pod_template, map_at(spec.pod_template, "spec")
    yield _Choice("images", "image", spec.image)
    images = {kind: [item.get("image") for item in items_at(pod, kind)] for kind in CONTAINER_LISTS}
    images["volumes"] = [map_at(item, "image").get("reference") for item in items_at(pod, "volumes")]
    for kind, found in images.items():
        yield from (_Choice("images", f"podTemplate.spec.{kind}", str(image)) for image in found if image)
    if spec.scheduling.placer != "auto":
        yield _Choice("placers", "scheduling.placer", spec.scheduling.placer)
    name = pod.get("priorityClassName")
    yield _Choice(
        "priorityClasses", "podTemplate.spec.priorityClassName", name if isinstance(name, str) else ""
    )
    for key, value in map_at(template, "metadata", "labels").items():
        if key in PRIORITY_LABELS:
            yield _Choice("priorityClasses", f"podTemplate.metadata.labels.{key}", str(value))
    yield from _fields(template, "", None)


def _fields(value: object, path: str, container: object) -> Iterator[_Choice]:
    """Each field that a template sets. Lists count whole, but for those of containers."""
    if isinstance(value, dict):
        for key, item in value.items():
            # A directive acts on all of its map.
            yield from _fields(item, path if key == DIRECTIVE else f"{path}.{key}".lstrip("."), container)
    elif path.removeprefix("spec.") in CONTAINER_LISTS and is_list_of_maps(value):
        for item in value:
            fields = {key: field for key, field in item.items() if key != "name"}
            yield from _fields(fields, path, item.get("name"))
    elif value is not None:
        yield _Choice("podTemplate", path, digest([container, value]))


def _is_within(field: str, fields: Sequence[str]) -> bool:
    return any(field == outer or field.startswith(f"{outer}.") for outer in fields)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
