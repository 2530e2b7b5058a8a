"""Gets a pod that has a claim mounted, and sees to it that none is left.

The pod is a Job's. While the command lives it keeps moving that Job's deadline ahead, so after a kill or a
closed laptop Kubernetes itself removes both, even if the pod never started.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from kubetron.cli.cluster.client import ClusterClient, ServerUnreachableError
from kubetron.cli.doctor.visit import say
from kubetron.cli.files.connection import connect
from kubetron.cli.files.transfer import Peer
from kubetron.cli.files.volumes import TargetClaim
from kubetron.cli.options import UsageError
from kubetron.manifests import kinds
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import FILES_LABEL, claim_pod, mounts_claim, small_resources
from kubetron.manifests.pod import node_affinity, pod_template, require_one_of, restrict_by_name
from kubetron.objects.pod import ENDED, Pod, PodIssue
from kubetron.planning.gpu_labels import AWS_LABELS, AZURE_LABEL, GKE_LABEL, PRODUCT_LABEL
from kubetron.recipe.base import Json
from kubetron.recipe.pod_contract import STORAGE_MOUNT, STORAGE_VOLUME
from kubetron.recipe.pod_template import items_at, map_at, required_terms

CONTAINER = "files"
LEASE_SECONDS = 45
RENEWAL_SECONDS = 10
GRACE_SECONDS = 30
POLL_SECONDS = 0.1
QUIET_START_SECONDS = 3  # before the command says what it waits for
FAULT_SECONDS = 20  # that an image may fail to be pulled
START_SECONDS = 300  # for a node and the volume. An image that is being pulled has no limit
FAULTS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
)
CORDONED = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
GPU_LABELS = (PRODUCT_LABEL, GKE_LABEL, *AWS_LABELS, AZURE_LABEL)

# When it is stopped, it lets a copy remove its unfinished files.
IDLE = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.sigwait([signal.SIGTERM])
while sum(map(str.isdigit, os.listdir("/proc"))) > 1:
    time.sleep(0.02)
"""


class _UnschedulableError(UsageError):
    """No node suits the pod."""


def pods_with(client: ClusterClient, claim: str) -> list[Json]:
    """The pods that have that claim, or will have it once they start."""
    live = ",".join(f"status.phase!={phase}" for phase in ENDED)
    return [pod for pod in client.items(kinds.POD, fieldSelector=live) if mounts_claim(pod, claim)]


@contextmanager
def mounted(client: ClusterClient, volume: TargetClaim, *, for_writing: bool) -> Iterator[Peer]:
    """The pod's end of a transfer, with the claim as its root."""
    with ExitStack() as stack:
        pod, container = ClaimMounter(client, volume, for_writing=for_writing).start(stack)
        yield stack.enter_context(connect(client, pod, container))


