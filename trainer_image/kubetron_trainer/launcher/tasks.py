"""Background tasks that cannot fail unnoticed."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any

logger = logging.getLogger(__name__)


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """If it raises, the launcher exits: otherwise heartbeats would go on, and the gang would wait."""
    task = asyncio.create_task(work)
    task.add_done_callback(_exit_if_failed)
    return task


def _exit_if_failed(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.critical("the launcher has failed", exc_info=error)
        os._exit(1)  # the workers see their pipes close, and end themselves
