"""The operator's time from a new recipe to its workload, beside that of another checkout.

    hack/cluster.sh run .venv/bin/python -m benchmarks.start_time OTHER/operator

It needs a control plane with no operator. The recipe has nothing to prepare.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from unittest.mock import patch

from tests.support import api
from tests.support.cluster import Namespace, kubectl
from tests.support.local_operator import local_operator
from tests.support.recipes import ROOT, parked, resource
from tests.support.waiting import wait_for

ROUNDS, RECIPES = 2, 10


def starts(source: Path) -> list[tuple[float, int]]:
    """The seconds and the operator's requests that each of some recipes takes."""
    found = []
    with (
        Namespace.fresh() as namespace,
        patch.dict(os.environ, PYTHONPATH=str(source)),
        local_operator(f"--watch={namespace.name}") as (_, proxy),
    ):
        for number in range(RECIPES + 1):
            name, asked, began = f"run-{number}", len(proxy.requests), time.monotonic()
            api.apply("trainingrecipes", resource(parked(), name), namespace.name)
            wait_for(lambda name=name: api.exists("jobs", name, namespace.name), interval=0.01)
            made = next(at for at, line in reversed(list(enumerate(proxy.requests))) if is_creation(line))
            found.append((time.monotonic() - began, made + 1 - asked))
            time.sleep(0.5)
    return found[1:]  # the first waits for the operator to start


def is_creation(request: str) -> bool:
    return request.startswith("POST") and "/jobs" in request and "dryRun" not in request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder `operator` of another checkout")
    sources = {"this": ROOT / "operator", "other": parser.parse_args().other.resolve()}
    kubectl("apply", "--filename", ROOT / "crds")
    kubectl("wait", "--for=condition=Established", "--filename", ROOT / "crds")
    api.apply("trainingprofiles", resource({}, "default") | {"kind": "TrainingProfile"})
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in sources}
    for _ in range(ROUNDS):
        for name, source in sources.items():
            results[name] += starts(source)
    medians = {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in results.items()}
    for name, (seconds, requests) in medians.items():
        print(f"{name}: {seconds * 1000:.0f} ms, {requests:g} requests")
    print(f"ratio: {medians['this'][0] / medians['other'][0]:.2f}")


if __name__ == "__main__":
    main()
