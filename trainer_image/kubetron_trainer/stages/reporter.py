"""Keeps a stage's report and its log up to date, and decides how many pods its work deserves."""

import time
from math import ceil

from kubetron.report import Activity
from kubetron.stages import MAX_PODS, StageOutcome, StageReport
from kubetron_trainer.contract import Exported, TaskLoad, WorkerEvent

SECONDS_FOR_A_POD = 30  # with less to do, one takes about as long to start
LINE_SECONDS = 30
MAX_WARNINGS = 32
_DOING = {
    Activity.LOADING: "reading the files for their digests",
    Activity.PREPARING_DATA: "tokenizing",
    Activity.SAVING: "joining the parts",
    Activity.EXPORTING: "writing the weights",
}


class EarlyEnd(BaseException):
    """Ends a pod that has no fault, from the middle of the work."""

    def __init__(self, outcome: StageOutcome, summary: str) -> None:
        super().__init__(summary)
        self.outcome = outcome


class StageReporter:
    """The `LauncherChannel` and the `StageListener` of a stage's pod."""

    stop_requested = False

    def __init__(self, report: StageReport, *, workers: int, is_first: bool, may_ask_for_pods: bool) -> None:
        self.report, self.workers, self.is_first = report, workers, is_first
        self._may_ask_for_pods = may_ask_for_pods and is_first
        self._activity = self._tasks = report.activity
        self._last_line = time.monotonic()

    def update(self, **fields: object) -> None:
        self.report = self.report.model_copy(update=fields)

    def begin(self, activity: Activity) -> None:
        self._activity = self._tasks = activity
        self.update(activity=activity, done_bytes=0, total_bytes=0)

    def send(self, event: WorkerEvent) -> None:
        if isinstance(event, Activity):
            self.begin(event)
        elif isinstance(event, Exported):
            self.update(export=str(event.folder))

    def warn(self, message: str) -> None:
        message = message.encode(errors="backslashreplace").decode()
        if self.is_first and message not in self.report.warnings:
            print(f"kubetron: warning: {message}", flush=True)
            self.update(warnings=[*self.report.warnings, message][:MAX_WARNINGS])

    def report_wait(self, reason: str | None) -> None:
        """Says that a download waits for its hub or store, or with None that it goes on."""
        self.update(activity=Activity.WAITING_TO_DOWNLOAD if reason else self._activity)

    def before_tasks(self, activity: Activity, load: TaskLoad) -> None:
        pods = ceil(min(load.seconds / SECONDS_FOR_A_POD, load.most_processes) / self.workers)
        if pods > 1 and activity is Activity.LOADING:  # tokenizing them will take twenty times as long
            pods = MAX_PODS
        self.update(pods=max(self.report.pods, min(pods, MAX_PODS)))
        if self._may_ask_for_pods and self.report.pods > 1:
            raise EarlyEnd(StageOutcome.NEEDS_PODS, f"the data is large enough for {self.report.pods} pods")
        self._tasks = activity
        print(f"kubetron: {_DOING[activity]}", flush=True)

    def on_progress(self, done_bytes: int, total_bytes: int) -> None:
        if self._tasks is self._activity:  # so that the passes before and after do not set it back
            self.update(done_bytes=done_bytes, total_bytes=total_bytes)
        if total_bytes and time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            share = f"{done_bytes / total_bytes:.0%} of {total_bytes / 1e6:,.0f} MB"
            print(f"kubetron: {_DOING[self._tasks]}: {share}", flush=True)

    def after_tokenizing(self) -> None:
        if not self.is_first:
            raise EarlyEnd(StageOutcome.SUCCEEDED, "all is tokenized, and the first pod does the rest")
