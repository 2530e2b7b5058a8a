"""The leader's state machine: it admits agents, opens a generation when all have joined, and closes it."""

import time

from kubetron.report import Activity, Cause, Fault, Report
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.copying import LeaderCopy
from kubetron_trainer.launcher.leader.failure_policy import FailurePolicy, Finish, Restart
from kubetron_trainer.launcher.leader.fenced_writer import FencedWriter
from kubetron_trainer.launcher.leader.generation import Generation
from kubetron_trainer.launcher.leader.rendezvous import JoinedAgent, JoinedAgents, Rendezvous
from kubetron_trainer.launcher.leader.run_tracker import RunTracker, silence_fault
from kubetron_trainer.launcher.protocol import (
    Dismiss,
    Done,
    Join,
    Leaving,
    Liveness,
    Rejoin,
    Start,
    Stop,
    ToLeader,
    WorkerUpdate,
)
from kubetron_trainer.launcher.stale_pods import dismiss_as_replaced
from kubetron_trainer.ports import free_port
from kubetron_trainer.storage.fence import SupersededError

WITH_STEPS_TO_SAVE = (Activity.TRAINING, Activity.EVALUATING, Activity.SAVING)


class Leader:
    """The one place where the run's decisions are made. It knows nothing of the network.

    Its methods wait for the volume, so all but `report` run on one thread beside the event loop.
    """

    def __init__(self, config: LauncherConfig) -> None:
        self.is_superseded = False
        self._config = config
        self._writer, self._participants = FencedWriter(config.run_dir, config.identity), JoinedAgents()
        self._rendezvous = Rendezvous(config, self._writer, self._participants)
        self.copy = LeaderCopy(config, self._writer)
        self.tracker = RunTracker(config, self._writer, self.copy)
        self._policy = FailurePolicy(config, self._writer, self.tracker)
        self._generation: Generation | None = None
        self._timeout: Fault | None = None
        self._finish: Finish | None = None  # the outcome, while it waits for the copy
        self._opens_at = 0.0

    @property
    def report(self) -> Report:
        participants = self._participants
        joined = len(participants.connected if self._generation else participants.ready)
        return self.tracker.report.model_copy(update={"joined": joined, "absent": participants.absent})

    def start(self) -> None:
        """Takes over from any earlier leader. The folder must be this run's by now."""
        self._writer.claim_first()
        self._rendezvous.announce_leader()
        self.tracker.load()
        self.copy.start()
        self._advance()

    def tick(self) -> None:
        """Checks that no other leader has taken over, and acts on what depends on time alone."""
        try:
            if self._writer.generation and not self._rendezvous.is_closed:
                self._writer.ensure_newest()
        except SupersededError as error:
            self._step_down(error)
        self._advance()

    def on_message(self, agent: JoinedAgent, message: ToLeader) -> None:
        generation = self._generation
        if isinstance(message, Join):
            agent.join = message
            self._admit(agent)
        elif self._rendezvous.is_closed or agent not in self._participants:
            return
        elif isinstance(message, Leaving):
            self._on_leaving(agent)
        elif generation and agent in generation.agents:
            match message:
                case WorkerUpdate():
                    self.tracker.record_update(message)
                case Liveness():
                    generation.record_liveness(agent, message)
                case Done():
                    generation.record_result(agent, message)
        self._advance()

    def on_disconnect(self, agent: JoinedAgent, last_heard: float, *, fell_silent: bool) -> None:
        if self._rendezvous.is_closed or agent not in self._participants:
            return
        self._participants.remove(agent, last_heard)
        if self._generation and agent in self._generation.agents:
            index, node = agent.join.index, agent.join.node
            pod_lost = Fault(cause=Cause.POD_LOST, message=f"pod {index} was lost", node=node)
            self._generation.record_lost(agent, silence_fault(index, node) if fell_silent else pod_lost)
        self._advance()

    def on_timeout(self, fault: Fault) -> None:
        """Has the workers save, and then fails the run."""
        self._timeout = fault
        if self._finish:
            self.copy.finish()
        if self._generation:
            self._interrupt(self._generation)
            self._generation.broadcast(Stop())
        self._advance()

    def end_run(self, failure: Fault | None) -> None:
        """Stores the outcome and sends it to every agent. With no failure, the run has succeeded."""
        try:
            self._rendezvous.close(self.tracker.end_run(failure))
        except SupersededError as error:
            self._step_down(error)

    def shut_down(self) -> None:
        """Sends the agents to look for the next leader, unless the run has ended."""
        if not self._rendezvous.is_closed:
            self._rendezvous.close(Dismiss(reason="pod 0 is leaving", is_final=False))

    def _admit(self, agent: JoinedAgent) -> None:
        join, holder = agent.join, self._participants.connected.get(agent.join.index)
        if holder and holder is not agent and not self._rendezvous.refusal(join):
            holder.send(dismiss_as_replaced(join.index))
            self.on_disconnect(holder, time.monotonic(), fell_silent=join.leader_fell_silent)
        if refusal := self._rendezvous.refusal(join):  # asked again: losing the holder may have ended the run
            agent.send(refusal)
        else:
            self._participants.add(agent)

    def _on_leaving(self, agent: JoinedAgent) -> None:
        agent.is_leaving, self._opens_at = True, 0
        self.tracker.record_leaving(agent.join)
        if self._finish:
            self.copy.finish()
        elif self._generation and agent in self._generation.agents:
            self._interrupt(self._generation)
        else:
            self._participants.remove(agent, time.monotonic())
            agent.send(Dismiss(reason="leaving", is_final=True))

    def _interrupt(self, generation: Generation) -> None:
        """Lets the generation save, if it has steps to save, and otherwise cancels it."""
        generation.is_interrupted = True
        if self.tracker.activity not in WITH_STEPS_TO_SAVE:
            generation.cancel()

    def _advance(self) -> None:
        """Makes the transition that is due, if any. It follows every event."""
        if self._rendezvous.is_closed or not self._writer.generation:
            return
        if self._finish:
            if not self.copy.is_busy:
                self.end_run(self._finish.failure)
        elif self._generation:
            self._generation.abort_if_stalled()
            if self._generation.is_over:
                self._close_generation(self._generation)
        elif self._timeout:
            self.end_run(self._timeout)
        elif len(self._participants.ready) == self._config.agent_count and time.monotonic() >= self._opens_at:
            self._open_generation()

    def _open_generation(self) -> None:
        self._generation = generation = Generation(self._participants.ready)
        self._participants.ready.clear()
        joins = [agent.join for agent in generation.agents]
        self._rendezvous.record_pods(joins)
        self.tracker.record_start(joins)
        generation.broadcast(Start(generation=self._writer.generation, store_port=free_port()))

    def _close_generation(self, generation: Generation) -> None:
        try:
            decision = self._policy.restart_or_finish(generation, self._timeout)
        except SupersededError as error:
            self._step_down(error)
            return
        match decision:
            case Finish(failure):
                self._finish = decision
                self.copy.finish(has_succeeded=failure is None)
                self._advance()
            case Restart(fault):
                self._restart(generation, fault)

    def _restart(self, generation: Generation, fault: Fault | None) -> None:
        self._generation = None
        for agent in generation.agents:
            agent.send(Rejoin())
        self.tracker.record_restart(fault)
        if fault:
            self._opens_at = time.monotonic() + self._policy.restart_delay(fault)

    def _step_down(self, error: SupersededError) -> None:
        self.is_superseded = True
        self._rendezvous.close(Dismiss(reason=str(error), is_final=False))
