"""`kubetron doctor` on a cluster: a recipe whose pods run the checks in the launcher's place.

So the operator makes them as it makes any run's, and the user needs no more rights than for a run.
"""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import count

from kubetron.cli.cluster import runs
from kubetron.cli.cluster.client import ClusterClient, NotFoundError, ServerUnreachableError
from kubetron.cli.doctor.visit import BATCH_PER_NODE, PLACEHOLDER, StageWatch, Visit, ended_by, say
from kubetron.cli.options import UsageError
from kubetron.cli.views.status import reasons
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.registry import BACKENDS_BY_KIND
from kubetron.manifests.placers.kueue import QUEUE_LABEL
from kubetron.manifests.pod import node_affinity, restrict_by_name
from kubetron.measurements import JOINING, from_lines
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import SHORTAGES, Reason
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.rules.profile_limits import doctor_template

DEFAULT_NODES = 2
POLL_SECONDS = 1.0
REMOVAL_SECONDS = 90
LONGEST_HOLD_SECONDS = 1800  # beyond the wait, after which the operator ends pods whose command was killed
REFUSALS = {
    Reason.INVALID_RECIPE,
    Reason.PROFILE_NOT_FOUND,
    Reason.REJECTED,
    Reason.CANNOT_FIT,
    Reason.NOT_ALLOWED,
    Reason.PRIORITY_CLASS_NOT_FOUND,
}
FAULTS = {Reason.IMAGE_PULL_FAILED, Reason.CONTAINER_FAILED, Reason.CREATE_FAILED, Reason.OVER_QUOTA}
FAULT_SECONDS = 20  # that one of those may last
MADE_KINDS = (kinds.RECIPE, kinds.POD, kinds.PVC, kinds.CONFIG_MAP, kinds.SERVICE)


@dataclass(frozen=True)
class ClusterRequest:
    """The command's options."""

    profile: str
    nodes: int | None
    node_names: list[str]
    queue: str | None
    wait_seconds: int
    overrides: Json

    @property
    def node_counts(self) -> list[int]:
        """How many nodes to ask for, each if the cluster can never give the one before."""
        given = self.nodes or len(self.node_names)
        return [given] if given else [DEFAULT_NODES, 1]

    def recipe(self, name: str, resources: Json) -> Json:
        own = {names.RECIPE_LABEL: name}
        terms = [term for node in self.node_names for term in restrict_by_name([], "In", [node])]
        ours = {
            "profile": self.profile,
            "resources": resources,
            "training": {"globalBatchSize": BATCH_PER_NODE * resources["nodes"]},
            "activeDeadlineSeconds": self.wait_seconds + LONGEST_HOLD_SECONDS,
            "podTemplate": doctor_template(name),
        }
        chosen = {"podTemplate": {"spec": node_affinity(terms)}} if terms else {}
        labels = own | ({QUEUE_LABEL: self.queue} if self.queue else {})
        spec = reduce(merge, [self.overrides, ours, chosen], PLACEHOLDER)
        return kinds.RECIPE.new({"name": name, "labels": labels}, spec=spec)


