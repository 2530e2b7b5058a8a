"""The rendezvous: which agents have joined the leader, which are missing, and which are refused."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nsmallest

from kubetron.report import MAX_LISTED, Absence
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.fenced_writer import FencedWriter
from kubetron_trainer.launcher.protocol import Dismiss, End, Join, ToAgent, absence
from kubetron_trainer.launcher.stale_pods import Roster, dismiss_as_replaced


@dataclass(eq=False)
class JoinedAgent:
    """An agent as the leader knows it: one connection, with the latest `Join` that came over it."""

    send: Callable[[ToAgent], None]
    join: Join
    is_leaving: bool = False


class JoinedAgents:
    """The agents that are connected, those of them that are ready for a generation, and the absent ones."""

    def __init__(self) -> None:
        self.connected: dict[int, JoinedAgent] = {}
        self.ready: set[JoinedAgent] = set()
        self._last_heard: dict[int, float] = {}
        self._expected: set[int] = set()
        self._expected_since = self._expected_by = 0.0

    def __contains__(self, agent: JoinedAgent) -> bool:
        return self.connected.get(agent.join.index) is agent

    @property
    def absent(self) -> list[Absence]:
        """The pods that went without notice, the longest absent first. Any thread may ask."""
        late = self._expected.copy() if time.monotonic() > self._expected_by else ()
        missing = dict.fromkeys(late, self._expected_since) | self._last_heard.copy()
        longest = nsmallest(MAX_LISTED, ((heard, index) for index, heard in missing.items()))
        return [absence(index, heard) for heard, index in longest]

    def expect(self, indexes: Iterable[int], seconds: float) -> None:
        """Counts these agents, the previous leader's, as absent if they have not joined in that time."""
        self._expected_since, self._expected_by = time.monotonic(), time.monotonic() + seconds
        self._expected = set(indexes) - self.connected.keys()

    def add(self, agent: JoinedAgent) -> None:
        self.connected[agent.join.index] = agent
        self.ready.add(agent)
        self._expected.discard(agent.join.index)
        self._last_heard.pop(agent.join.index, None)

    def remove(self, agent: JoinedAgent, last_heard: float) -> None:
        del self.connected[agent.join.index]
        self.ready.discard(agent)
        if not agent.is_leaving:
            self._last_heard[agent.join.index] = last_heard


class Rendezvous:
    """The rules for joining, and the roster that they rest on. Once closed, it admits no agent."""

    def __init__(self, config: LauncherConfig, writer: FencedWriter, participants: JoinedAgents) -> None:
        self._config, self._writer, self._participants = config, writer, participants
        self._roster = Roster()
        self._last_message: End | Dismiss | None = None

    @property
    def is_closed(self) -> bool:
        return self._last_message is not None

    def announce_leader(self) -> None:
        """Puts this leader's pod and address in the roster, and expects the agents that it lists."""
        config, before = self._config, Roster.load(self._config.run_dir)
        if before.identity == config.identity:
            followers = (index for index in before.pods if 0 < index < config.agent_count)
            self._participants.expect(followers, config.keep_alive_timeout)
        self._store(before.with_leader(config.identity, config.pod_uid, config.address))

    def record_pods(self, joins: list[Join]) -> None:
        """Puts a generation's pods in the roster, which marks those before them as replaced."""
        self._store(self._roster.with_pods({join.index: join.pod_uid for join in joins}))

    def refusal(self, join: Join) -> End | Dismiss | None:
        """The reply to an agent that may not join, or None if it may."""
        if join.identity != self._config.identity or not 0 <= join.index < self._config.agent_count:
            return Dismiss(reason="that pod 0 is of another run or edit", is_final=False)
        if self._last_message:
            return _addressed_to(join, self._last_message)
        holder = self._participants.connected.get(join.index)
        is_older = holder and holder.join.started > join.started
        if self._roster.is_replaced(join.index, join.pod_uid) or is_older:
            return dismiss_as_replaced(join.index)
        return None

    def close(self, message: End | Dismiss) -> None:
        """Sends that to every agent, and to any that joins later."""
        self._last_message = message
        for agent in self._participants.connected.values():
            agent.send(_addressed_to(agent.join, message))

    def _store(self, roster: Roster) -> None:
        if not self._config.is_standalone and roster != self._roster:
            self._roster = roster
            self._writer.try_write(roster.store)


def _addressed_to(join: Join, message: End | Dismiss) -> End | Dismiss:
    """Makes a dismissal final for the leader's own agent, which has no other leader to look for."""
    is_own = isinstance(message, Dismiss) and join.index == 0
    return message.model_copy(update={"is_final": True}) if is_own else message
