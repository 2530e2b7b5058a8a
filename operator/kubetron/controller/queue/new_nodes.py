"""Keeps the nodes that an autoscaler adds for the run that asked for them. Pure.

They come one by one, and smaller runs would take each before the last is there. So a cycle sees them with a
taint that only that run tolerates. Nodes that were there before stay subject to the queue's order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kubetron.controller.queue.types import QueueEntry, Reservation
from kubetron.placement.cluster import Node, Taint
from kubetron.recipe.schema.spec import GROUP

TAINT_KEY = f"{GROUP}/added-for-another-run"


def keep_new_nodes(
    nodes: Sequence[Node], entries: Mapping[str, QueueEntry], reservations: Mapping[str, Reservation]
) -> tuple[Sequence[Node], Mapping[str, QueueEntry]]:
    """The nodes and entries as a cycle should see them. The maps are keyed by the recipe's UID."""
    asking = sorted((entry.awaited, uid) for uid, entry in entries.items() if entry.awaited)
    if not asking:
        return nodes, entries
    earliest = min(awaited.since for awaited, _ in asking)
    reserved = {name for reservation in reservations.values() for name in reservation.nodes}
    unclaimed = {node.name: node for node in nodes if node.created >= earliest and node.name not in reserved}
    kept, entries = dict[str, Node](), dict(entries)
    for awaited, uid in asking:
        demand, taint = entries[uid].demand, Taint(TAINT_KEY, uid, "NoSchedule")
        # A new node is not ready at first, and has no GPUs until its device plugin runs.
        suitable = [
            node
            for node in unclaimed.values()
            if node.created >= awaited.since and demand.filter.selects(node)
        ]
        suitable.sort(
            key=lambda node: not node.allocatable.get(demand.recipe.resources.resource_name or "pods")
        )
        for node in suitable[: awaited.pods]:
            kept[node.name] = replace(unclaimed.pop(node.name), taints=(*node.taints, taint))
        if suitable:
            entries[uid] = replace(
                entries[uid], demand=replace(demand, filter=demand.filter.tolerating(taint))
            )
    return [kept.get(node.name, node) for node in nodes], entries
