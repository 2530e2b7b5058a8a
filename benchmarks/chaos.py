"""A run takes seeded faults on a real cluster, and must end with the losses of an unbroken run."""

import argparse
import json
import random
import sys
import time
from itertools import islice

from kubetron.recipe.schema.runtime import Recovery
from kubetron_trainer.launcher.leader.fault_log import FaultLog
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.cluster import WORKLOAD_KINDS, Namespace, install_chart, node_of
from tests.support.endless_run import EndlessRun, train_unbroken
from tests.support.faults import FAULTS, survived
from tests.support.nodes import ON_BREAKABLE_NODES, wait_for_recovery

PODS = 3
STALL_SECONDS = 8
MOVING_SECONDS = 10


def draw_faults(seed: int, count: int, kinds: list[str]) -> list[tuple[str, int, int]]:
    """Each fault, its pod and the steps before it. Every kind comes once before any comes twice."""
    draw = random.Random(seed)
    dealt = (kind for _ in range(count) for kind in draw.sample(kinds, len(kinds)))
    return [(kind, draw.randrange(PODS), draw.randint(0, 7)) for kind in islice(dealt, count)]


def let_suspects_be_left(run: EndlessRun) -> None:
    """A pod that is being moved off a faulty node cannot be struck. With no room elsewhere, it stays."""
    run.advance(1)
    fault_log = FaultLog.model_validate_json(RunDir(run.folder).faults.read_bytes())
    suspects, end = fault_log.suspect_nodes(Recovery()), time.monotonic() + MOVING_SECONDS
    run.wait(lambda: time.monotonic() > end or not {*map(node_of, run.gang)}.intersection(suspects))


def train_with_faults(namespace: Namespace, faults: list[tuple[str, int, int]], backend: str) -> EndlessRun:
    # Faults come faster here than checkpoints do, which the default budget would rightly not bear.
    recovery = {"stallSeconds": STALL_SECONDS, "maxRestarts": len(faults)}
    run = EndlessRun(
        namespace,
        resources={"nodes": PODS},
        scheduling={"backend": backend},
        recovery=recovery,
        podTemplate=ON_BREAKABLE_NODES,
    )
    run.start()
    for number, (fault, index, steps) in enumerate(faults, start=1):
        let_suspects_be_left(run)
        step, started = run.advance(steps + 2).step, time.monotonic()
        with survived(run, fault, index):
            print(
                f"{number:3}  step {step:4}  pod {index}  {fault:34} {time.monotonic() - started:5.1f} s",
                flush=True,
            )
        wait_for_recovery()
    run.finish()
    return run


def differing_steps(run: EndlessRun) -> list[int]:
    curve = run.curve
    reference = train_unbroken(
        run.namespace,
        run.status["progress"]["steps"],
        resources={"nodes": PODS},
        podTemplate=ON_BREAKABLE_NODES,
    )
    return sorted({step for step, *_ in set(curve) ^ set(reference)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=36)
    parser.add_argument("--backend", choices=WORKLOAD_KINDS, default="job")
    arguments = parser.parse_args()

    install_chart()
    with Namespace.fresh() as namespace:
        run = train_with_faults(
            namespace, draw_faults(arguments.seed, arguments.faults, list(FAULTS)), arguments.backend
        )
        status = run.status
        print(json.dumps({key: status[key] for key in ("phase", "restarts", "goodput")}, indent=2))
        print(f"{run.repeated_steps} steps were logged more than once")
        if wrong := differing_steps(run):
            sys.exit(f"{len(wrong)} steps differ from those of an unbroken run, from step {wrong[0]} on")
        print(f"all {run.step} losses and gradient norms are those of an unbroken run, bit for bit")


if __name__ == "__main__":
    main()