class ClaimMounter:
    """Decides where and how a pod mounts one claim."""

    def __init__(self, client: ClusterClient, volume: TargetClaim, *, for_writing: bool) -> None:
        self._client, self._volume, self._for_writing = client, volume, for_writing
        has_user_ranges = client.serves(kinds.SECURITY_CONTEXT_CONSTRAINTS)
        self._trainer = pod_template(volume.launch, INDEX_LABEL, has_user_ranges=has_user_ranges)
        self._resources = small_resources(client.items(kinds.LIMIT_RANGE), client.items(kinds.RESOURCE_QUOTA))

    def start(self, stack: ExitStack) -> tuple[str, str]:
        """The names of a running pod and its container, which last as long as `stack`."""
        volume, template = self._volume, self._template()
        if not volume.is_bound:
            self._bind()
        users = [pod for pod in pods_with(self._client, volume.name) if pod["spec"].get("nodeName")]
        refusal = self._refusal(template)
        if users and "ReadWriteOncePod" in volume.claim["spec"]["accessModes"]:
            refusal = f"it is ReadWriteOncePod, and pod {users[0]['metadata']['name']} has it"
        if refusal:  # a trainer that runs can do the job too
            if trainer := next(filter(None, (_trainer_in(pod, volume.name) for pod in users)), None):
                return trainer
            raise UsageError(f"no pod can mount claim {volume.name}: {refusal}")
        if users and volume.is_for_one_node:
            spec, theirs = template["spec"], users[0]["spec"]
            spec.pop("nodeSelector", None)
            spec["tolerations"] = [*items_at(theirs, "tolerations"), CORDONED]
            spec |= node_affinity(restrict_by_name([], "In", [theirs["nodeName"]]))
        job = stack.enter_context(LeasedJob(self._client, template, volume.name))
        return job.wait(lambda pod: pod["status"].get("phase") == "Running"), CONTAINER

    def _template(self) -> Json:
        source = {"claimName": self._volume.name, "readOnly": not self._for_writing}
        container = {
            "name": CONTAINER,
            "command": ["python", "-I", "-S", "-c", IDLE],
            "resources": self._resources,
            "volumeMounts": [
                {"name": STORAGE_VOLUME, "mountPath": STORAGE_MOUNT, "readOnly": source["readOnly"]}
            ],
        }
        volumes = [{"name": STORAGE_VOLUME, "persistentVolumeClaim": source}]
        template = claim_pod(self._trainer, container, volumes, {})
        template["spec"]["terminationGracePeriodSeconds"] = GRACE_SECONDS
        return template

    def _refusal(self, template: Json) -> str | None:
        """What a quota, a LimitRange or Pod Security has against the pod. A Job would only keep trying."""
        pod = kinds.POD.new(template["metadata"] | {"name": "kubetron-files"}, spec=template["spec"])
        try:
            self._client.create(kinds.POD, pod, dry_run=True)
        except ServerUnreachableError:
            raise
        except UsageError as error:
            return str(error).removeprefix('pods "kubetron-files" is forbidden: ')
        return None

    def _bind(self) -> None:
        """Has the claim bound where the run's GPUs are, since a volume may be made for its first pod's zone.

        The role edit cannot read nodes. Where no label tells those with GPUs, only a request for one does;
        that pod is deleted as soon as the claim is bound.
        """
        labelled, plain = self._template(), self._template()
        for template in (labelled, plain):
            if terms := required_terms(self._trainer["spec"]):
                template["spec"] |= node_affinity(terms)
        if device := self._volume.launch.recipe.resources.resource_name:
            has_gpu = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in GPU_LABELS]
            require_one_of(labelled["spec"], has_gpu)
            with suppress(_UnschedulableError):
                return self._bind_with(labelled, gives_up=True)
            if self._volume.launch.owner.uid:  # else no recipe says that the claim is for GPUs
                container = plain["spec"]["containers"][0]
                container["resources"] = {
                    bound: each | {device: "1"} for bound, each in self._resources.items()
                }
        return self._bind_with(plain, gives_up=False)

    def _bind_with(self, template: Json, *, gives_up: bool) -> None:
        def is_bound(pod: Json | None = None) -> bool:
            if map_at(self._client.get(kinds.PVC, self._volume.name), "status").get("phase") == "Bound":
                return True
            issue = Pod.of(pod).issue if pod else None
            if gives_up and issue and "node affinity" in issue.message:
                raise _UnschedulableError
            return False

        for _ in range(10):  # most claims need no pod for it
            if is_bound():
                return
            time.sleep(POLL_SECONDS)
        if refusal := self._refusal(template):
            raise UsageError(f"no pod can mount claim {self._volume.name}: {refusal}")
        with LeasedJob(self._client, template, self._volume.name) as job:
            job.wait(is_bound)


