"""Asks a run's leading launcher for its report, so that trainer pods need no API token."""

import time

import aiohttp
from pydantic import ValidationError
from yarl import URL

from kubetron.controller.records import Pod
from kubetron.report import LEADER_PORT, REPORT_PATH, Report

TIMEOUT = aiohttp.ClientTimeout(total=3)
MAX_REPORT_BYTES = 2**16  # the answer comes from a user's image
FRESH_SECONDS = 1  # a burst of pod events is not a burst of requests
USABLE_SECONDS = 45  # a few missed answers are not news


class Leaders:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._heard: dict[str, tuple[float, Report]] = {}

    async def report(self, pod: Pod) -> Report | None:
        if not (pod.running_since and pod.address):
            return None
        now = time.monotonic()
        heard = self._heard.get(pod.uid)
        if heard and now - heard[0] < FRESH_SECONDS:
            return heard[1]
        if report := await self._ask(pod.address):
            self._heard[pod.uid] = now, report
            return report
        return heard[1] if heard and now - heard[0] < USABLE_SECONDS else None

    def forget(self, pod: Pod) -> None:
        self._heard.pop(pod.uid, None)

    async def _ask(self, address: str) -> Report | None:
        url = URL.build(scheme="http", host=address, port=LEADER_PORT, path=REPORT_PATH)
        try:
            async with self._session.get(url, timeout=TIMEOUT, allow_redirects=False) as response:
                if not 0 < (response.content_length or 0) <= MAX_REPORT_BYTES:
                    return None
                return Report.model_validate_json(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError):
            return None
