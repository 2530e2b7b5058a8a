"""Runs the operator, in a pod or against the current kubeconfig."""

import asyncio
import gc
import logging
import os

from kubetron.controller.kube.leader_election import LeaseLostError
from kubetron.controller.logs import configure_logging
from kubetron.controller.manager import operate
from kubetron.controller.settings import parse_settings

YOUNG_OBJECTS = 100_000  # at the default of 700, parsing a list of pods keeps the collector busy

logger = logging.getLogger(__name__)


def main() -> None:
    settings = parse_settings()
    configure_logging(settings.log_format, settings.log_level)
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        asyncio.run(operate(settings))
    except* LeaseLostError:
        logger.warning("Another replica has taken the lease; this one starts again")
        os._exit(1)  # a normal exit would wait for calls that hang


if __name__ == "__main__":
    main()
