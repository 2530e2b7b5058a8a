"""Runs the operator, in a pod or against the current kubeconfig."""

import asyncio
import logging
import os

from kubetron.controller.election import DeposedError
from kubetron.controller.monitoring.logs import configure_logging
from kubetron.controller.replica import operate
from kubetron.controller.settings import parse_settings

logger = logging.getLogger(__name__)


def main() -> None:
    settings = parse_settings()
    configure_logging(settings.log_format, settings.log_level)
    try:
        asyncio.run(operate(settings))
    except* DeposedError:
        logger.warning("Another replica has taken the lease; this one starts again")
        os._exit(1)  # a normal exit would wait for calls that hang


if __name__ == "__main__":
    main()
