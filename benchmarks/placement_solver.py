"""The solver's time as run and cluster grow tenfold, and its distance from the optimum on small clusters.

Run it as `python -m benchmarks.placement_solver`.
"""

import argparse
import time
from random import Random

from kubetron.placement.solver import find_shortage, place
from tests.support.optimum import cost, keeps, least_cost, optimum, small_case
from tests.support.placement import cluster_of, demand_of, nodes_of

# A preset, and its pods on 500 and on 5,000 nodes.
RUNS = [("deepseek_v3", 256, 2048), ("llama31_405b", 192, 2048), ("llama3_70b", 204, 2048)]
REPEATS = 3


def seconds(solve, preset, pods, nodes):
    """Processor time, from the recipe on. Leaves have 20 nodes, spines 500, and two in five are busy."""
    cluster, times = cluster_of([[20] * 25] * (nodes // 500), busy=nodes * 2 // 5), []
    sizes = {"resources": {"nodes": pods}, "training": {"globalBatchSize": 32 * pods}}
    for _ in range(REPEATS):
        demand = demand_of({"preset": preset, "checks": {"memory": "warn"}} | sizes)
        started = time.process_time()
        solve(demand, cluster)
        times.append(time.process_time() - started)
    return min(times)


def report_time():
    for preset, few, many in RUNS:
        small, large = seconds(place, preset, few, 500), seconds(place, preset, many, 5000)
        print(
            f"{preset}: {few} pods on 500 nodes {small:.2f} s, {many} on 5,000 {large:.2f} s"
            f" ({large / small:.1f}x); whether they fit {seconds(find_shortage, preset, many, 5000):.3f} s",
            flush=True,
        )


def report_optimum(seeds):
    ratios, plain_ratios, needless_splits = [], [], 0
    for seed in range(1000, 1000 + seeds):
        demand, cluster, slots = small_case(Random(seed), most_pods=10)
        nodes, (limits, least) = nodes_of(place(demand, cluster), cluster), optimum(demand, slots)
        needless_splits += not keeps(demand, nodes, limits)
        ratios.append(cost(demand, nodes) / least)
        plain_ratios.append(cost(demand, nodes) / least_cost(demand, slots, []))
    print(f"{seeds} small clusters, {needless_splits} with a needless split")
    for name, found in [("optimum", ratios), ("optimum that may split the heaviest groups", plain_ratios)]:
        print(
            f"  beside the {name}: {found.count(1)} equal, {sum(ratio > 1.02 for ratio in found)} over 1.02x,"
            f" the worst {max(found):.4f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "optimum"])
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.only != "optimum":
        report_time()
    if arguments.only != "time":
        report_optimum(arguments.seeds)


if __name__ == "__main__":
    main()
