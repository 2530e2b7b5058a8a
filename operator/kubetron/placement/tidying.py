"""Among layouts of one cost, takes the one that leaves large free domains whole and is easiest to read."""

from collections import Counter

from kubetron.placement.layout import FREE, Layout
from kubetron.placement.tree import Domain

TRIES = 6


def tidy(layout: Layout) -> None:
    for depth in range(1, layout.tree.depth + 1):
        _tighten(layout, depth)
    _sort_within_domains(layout)


def _tighten(layout: Layout, depth: int) -> None:
    """Moves what a domain holds to one that it fills better, where that costs nothing."""
    tree = layout.tree
    held = Counter(tree.around(seat, depth) for seat in layout.seats)
    free = {domain: len(domain.seats) - held[domain] for domain in tree.domains[depth]}
    for domain in [domain for domain in held if free[domain]]:
        pods = [
            pod for seat in domain.seats if (pod := layout.pod_at[seat]) != FREE and pod not in layout.fixed
        ]
        tighter = [other for other, room in free.items() if 0 < len(pods) <= room < free[domain] + len(pods)]
        tighter = sorted((other for other in tighter if other is not domain), key=free.__getitem__)
        siblings = [other for other in tighter if other.above is domain.above]
        for other in sorted(dict.fromkeys(tighter[:TRIES] + siblings[:TRIES]), key=free.__getitem__):
            move = dict(zip(pods, _free_seats(layout, other), strict=False))
            if (change := layout.change(move)) is not None and change <= 0:
                layout.apply(move, change)
                free[domain] += len(pods)
                free[other] -= len(pods)
                break


def _free_seats(layout: Layout, domain: Domain) -> list[int]:
    """The roomiest children's first."""
    if not domain.children:
        return [seat for seat in domain.seats if layout.pod_at[seat] == FREE]
    by_child = sorted((_free_seats(layout, child) for child in domain.children), key=len, reverse=True)
    return [seat for seats in by_child for seat in seats]


def _sort_within_domains(layout: Layout) -> None:
    """Where all seats of a domain are equally near, its pods take the first ones, in order."""
    pending = [layout.tree.root]
    while pending:
        domain = pending.pop()
        if not domain.is_flat:
            pending += domain.children
            continue
        seats = [seat for seat in domain.seats if layout.pod_at[seat] not in layout.fixed]
        pods = sorted(pod for seat in seats if (pod := layout.pod_at[seat]) != FREE)
        layout.apply(dict(zip(pods, seats, strict=False)), 0)
