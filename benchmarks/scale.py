"""The operator among 1,000 recipes and 5,000 nodes: its memory, its writes, and its time to bind a gang.

docs/scale.md has the command, which needs a cluster of its own.
"""

import argparse
import re
import statistics
import subprocess
import time
from collections import Counter
from contextlib import closing
from itertools import count

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.scale_cluster import CLAIM, add_nodes, add_recipes, bare_job, gang, job_of_the_same_pods
from kubetron.controller.kube.recipe_watch import RELIST_SECONDS
from tests.support.cluster import (
    OPERATOR_NAMESPACE,
    Namespace,
    install_chart,
    kubectl,
    leading_replica,
    operator_down,
)
from tests.support.racks import PROFILE
from tests.support.waiting import wait_for

NODES_PER_RECIPE = 5
SCRAPE_SECONDS = 30
NUMBERS = count()
SETTLED = {"Starting", "Queued", "Suspended"}
WRITES = {"POST", "PUT", "PATCH", "APPLY", "DELETE"}
# All that the operator may write, but its lease.
WRITABLE = {"trainingrecipes", "jobs", "pods", "configmaps", "services", "networkpolicies", "events"}
WRITABLE |= {"persistentvolumeclaims", "secrets", "validatingwebhookconfigurations"}


def samples(path, name):
    lines = [line for line in kubectl("get", "--raw", path).stdout.splitlines() if line.startswith(name)]
    return [
        sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples
    ]


def writes_so_far():
    """By anyone, as the API server counts them."""
    counted = samples("/metrics", "apiserver_request_total")
    return sum(
        it.value for it in counted if it.labels["verb"] in WRITES and it.labels["resource"] in WRITABLE
    )


def processor_seconds():
    """Of the operator. Asking is a whole scrape, so the memory figure covers scrapes too."""
    path = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/{leading_replica()}:8080/proxy/metrics"
    return samples(path, "process_cpu_seconds_total")[0].value


def peak_mib():
    status = Namespace(OPERATOR_NAMESPACE).kubectl("exec", leading_replica(), "--", "cat", "/proc/1/status")
    return int(re.search(r"VmHWM:\s*(\d+)", status.stdout)[1]) / 1024


def versions_in(namespace):
    return set(
        namespace.kubectl("get", "ktr", "-o=jsonpath={.items[*].metadata.resourceVersion}").stdout.split()
    )


def settle(namespace):
    """Until every run is placed, queued or suspended, and nothing has been written for ten seconds."""
    while True:
        before = writes_so_far()
        time.sleep(10)
        if writes_so_far() == before:
            phases = namespace.kubectl(
                "get", "ktr", "-o=jsonpath={range .items[*]}{.status.phase},{end}"
            ).stdout
            if (counts := Counter(phases.split(",")[:-1])).keys() <= SETTLED:
                return dict(counts)


def fresh_operator():
    before = leading_replica()
    Namespace(OPERATOR_NAMESPACE).kubectl("delete", "pod", before)
    wait_for(lambda: leading_replica() not in (before, ""), seconds=300)


def measure_load(namespace, recipes):
    started = time.monotonic()
    add_recipes(namespace.name, range(recipes))
    phases = settle(namespace)
    seconds = time.monotonic() - started
    print(f"{recipes} recipes, {recipes * NODES_PER_RECIPE} nodes: {phases} after {seconds:.0f} s")
    while_filling, versions = peak_mib(), versions_in(namespace)
    fresh_operator()
    time.sleep(SCRAPE_SECONDS)
    used, writes, started = processor_seconds(), writes_so_far(), time.monotonic()
    for _ in range(RELIST_SECONDS // SCRAPE_SECONDS):
        time.sleep(SCRAPE_SECONDS)
        share = (processor_seconds() - used) / (time.monotonic() - started)
    print(f"  peak memory {while_filling:.0f} MiB while they came, {peak_mib():.0f} MiB after a restart")
    print(f"  at rest: {writes_so_far() - writes:.0f} writes, {share:.2f} of a core")
    print(f"  recipes changed since before the restart: {len(versions_in(namespace) - versions)}", flush=True)


def bound_pods(namespace, selector):
    """Their names, as they come. The API server drops a watch that falls behind."""
    watch = ["get", "pods", "--watch", "-o=name", "--field-selector=spec.nodeName!=", "--selector", selector]
    while True:
        with subprocess.Popen(["kubectl", "-n", namespace.name, *watch], stdout=subprocess.PIPE) as watching:
            try:
                yield from watching.stdout
            finally:
                watching.kill()


def seconds_to_bind(namespace, body, pods):
    """From `kubectl create` until the last pod has a node."""
    name, started, bound = body["metadata"]["name"], time.monotonic(), set()
    namespace.kubectl("create", "-f", "-", stdin=body)
    with closing(bound_pods(namespace, f"kubetron.dev/recipe={name}")) as names:
        while len(bound) < pods:
            bound.add(next(names))
    seconds = time.monotonic() - started
    remove(namespace, body)
    return seconds


def remove(namespace, body):
    """By force, since no kubelet will say that the pods have stopped."""
    name = body["metadata"]["name"]
    namespace.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=body)
    wait_for(lambda: not namespace.kubectl("get", "job", name, "--ignore-not-found").stdout)
    pods = f"/api/v1/namespaces/{namespace.name}/pods?labelSelector=kubetron.dev/recipe={name}"
    while '"items":[]' not in kubectl("get", "--raw", f"{pods}&limit=1").stdout:
        kubectl("delete", "--raw", f"{pods}&gracePeriodSeconds=0", check=False)  # it may time out
    settle(namespace)


def measure_binding(namespace, pods, rounds):
    def median_of(make):
        times = [seconds_to_bind(namespace, make(f"gang-{next(NUMBERS)}", pods), pods) for _ in range(rounds)]
        print(f"{pods} pods, {make.__name__.replace('_', ' ')}: {', '.join(f'{it:.1f}' for it in times)} s")
        return statistics.median(times)

    settle(namespace)
    ours = median_of(gang)
    with operator_down(replicas=1):
        for baseline in (bare_job, job_of_the_same_pods):
            print(f"  the recipe takes {ours / median_of(baseline):.2f} times as long", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["load", "binding"])
    parser.add_argument("--recipes", type=int, default=1000, help="there are five nodes for each")
    parser.add_argument("--pods", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    install_chart(replicas=1)
    kubectl("apply", "-f", "-", stdin=PROFILE)
    kubectl("create", "namespace", "scale")
    namespace = Namespace("scale")
    namespace.claim(CLAIM)
    add_nodes(range(arguments.recipes * NODES_PER_RECIPE))
    if arguments.measure == "load":
        measure_load(namespace, arguments.recipes)
    else:
        measure_binding(namespace, arguments.pods, arguments.rounds)


if __name__ == "__main__":
    main()
