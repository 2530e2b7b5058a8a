"""Prints a pod's log, and follows it through dropped connections and replaced pods."""

import re
import sys
import time
from dataclasses import replace

from kubetron.cli.cluster import ranks, runs
from kubetron.cli.cluster.facts import reasons
from kubetron.cli.cluster.server import RETRY_SECONDS, NotFoundError, Server, UnreachableError
from kubetron.cli.cluster.view import printable
from kubetron.cli.errors import UsageError
from kubetron.manifests.kinds import POD
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource

STAMPED = re.compile(rb"(?P<time>\d{4}-\d\d-\d\dT\S+) (?P<text>.*)")
WHAT_IS_KEPT = "; the run's folder has metrics.jsonl, and any traceback in generations/"


class Log:
    """That of one pod index. Only the log goes to standard output."""

    def __init__(self, server: Server, run: RecipeResource, rank: int | None, tail: int | None) -> None:
        self._server, self._run, self._tail = server, run, tail
        self._choice = ranks.choose(server, run, rank)
        self._pod_uid: str | None = None
        self._printed_until = b""
        self._notice = ""

    def print_so_far(self) -> None:
        if not (pod := ranks.pod_of(self._server, self._run, self._choice)):
            raise UsageError(self._absence())
        self._copy(pod)

    def follow(self) -> None:
        """Until the run is over."""
        while True:
            try:
                self._run = runs.refresh(self._server, self._run)
                self._catch_up()
                if runs.is_over(self._run):
                    return
            except NotFoundError:  # the pod went between the list and the read
                pass
            except UnreachableError as error:
                if runs.is_over(self._run):
                    raise
                self._tell(f"still trying: {error}")
            time.sleep(RETRY_SECONDS)

    def _catch_up(self) -> None:
        pod = ranks.pod_of(self._server, self._run, self._choice)
        self._choice = replace(self._choice, failed_at=None)  # next, whichever pod has taken its place
        if pod:
            self._copy(pod, follow="true")
        elif self._pod_uid is None and runs.is_over(self._run):
            raise UsageError(self._absence())
        elif not runs.is_over(self._run):
            self._tell(f"waiting for the pod of {self._choice.why}")

    def _copy(self, pod: Pod, **query: str) -> None:
        if pod.uid != self._pod_uid:
            self._tell(f"{self._choice.why}: pod {pod.name} on {pod.node}")
            self._tail = None if self._pod_uid else self._tail  # a replacement's log is all new
            self._pod_uid, self._printed_until = pod.uid, b""
        if seen := self._printed_until:
            query["sinceTime"] = seen.decode()
        elif self._tail is not None:
            query["tailLines"] = str(self._tail)
        container = ranks.container_of(self._run)
        for line in self._server.lines(
            POD, f"/{pod.name}/log", container=container, timestamps="true", **query
        ):
            if not (stamped := STAMPED.fullmatch(line)):  # the kubelet's own complaint
                self._tell(line.decode(errors="replace"))
            elif stamped["time"] > seen:  # sinceTime counts in whole seconds, so some lines come again
                sys.stdout.buffer.write(stamped["text"] + b"\n")
                sys.stdout.buffer.flush()
                self._printed_until = max(self._printed_until, stamped["time"])

    def _absence(self) -> str:
        status, (_, message) = self._run.status, next(reasons(self._run))
        absence = f"no pod has a log of {self._choice.why}" + (WHAT_IS_KEPT if status.progress else "")
        return printable(f"{absence}\n{self._run.owner.name} is {status.phase}: {message}")

    def _tell(self, notice: str) -> None:
        if notice != self._notice:
            print(printable(f"kubetron: {notice}"), file=sys.stderr, flush=True)
        self._notice = notice
