"""Follows one generation, from its `Start` until every agent has sent its `Done` or is lost."""

from collections.abc import Iterable

from kubetron.report import Fault
from kubetron_trainer.launcher.leader.rendezvous import JoinedAgent
from kubetron_trainer.launcher.leader.stall_detector import StallDetector, diagnose_stall
from kubetron_trainer.launcher.protocol import Abort, Done, Liveness, ToAgent
from kubetron_trainer.launcher.root_cause import root_cause


class Generation:
    """One start of all workers, as the leader sees it. The first fault or a stall aborts it."""

    def __init__(self, agents: Iterable[JoinedAgent]) -> None:
        self.agents = set(agents)
        self.is_interrupted = False
        """Whether its workers have been told to stop, because a pod is leaving or the run has timed out."""
        self._running = set(self.agents)
        self._stall_detector = StallDetector(self.agents)
        self._results: list[Done] = []
        self._is_aborted = self._is_cancelled = False

    @property
    def is_over(self) -> bool:
        return not self._running

    @property
    def has_finished(self) -> bool:
        """Whether training is complete."""
        return all(result.finished for result in self._results)

    def failure(self) -> Done | None:
        """The root cause among its faults, if it had any."""
        if self._is_cancelled:
            return None
        stall = diagnose_stall([stack for result in self._results for stack in result.stacks])
        results = [stall, *self._results] if stall else self._results
        return root_cause(results, is_interrupted=self.is_interrupted)

    def broadcast(self, message: ToAgent) -> None:
        """Sends to every agent that is not done."""
        for agent in self._running:
            agent.send(message)

    def record_result(self, agent: JoinedAgent, result: Done) -> None:
        if agent not in self._running:
            return
        self._running.remove(agent)
        self._stall_detector.record_done(agent)
        self._results.append(result)
        if result.fault:
            self._abort(Abort())

    def record_lost(self, agent: JoinedAgent, fault: Fault) -> None:
        if agent in self._running:
            self.record_result(agent, Done(fault=fault))
        elif self._is_aborted:  # its workers went first
            self._results.append(Done(fault=fault))

    def record_liveness(self, agent: JoinedAgent, liveness: Liveness) -> None:
        if agent in self._running:
            self._stall_detector.record_liveness(agent, liveness)

    def abort_if_stalled(self) -> None:
        if self._running and self._stall_detector.is_stalled:
            self._abort(Abort(dump_stacks=True))

    def cancel(self) -> None:
        """Aborts with nothing wrong, so whatever the workers raise as they die is no fault."""
        self._is_cancelled |= not self._is_aborted
        self._abort(Abort())

    def _abort(self, message: Abort) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self.broadcast(message)
