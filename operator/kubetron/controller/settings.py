"""The operator's flags. The chart sets them from its values."""

import argparse
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from kubetron.controller import logs
from kubetron.manifests.render import ANY_ADDRESS

PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    """The operator's flags, parsed."""

    health: str
    namespace: str | None
    """The operator's own. Without one it runs alone: no lease, no webhook and no network policies."""
    identity: str
    watch: list[str]
    webhook_port: int
    network_policies: bool
    log_format: str
    log_level: str
    progress_seconds: int = PROGRESS_SECONDS
    protect: Sequence[str] = ()
    host_network: bool = False

    @property
    def polled_from(self) -> str | None:
        """The namespace that each run's NetworkPolicy lets in; None for no policies."""
        if not self.network_policies:
            return None
        return ANY_ADDRESS if self.host_network else self.namespace

    def watches(self, namespace: str) -> bool:
        return namespace in self.watch if self.watch else namespace not in self.protect


def parse_settings() -> Settings:
    parser = argparse.ArgumentParser(prog="python -m kubetron.controller", description="Runs the operator.")
    add = parser.add_argument
    add(
        "--health",
        default="http://0.0.0.0:8080/healthz",
        help="where probes and scrapes ask; 0.0.0.0 is every address, IPv6 too; '' is off",
    )
    add("--namespace", help="the chart's; without it there is no lease and no webhook, so run only one")
    add(
        "--identity", default=f"{socket.gethostname()}-{os.getpid()}", help="this replica's name in the lease"
    )
    add("--watch", action="append", default=[], metavar="NAMESPACE", help="repeat it; the default is all")
    add("--protect", action="append", default=[], metavar="NAMESPACE", help="left out of all; repeat it")
    add("--webhook-port", type=int, default=0, help="the default is no webhook")
    add("--network-policies", action="store_true", help="make one for each run")
    add("--host-network", action="store_true", help="its pod has the node's address, which no policy selects")
    add("--log-format", choices=logs.STYLES, default="json")
    add("--log-level", choices=logs.LEVELS, default="info")
    add("--progress-seconds", type=int, default=PROGRESS_SECONDS, help="between writes of a run's progress")
    return Settings(**vars(parser.parse_args()))
