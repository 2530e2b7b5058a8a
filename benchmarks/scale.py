"""The operator among 1,000 recipes and 5,000 nodes: its time to place them, its rest, and a large gang.

docs/scale.md has the command, which needs a cluster of its own.
"""

import argparse
import re
import statistics
import subprocess
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.scale_cluster import CLAIM, add_nodes, add_recipes, bare_job, gang, job_of_the_same_pods
from benchmarks.scale_stand_ins import OtherPods, training
from kubetron.controller.kube.recipe_watch import RELIST_SECONDS
from tests.support import api
from tests.support.cluster import (
    OPERATOR_NAMESPACE,
    Namespace,
    install_chart,
    kubectl,
    leading_replica,
    operator_down,
)
from tests.support.local_operator import plain_api_server, python_against
from tests.support.ports import reserved_port
from tests.support.racks import PROFILE
from tests.support.waiting import wait_for

NODES_PER_RECIPE = 5
SCRAPE_SECONDS = 30
REPLACED_PER_SECOND = 10
NUMBERS = count()
SETTLED = {"Starting", "Queued", "Suspended"}
WRITES = {"POST", "PUT", "PATCH", "APPLY", "DELETE"}
# All that the operator may write, but its lease.
WRITABLE = {"trainingrecipes", "jobs", "pods", "configmaps", "services", "networkpolicies", "events"}
WRITABLE |= {"persistentvolumeclaims", "secrets", "validatingwebhookconfigurations"}


def samples(text, name):
    lines = [line for line in text.splitlines() if line.startswith(name)]
    return [
        sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples
    ]


def api_server_metrics():
    return api.request("GET", "/metrics").decode()


def writes_so_far():
    """By anyone, as the API server counts them."""
    counted = samples(api_server_metrics(), "apiserver_request_total")
    return sum(
        it.value for it in counted if it.labels["verb"] in WRITES and it.labels["resource"] in WRITABLE
    )


def processor_seconds(metrics):
    return samples(metrics, "process_cpu_seconds_total")[0].value


def calls(metrics):
    return sum(sample.value for sample in samples(metrics, "kubetron_api_requests_total"))


def peak_mib(process_status):
    return int(re.search(r"VmHWM:\s*(\d+)", process_status)[1]) / 1024


class OperatorInItsPod:
    def metrics(self):
        path = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/{leading_replica()}:8080/proxy/metrics"
        return api.request("GET", path).decode()

    def peak_mib(self):
        words = ["exec", leading_replica(), "--", "cat", "/proc/1/status"]
        return peak_mib(Namespace(OPERATOR_NAMESPACE).kubectl(*words).stdout)


class OperatorBesideUs:
    """A process of this host, which can reach the stand-ins."""

    def __init__(self, process, port):
        self.process, self._port = process, port

    @classmethod
    @contextmanager
    def against(cls, server):
        with reserved_port() as port:
            flags = [f"--health=http://127.0.0.1:{port}/healthz", f"--namespace={OPERATOR_NAMESPACE}"]
            with python_against(
                server, "-m", "kubetron.controller", "--log-level=warning", *flags
            ) as process:
                operator = cls(process, port)
                wait_for(operator._leads, seconds=300, interval=2)
                yield operator
                process.terminate()  # which hands the lease back
                process.wait()

    def metrics(self):
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def peak_mib(self):
        return peak_mib(Path(f"/proc/{self.process.pid}/status").read_text())

    def _leads(self):
        with suppress(ConnectionRefusedError):
            return samples(self.metrics(), "kubetron_leader")[0].value


def versions_in(namespace):
    return set(
        namespace.kubectl("get", "ktr", "-o=jsonpath={.items[*].metadata.resourceVersion}").stdout.split()
    )


def phases_in(namespace):
    return Counter(recipe.get("status", {}).get("phase") for recipe in namespace.list("trainingrecipes"))


