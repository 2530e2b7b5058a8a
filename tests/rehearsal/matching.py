"""Whether the collectives that ranks have recorded fit together, as NCCL would need them to.

Ranks of one pipeline stage must make the same calls in the same order. That leaves the calls between stages,
for which one pipeline is played through, with no buffering:

- A collective holds its rank until every member has come, even an asynchronous one. So two groups that
  are used in opposite orders are a deadlock, as they may be on a GPU.
- A communicator does its sends and receives in order, one batch at a time. A rank goes on until it waits.
- The first use of a communicator holds its rank until every member has come, since NCCL sets it up then.
"""

from collections import defaultdict, deque
from itertools import zip_longest
from typing import NamedTuple


class MismatchError(AssertionError):
    """On GPUs, the run would hang or exchange the wrong values."""


class Group(NamedTuple):
    """A process group, as every rank of a stage sees its own."""

    name: str
    size: int
    stages: tuple[int, ...]


class Collective(NamedTuple):
    group: Group
    operation: str
    arguments: tuple
    """The elements and the type of each tensor, and any reduction or root."""


class Transfer(NamedTuple):
    """A send or a receive, from one stage to another."""

    source: int
    destination: int
    shape: tuple[int, ...]
    dtype: str


class Exchange(NamedTuple):
    """A batch of transfers, or a single one, which torch gives a communicator of its two ranks alone."""

    group: Group
    transfers: tuple[Transfer, ...]
    is_batch: bool

    @property
    def communicator(self):
        source, destination, *_ = self.transfers[0]
        pair = Group(f"a pair in {self.group.name}", 2, tuple(sorted((source, destination))))
        return self.group if self.is_batch else pair


class Wait(NamedTuple):
    exchange: int
    """Its number among the rank's exchanges."""


class Trace(NamedTuple):
    """The calls of one rank, in order."""

    rank: int
    stage: int
    calls: list


def communicators(trace):
    """Those for which NCCL would take buffers. A group that is never used has none, nor has a lone rank."""
    used = {_communicator(call) for call in trace.calls if not isinstance(call, Wait)}
    return {group for group in used if group.size > 1}


def match(traces):
    """Raises MismatchError unless the traces, of which each stage has one or more, can run to their ends."""
    pipeline = {}
    for trace in traces:
        first = pipeline.setdefault(trace.stage, trace)
        for number, (ours, theirs) in enumerate(zip_longest(first.calls, trace.calls)):
            if ours != theirs:
                raise MismatchError(
                    f"call {number} is {ours} on rank {first.rank}, and {theirs} on rank {trace.rank}"
                )
    _Pipeline(pipeline).play()


def _communicator(call):
    return call.communicator if isinstance(call, Exchange) else call.group


class _Pipeline:
    def __init__(self, traces):
        self._traces = traces
        self._arrivals = defaultdict(dict)
        """The stages that have come to each meeting, with their calls."""
        self._queues = defaultdict(deque)
        """For a stage and a communicator, the transfers that are left of each exchange."""

    def play(self):
        running = {stage: self._run(trace) for stage, trace in self._traces.items()}
        held = {}
        while running:
            has_moved = False
            for stage, steps in list(running.items()):
                while stage not in held or held[stage][1]():
                    has_moved = True
                    held[stage] = next(steps, None)
                    if held[stage] is None:
                        del running[stage]
                        break
            if not has_moved:
                where = (f"rank {self._traces[stage].rank} in {held[stage][0]}" for stage in running)
                raise MismatchError("a deadlock:\n" + "\n".join(where))
        for (stage, _), queue in self._queues.items():
            if queue:
                raise MismatchError(f"nothing answers {queue[0]} of rank {self._traces[stage].rank}")

    def _run(self, trace):
        """Yields each call that may hold the rank, with a function that says whether it is over."""
        uses, exchanges = defaultdict(int), []
        for call in trace.calls:
            if isinstance(call, Wait):
                exchange, left = exchanges[call.exchange]
                yield exchange, lambda left=left: not left
                continue
            communicator = _communicator(call)
            if isinstance(call, Collective):
                uses[communicator] += 1
                yield call, self._meet(trace.stage, communicator, uses[communicator], call)
                continue
            if communicator not in uses:
                yield call, self._meet(trace.stage, communicator, uses[communicator], "its set-up")
            exchanges.append((call, list(call.transfers)))
            self._queues[trace.stage, communicator].append(exchanges[-1][1])
            self._transfer(communicator)

    def _meet(self, stage, group, number, call):
        arrivals = self._arrivals[group, number]
        for other, theirs in arrivals.items():
            if theirs != call:
                ranks = self._traces[stage].rank, self._traces[other].rank
                raise MismatchError(f"{call} of rank {ranks[0]} meets {theirs} of rank {ranks[1]}")
        arrivals[stage] = call
        return lambda: len(arrivals) == len(group.stages)

    def _transfer(self, communicator):
        """Completes every transfer that is at the head of both its ranks' queues."""
        queues = {stage: self._queues[stage, communicator] for stage in communicator.stages}
        while found := _first_pair(queues):
            sent, received = found
            if sent != received:
                raise MismatchError(f"{sent} is received as {received}")
            for queue in (queues[sent.source], queues[sent.destination]):
                queue[0].remove(sent)
                if not queue[0]:
                    queue.popleft()


def _first_pair(queues):
    for stage, queue in queues.items():
        for sent in queue[0] if queue else ():
            if sent.source == stage and (theirs := queues[sent.destination]):
                for received in theirs[0]:
                    if received[:2] == sent[:2]:
                        return sent, received
    return None
