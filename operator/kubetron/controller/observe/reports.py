"""Asks a run's launchers for their reports, so that trainer pods need no API token."""

import asyncio
import time
from collections.abc import Sequence

import aiohttp
from pydantic import ValidationError
from yarl import URL

from kubetron.objects.pod import Pod
from kubetron.report import LEADER_PORT, REPORT_PATH, Report
from kubetron.stages import StageReport

TIMEOUT = aiohttp.ClientTimeout(total=2)
MAX_REPORT_BYTES = 2**16  # the answer comes from a user's image
FRESH_SECONDS = 1  # a burst of pod events is not a burst of requests
USABLE_SECONDS = 45  # a few missed answers change nothing


class ReportClient:
    """An HTTP client for the launchers' reports, which remembers each leader's last."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._last: dict[str, tuple[float, Report]] = {}

    async def poll(self, pods: Sequence[Pod]) -> tuple[Report | None, Report | None]:
        """The leader's report, and that of a follower which has lost the leader."""
        leader = max((pod for pod in pods if pod.index == 0), key=lambda pod: pod.created, default=None)
        if not (leader and leader.running_since):
            return None, None
        received_at, earlier = self._last.get(leader.uid, (float("-inf"), None))
        age = time.monotonic() - received_at
        report = earlier if age < FRESH_SECONDS else await self.ask(leader, Report)
        if report and report is not earlier:
            self._last[leader.uid] = time.monotonic(), report
        if report and len(report.absent) < 2:
            return report, None
        follower = await self._ask_followers(pods)
        return report or (earlier if age < USABLE_SECONDS and not follower else None), follower

    def forget(self, pod: Pod) -> None:
        self._last.pop(pod.uid, None)

    async def _ask_followers(self, pods: Sequence[Pod]) -> Report | None:
        """Asks the first and the last, since the first may have gone down with the leader's rack."""
        followers = sorted(
            (pod for pod in pods if pod.index > 0 and pod.running_since), key=lambda pod: pod.index
        )
        answers = await asyncio.gather(*(self.ask(pod, Report) for pod in followers[:1] + followers[1:][-1:]))
        return next((report for report in answers if report and report.absent), None)

    async def ask[R: (Report, StageReport)](self, pod: Pod, kind: type[R]) -> R | None:
        if not pod.address:
            return None
        url = URL.build(scheme="http", host=pod.address, port=LEADER_PORT, path=REPORT_PATH)
        try:
            async with self._session.get(url, timeout=TIMEOUT, allow_redirects=False) as response:
                if not 0 < (response.content_length or 0) <= MAX_REPORT_BYTES:
                    return None
                return kind.model_validate_json(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError):
            return None