def settle(namespace):
    """Until every run is placed, queued or suspended, and nothing has been written for ten seconds."""
    writes = writes_so_far()
    while True:
        time.sleep(10)
        before, writes = writes, writes_so_far()
        if writes == before and (counts := phases_in(namespace)).keys() <= SETTLED:
            return dict(counts)


def fresh_operator():
    before = leading_replica()
    Namespace(OPERATOR_NAMESPACE).kubectl("delete", "pod", before)
    wait_for(lambda: leading_replica() not in (before, ""), seconds=300)


def measure_placing(namespace, recipes, operator):
    def used():
        return (
            processor_seconds(operator.metrics()),
            processor_seconds(api_server_metrics()),
            time.process_time(),
        )

    before, started = used(), time.monotonic()
    add_recipes(namespace.name, range(recipes))
    seconds = time.monotonic() - started
    print(f"{recipes} recipes, {recipes * NODES_PER_RECIPE} nodes: created in {seconds:.0f} s")
    phases = settle(namespace)
    print(f"  {phases} after {time.monotonic() - started:.0f} s")
    shares = [after - earlier for earlier, after in zip(before, used(), strict=True)]
    print("  processor seconds: operator {:.0f}, API server {:.0f}, this benchmark {:.0f}".format(*shares))
    print(f"  {calls(operator.metrics()):.0f} calls, peak memory {operator.peak_mib():.0f} MiB", flush=True)


def measure_rest(title, operator, seconds):
    """Asking is a whole scrape, so the figures cover one every 30 s."""
    before, writes, started = operator.metrics(), writes_so_far(), time.monotonic()
    for _ in range(seconds // SCRAPE_SECONDS):
        time.sleep(SCRAPE_SECONDS)
        after = operator.metrics()
    share = (processor_seconds(after) - processor_seconds(before)) / (time.monotonic() - started)
    counts = f"{calls(after) - calls(before):.0f} calls, {writes_so_far() - writes:.0f} writes in {seconds} s"
    print(f"At rest, {title}: {share:.3f} of a core, {counts}, {operator.peak_mib():.0f} MiB", flush=True)


def measure_training(namespace, node_count, other_pods, seconds):
    with training(namespace) as runs, plain_api_server() as port:
        for pod_count in (0, other_pods):
            others = OtherPods(f"http://127.0.0.1:{port}", pod_count, node_count)
            with others.served() as server, OperatorBesideUs.against(server) as operator:
                print(f"  it started in {processor_seconds(operator.metrics()):.0f} processor seconds")
                wait_for(lambda: phases_in(namespace)["Running"] == runs, seconds=300, interval=5)
                time.sleep(SCRAPE_SECONDS)
                measure_rest(f"{runs} runs training, {pod_count} other pods", operator, seconds)
                if pod_count:
                    others.replaced_per_second = REPLACED_PER_SECOND
                    measure_rest(f"{REPLACED_PER_SECOND} of those replaced each second", operator, seconds)


def measure_load(namespace, recipes, other_pods, seconds):
    operator = OperatorInItsPod()
    measure_placing(namespace, recipes, operator)
    versions = versions_in(namespace)
    fresh_operator()
    time.sleep(SCRAPE_SECONDS)
    measure_rest("no pod started", operator, seconds)
    print(f"  recipes changed since before the restart: {len(versions_in(namespace) - versions)}")
    with operator_down(replicas=1):
        measure_training(namespace, recipes * NODES_PER_RECIPE, other_pods, seconds)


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
    parser.add_argument("--other-pods", type=int, default=50_000)
    parser.add_argument(
        "--rest-seconds", type=int, default=RELIST_SECONDS, help="of each measurement at rest"
    )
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
        measure_load(namespace, arguments.recipes, arguments.other_pods, arguments.rest_seconds)
    else:
        measure_binding(namespace, arguments.pods, arguments.rounds)


if __name__ == "__main__":
    main()
