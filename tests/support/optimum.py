"""The best placement over every way to share the pods out.

It shares only the traffic and the exit costs with the solver.
"""

from collections import Counter
from functools import partial, reduce
from math import inf

from kubetron.placement.topology import exit_costs, path
from kubetron.recipe.schema.runtime import level_names
from tests.support.placement import cluster_of, random_demand, random_spines


def distance(paid, one, other):
    return sum(toll for depth, toll in enumerate(paid) if one[:depth] != other[:depth])


def cost(demand, nodes):
    paths, paid = [path(node, demand.levels) for node in nodes], exit_costs(demand.levels)
    return sum(sent * distance(paid, paths[one], paths[other]) for one, other, sent in demand.graph.links)


def keeps(demand, nodes, limits):
    paths = [path(node, demand.levels) for node in nodes]
    return all(
        len({paths[pod][:depth] for pod in group}) == 1
        for axis, depth in limits
        for group in demand.groups(axis)
    )


def keep_within(demand):
    names = level_names(demand.levels)
    return [(axis, names.index(level)) for axis, level in demand.recipe.scheduling.keep_within.limits.items()]


def optimum(demand, slots, fixed=None):
    """The limits that the best placement keeps, and its cost; None if keepWithin cannot be met.

    `slots` lists a node once for each pod that it has room for, and `fixed` maps pods to their nodes.
    """
    for depth in range(len(demand.levels) + 1, -1, -1):
        limits = keep_within(demand) + [(axis, depth) for axis in demand.graph.axes[:1]]
        if (least := least_cost(demand, slots, limits, fixed)) < inf:
            return limits, least
    return None


def least_cost(demand, slots, limits, fixed=None):
    """A link pays a toll once for the two domains that it joins, so each domain pays half for its boundary.

    Sets of pods are bit masks. Each domain lists its least cost for every set that it could hold.
    """
    paid, everyone = exit_costs(demand.levels), (1 << demand.pods) - 1
    rooms, pinned = Counter(path(node, demand.levels) for node in slots), Counter()
    for pod, node in (fixed or {}).items():
        rooms[path(node, demand.levels)] += 1
        pinned[path(node, demand.levels)] |= 1 << pod
    ties = [
        (sum(1 << pod for pod in group), depth) for axis, depth in limits for group in demand.groups(axis)
    ]
    boundary = [0]
    for pod in range(demand.pods):
        peers = demand.graph.peers[pod]
        boundary += [
            before + sum(-sent if pods >> other & 1 else sent for other, sent in peers)
            for pods, before in enumerate(boundary)
        ]

    def costs(domain):
        if domain in rooms:
            table = {
                pods: 0
                for pods in range(everyone + 1)
                if pods.bit_count() <= rooms[domain] and pods & pinned[domain] == pinned[domain]
            }
        else:
            children = {node[: len(domain) + 1] for node in rooms if node[: len(domain)] == domain}
            table = reduce(partial(_side_by_side, everyone), map(costs, children), {0: 0})
        whole = [group for group, depth in ties if depth == len(domain)]
        return {
            pods: inside + paid[len(domain)] * boundary[pods]
            for pods, inside in table.items()
            if all(pods & group in (0, group) for group in whole)
        }

    return inf if (twice := costs(()).get(everyone)) is None else twice // 2


def _side_by_side(everyone, left, right):
    both = {}
    for pods, cost_left in left.items():
        rest = everyone & ~pods
        for others in right if len(right) < 1 << rest.bit_count() else _subsets(rest):
            if not others & pods and others in right:
                both[pods | others] = min(both.get(pods | others, inf), cost_left + right[others])
    return both


def _subsets(pods):
    subset = pods
    while subset:
        yield subset
        subset = (subset - 1) & pods
    yield 0


def small_case(random, most_pods, keep_within=None):
    """A demand, a cluster with little to spare, and its slots. In some, two pods fit on a node."""
    pods, per_node = random.choice([n for n in (4, 6, 8, 8, 9, 10, 12) if n <= most_pods]), 1
    if pods <= 8 and random.random() < 0.2:
        per_node = 2
    demand = random_demand(random, pods, 8 // per_node, keep_within)
    nodes = -(-(pods + random.choice([0, 1, 2, 4, 6])) // per_node)
    cluster = cluster_of(random_spines(random, nodes, random.choice([3, 5, 7])))
    return demand, cluster, [*cluster.nodes] * per_node