class LeasedJob:
    """A Job of one pod, which lasts for a `with` block, or for LEASE_SECONDS beyond this process."""

    def __init__(self, client: ClusterClient, template: Json, claim: str) -> None:
        self._client, self._template, self._claim = client, template, claim
        self._name, self._has_ended = f"kubetron-files-{secrets.token_hex(4)}", threading.Event()
        self._selector, self._began = f"{FILES_LABEL}={self._name}", time.monotonic()

    def __enter__(self) -> "LeasedJob":
        labels = {FILES_LABEL: self._name}
        metadata = self._template["metadata"] | {"labels": self._template["metadata"]["labels"] | labels}
        spec = {
            "backoffLimit": 0,
            "activeDeadlineSeconds": LEASE_SECONDS,
            "ttlSecondsAfterFinished": 0,
            "template": self._template | {"metadata": metadata},
        }
        try:
            self._client.create(kinds.JOB, kinds.JOB.new({"name": self._name, "labels": labels}, spec=spec))
        except KeyboardInterrupt:
            self.__exit__()
            raise
        threading.Thread(target=self._renew, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the pod to go, so that a command that follows finds the claim and the quota free."""
        self._has_ended.set()
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(UsageError):  # then the deadline does it
            self._client.delete(kinds.JOB, self._name)
            while self._pods() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def wait(self, is_ready: Callable[[Json], bool]) -> str:
        """Returns the pod's name once that holds for it. Says what is in the way, and gives up in the end."""
        said, since, next_look = None, time.monotonic(), time.monotonic() + QUIET_START_SECONDS
        while not ((pod := next(iter(self._pods()), None)) and is_ready(pod)):
            time.sleep(POLL_SECONDS)
            if (now := time.monotonic()) < next_look:
                continue
            next_look, why = now + 1, self._obstacle(pod)
            since = now if why.reason == "Pulling" else since
            has_ended = pod is not None and pod["status"].get("phase") in ENDED
            if has_ended or now - since > (FAULT_SECONDS if why.reason in FAULTS else START_SECONDS):
                fix = "; --image names another image" if has_ended or why.reason in FAULTS else ""
                raise UsageError(
                    f"the pod for claim {self._claim} does not start: {why.reason}: {why.message}{fix}"
                )
            if why != said:
                say(f"waiting for a pod on claim {self._claim}: {(said := why).message}")
        return str(pod["metadata"]["name"])

    def _obstacle(self, pod: Json | None) -> PodIssue:
        issue = Pod.of(pod).issue if pod else None
        if issue and "PersistentVolumeClaim" not in issue.message:
            return issue
        job = self._client.get(kinds.JOB, self._name)
        if job["spec"].get("suspend"):
            return PodIssue("Suspended", f"a queue has not admitted Job {self._name} yet")
        about = self._client.get(kinds.PVC, self._claim) if issue else pod or job
        events = self._client.items(
            kinds.EVENT, fieldSelector=f"involvedObject.uid={about['metadata']['uid']}"
        )
        last = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        if last:
            return PodIssue(last.get("reason", ""), last.get("message", ""))
        return issue or PodIssue("Pending", "it has not started yet")

    def _pods(self) -> list[Json]:
        return self._client.items(kinds.POD, labelSelector=self._selector)

    def _renew(self) -> None:
        while not self._has_ended.wait(RENEWAL_SECONDS):
            seconds = int(time.monotonic() - self._began) + LEASE_SECONDS
            with suppress(UsageError):
                self._client.patch(kinds.JOB, self._name, {"spec": {"activeDeadlineSeconds": seconds}})


def _trainer_in(pod: Json, claim: str) -> tuple[str, str] | None:
    """The pod's name and its container's, if it is a run's that is running with that claim at /runs."""
    own = {"spec": {"volumes": [each for each in pod["spec"]["volumes"] if each["name"] == STORAGE_VOLUME]}}
    if not (is_training(pod) and mounts_claim(own, claim)):
        return None
    for container in pod["spec"]["containers"]:
        if any(mount["mountPath"] == STORAGE_MOUNT for mount in items_at(container, "volumeMounts")):
            return pod["metadata"]["name"], container["name"]
    return None


def is_training(pod: Json) -> bool:
    found = Pod.of(pod)
    return bool(found.recipe_uid and found.running_since and not found.is_deleting)
