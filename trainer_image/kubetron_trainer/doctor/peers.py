"""Keeps the pods in step over the network, since the volume and NCCL are what is being checked.

Each pod has one connection to the first. Only JSON passes, so a stranger could at worst spoil a report.
"""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kubetron.measurements import STAGE_SECONDS
from kubetron.report import LEADER_PORT
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.open_files import allow_many_open_files

PEERS_PORT = LEADER_PORT + 1
FAILURE = "failure"
GREETING_SECONDS = 5
ANSWER_SECONDS = STAGE_SECONDS + 30  # a peer first waits out its own limit


class StageError(Exception):
    """A stage cannot end, and so no later one can begin. The message names the node."""


class PeerLink:
    """A connection to another pod, which carries a JSON value on each line."""

    def __init__(self, connection: socket.socket, node: str) -> None:
        self.connection, self.node = connection, node
        self._lines = connection.makefile("rb")

    def send(self, value: Any) -> None:
        with suppress(OSError):  # the next `receive` finds out
            self.connection.sendall(json.dumps(value).encode() + b"\n")

    def receive(self, seconds: float | None) -> Any:
        self.connection.settimeout(seconds)
        try:
            value = json.loads(self._lines.readline())
        except TimeoutError:
            raise StageError(f"the pod on {self.node} has not answered in {seconds:g} s") from None
        except (OSError, ValueError):
            raise StageError(f"the pod on {self.node} has gone") from None
        if isinstance(value, dict) and FAILURE in value:
            raise StageError(value[FAILURE])
        return value


class Peers:
    """This pod's part among the doctor's pods. Making one waits until all have joined."""

    def __init__(self, config: LauncherConfig, on_join: Callable[[list[str]], None]) -> None:
        self.index, self.count = config.index, config.agent_count
        self._links = _accept_all(config, on_join) if self.index == 0 else [_connect(config)]
        self.nodes: list[str] = self.exchange(config.node)

    def exchange(self, mine: Any = None) -> list[Any]:
        """Waits for all pods, and returns what each has given, by index."""
        if self.index != 0:
            self._links[0].send(mine)
            return list(self._links[0].receive(None))  # the first pod keeps the time
        values = [mine, *(link.receive(ANSWER_SECONDS) for link in self._links)]
        for link in self._links:
            link.send(values)
        return values

    def give_up(self, why: str) -> None:
        """Makes the others' next exchange raise that error."""
        for link in self._links:
            link.send({FAILURE: why})


def _accept_all(config: LauncherConfig, on_join: Callable[[list[str]], None]) -> list[PeerLink]:
    links: dict[int, PeerLink] = {}
    on_join([config.node])
    if config.agent_count == 1:
        return []
    allow_many_open_files()
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    with socket.create_server(("", PEERS_PORT), family=family, dualstack_ipv6=is_dual) as server:
        while len(links) < config.agent_count - 1:
            link = PeerLink(server.accept()[0], "")
            with suppress(StageError):
                match link.receive(GREETING_SECONDS):
                    case [config.identity.uid, int(index), str(node)]:
                        link.node, links[index] = node, link
                        on_join([config.node, *(each.node for each in links.values())])
    return [links[index] for index in sorted(links)]


def _connect(config: LauncherConfig) -> PeerLink:
    """Tries for as long as the pod lives, since the command decides how long the others may take."""
    while True:
        try:
            connection = socket.create_connection((config.leader_host, PEERS_PORT), GREETING_SECONDS)
        except OSError:
            time.sleep(0.25)
        else:
            link = PeerLink(connection, config.leader_host)
            link.send([config.identity.uid, config.index, config.node])
            return link
