"""Megatron's pipeline schedules, played one pass at a time."""


def passes_of_rank(rank, ranks, chunks, count):
    """In order: whether it is forward, its stage, and its micro-batch."""
    table = [
        (chunk, batch)
        for first in range(0, count, ranks)
        for chunk in range(chunks)
        for batch in range(first, min(first + ranks, count))
    ]
    forwards = [(True, chunk * ranks + rank, batch) for chunk, batch in table]
    backwards = [(False, (chunks - 1 - chunk) * ranks + rank, batch) for chunk, batch in table]
    later = ranks - rank - 1
    warm_up = min(len(table), later if chunks == 1 else 2 * later + (chunks - 1) * ranks)
    steady = [one for pair in zip(forwards[warm_up:], backwards, strict=False) for one in pair]
    return forwards[:warm_up] + steady + backwards[len(table) - warm_up :]


def simulated_seconds(stages, ranks, count):
    """`stages` are pairs of a forward and a backward time. Sends take none."""
    waiting = [passes_of_rank(rank, ranks, len(stages) // ranks, count)[::-1] for rank in range(ranks)]
    clocks, ends = [0.0] * ranks, {(True, -1, batch): 0.0 for batch in range(count)}
    while any(waiting):
        done = len(ends)
        for rank, queue in enumerate(waiting):
            while queue:
                is_forward, stage, batch = queue[-1]
                needed = (True, stage - 1, batch) if is_forward else (False, stage + 1, batch)
                needed = (True, stage, batch) if needed[1] == len(stages) else needed
                if needed not in ends:
                    break
                clocks[rank] = max(clocks[rank], ends[needed]) + stages[stage][not is_forward]
                ends[queue.pop()] = clocks[rank]
        assert len(ends) > done, "the schedule is stuck"
    return max(clocks)