class _NotStartedError(Exception):
    """The pods will not start. The message is the operator's."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.reason = reason


def examine_cluster(visit: Visit, name: str, client: ClusterClient, request: ClusterRequest) -> None:
    visit.subject |= {"namespace": client.namespace, "profile": request.profile}
    client.names(kinds.RECIPE)  # a cluster that cannot be used says so before there is anything to remove
    with suppress(UsageError):
        visit.subject["kubernetes"] = client.server_version()
    attempts = (DoctorRun(visit, f"{name}-{number}", client, request) for number in count())
    if any(next(attempts).examine({"nodes": nodes}) for nodes in request.node_counts):
        return
    may_do_without = visit.subject.get("device") == "gpu" and "resources" not in request.overrides
    if may_do_without and not next(attempts).fits({"nodes": 1, "devicesPerNode": 1}):
        any(next(attempts).examine({"nodes": nodes, "device": "cpu"}) for nodes in request.node_counts)


class DoctorRun:
    """One recipe of the doctor's, from its creation until nothing of it is left."""

    def __init__(self, visit: Visit, name: str, client: ClusterClient, request: ClusterRequest) -> None:
        self._visit, self._name, self._client, self._request = visit, name, client, request
        self._selector = f"{names.RECIPE_LABEL}={name}"
        self._may_exist, self._is_described = True, False
        self._pods: list[Pod] = []
        self._container = CONTAINER

    def examine(self, resources: Json) -> bool:
        """Runs the checks, or notes why the pods do not start. Returns False if they can never fit."""
        visit = self._visit
        try:
            self._start(resources)
            visit.fewer, visit.start_error = visit.start_error, None
            self._follow()
        except _NotStartedError as error:
            is_shortage = error.reason == Reason.CANNOT_FIT
            visit.start_error = visit.start_error if is_shortage and "device" in resources else str(error)
            return not is_shortage
        finally:
            self._remove()
        return True

    def fits(self, resources: Json) -> bool:
        """Whether the cluster could ever give those."""
        try:
            self._start(resources, until=SHORTAGES - {Reason.CANNOT_FIT} | {Reason.STARTING})
        except _NotStartedError as error:
            return error.reason != Reason.CANNOT_FIT
        finally:
            self._remove()
        return True

    def _start(self, resources: Json, until: Collection[Reason] = ()) -> None:
        """Makes the recipe, and returns once all its pods run, or its status gives one of those reasons."""
        recipe, wait_seconds = self._request.recipe(self._name, resources), self._request.wait_seconds
        try:
            run = RecipeResource.of(self._client.create(kinds.RECIPE, recipe))
        except UsageError as error:
            self._may_exist = isinstance(error, ServerUnreachableError)
            raise
        began = sound_at = time.monotonic()
        said = None
        while True:
            with suppress(ServerUnreachableError):
                run = self._refresh(run)
                self._describe(run)
                self._pods = [pod for pod in self._list_pods() if pod.running_since]
            if len(self._pods) == resources["nodes"] and run.status.workload:
                self._container = BACKENDS_BY_KIND[run.status.workload.kind].container
                return
            (reason, message), now = next(reasons(run)), time.monotonic()
            if reason in until:
                return
            sound_at = sound_at if reason in FAULTS else now
            if reason in REFUSALS or run.status.has_ended or now - sound_at > FAULT_SECONDS:
                raise _NotStartedError(reason, message)
            if now - began > wait_seconds:
                raise _NotStartedError(reason, f"{message} (after --wait {wait_seconds})")
            if message != said and run.status.conditions:
                say(said := message)
            time.sleep(POLL_SECONDS)

    def _follow(self) -> None:
        """Reads the first pod's log until the checks are over, have hung, or have lost a pod."""
        visit, watch = self._visit, StageWatch()
        first = min(self._pods, key=lambda pod: pod.index)
        while not visit.measurements.is_over:
            time.sleep(POLL_SECONDS)
            found, loss = visit.measurements, None
            with suppress(ServerUnreachableError):
                loss = self._lost_pod()
            with suppress(ServerUnreachableError, NotFoundError):
                log = self._client.lines(kinds.POD, f"/{first.name}/log", container=self._container)
                found = from_lines(line.decode(errors="replace") for line in log)
            visit.measurements = ended_by(found, loss) if loss and not found.is_over else watch.judge(found)
        found, visit.leftovers = visit.measurements, visit.measurements.files_left
        absent = [str(pod.node) for pod in self._pods if pod.node not in found.joined]
        if found.stage == JOINING and found.joined and absent:
            error = f"{found.error}; no word from {', '.join(absent)} has reached {first.node}"
            visit.measurements = found.model_copy(update={"error": error})

    def _remove(self) -> None:
        """Deletes the recipe and its claim, and waits. A pod removes its files as it is stopped."""
        if not self._may_exist:
            return
        say(f"removing {self._name}")
        deadline, empty_looks, left = time.monotonic() + REMOVAL_SECONDS, 0, "its objects"
        command = f"kubectl -n {self._client.namespace} delete ktr,pvc -l {self._selector}"
        earlier, self._visit.leftovers = self._visit.leftovers, f"{left} may remain; run `{command}`"
        while empty_looks < 2 and time.monotonic() < deadline:  # the operator may be making one just now
            try:
                self._client.delete_all(kinds.RECIPE, self._selector)
                self._client.delete_all(kinds.PVC, self._selector)
                found = [
                    kind for kind in MADE_KINDS if self._client.items(kind, labelSelector=self._selector)
                ]
                left, empty_looks = ", ".join(kind.plural for kind in found), 0 if found else empty_looks + 1
            except ServerUnreachableError:
                empty_looks = 0
            time.sleep(POLL_SECONDS / 2)
        self._visit.leftovers = f"{left} with the label {self._selector} remain" if left else earlier

    def _refresh(self, run: RecipeResource) -> RecipeResource:
        try:
            return runs.refresh(self._client, run)
        except runs.DeletedError as error:
            raise _NotStartedError("Deleted", str(error)) from None

    def _list_pods(self) -> list[Pod]:
        return list(map(Pod.of, self._client.items(kinds.POD, labelSelector=self._selector)))

    def _lost_pod(self) -> str | None:
        latest = {pod.uid: pod for pod in self._list_pods()}
        for pod in self._pods:
            now = latest.get(pod.uid)
            if not now or now.is_deleting or now.running_since != pod.running_since:
                why = f": {now.issue.reason}: {now.issue.message}" if now and now.issue else ""
                return f"the pod on {pod.node} has ended{why}"
        return None

    def _describe(self, run: RecipeResource) -> None:
        """Notes what the profile has made of the recipe, which a tenant can read only from the launch."""
        if not run.status.launch or self._is_described:
            return
        with suppress(NotFoundError):
            name = names.config_map_name(run.owner, run.status.launch.hash)
            recipe = json.loads(self._client.get(kinds.CONFIG_MAP, name)["data"][LAUNCH_FILE])["recipe"]
            self._is_described = True
            claim, kind = recipe["storage"].get("claimName"), recipe["storage"].get("storageClassName")
            self._visit.subject |= {
                "image": recipe["image"],
                "device": recipe["resources"]["device"],
                "volume": f"the claim {claim}" if claim else f"a new claim of the {kind or 'default'} class",
            }
