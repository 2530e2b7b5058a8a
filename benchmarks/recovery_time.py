"""The time from a fault to the first new step, beside the same trainer under torchrun and JobSet."""

import argparse
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from kubetron.manifests import kinds
from kubetron.manifests.backends import job
from kubetron.manifests.pod import pod_template
from kubetron.recipe.launch import LAUNCH_FILE, Owner
from kubetron.recipe.pod_contract import LAUNCH_MOUNT, LAUNCH_VOLUME, NODE_RANK_VARIABLE, STORAGE_MOUNT
from kubetron.recipe.pod_template import strategic_merge
from tests.support.cluster import Namespace, has_backend, install_chart, pod_index
from tests.support.endless_run import EndlessRun
from tests.support.nodes import signal_worker
from tests.support.recipes import launch_of

WORKER = Path(__file__).with_name("torchrun_worker.py")
IMAGE = "localhost/kubetron-trainer:dev"
STEPS_BETWEEN = 10
# The fault, the pod that it strikes, and how many times faster than the baseline Kubetron is to be.
CASES = {"a worker is killed": (1, 5), "pod 1 is deleted": (1, 1), "pod 0 is deleted": (0, 1)}


class UnderTorchrun(EndlessRun):
    """The same pod with another command. Any failure makes JobSet recreate all pods, with no back-off."""

    def start(self):
        owner = Owner(name=self.name, namespace=self.namespace.name, uid="")
        launch = launch_of(self.spec | {"image": IMAGE}, owner=owner)
        nodes = launch.recipe.resources.nodes
        attempt = {"fieldRef": {"fieldPath": "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"}}
        command = [
            *("python", "-m", "torch.distributed.run", f"--nnodes={nodes}", "--nproc-per-node=1"),
            *(f"--node-rank=$({NODE_RANK_VARIABLE})", f"--master-addr={self.name}-node-0-0.{self.name}"),
            *(f"{LAUNCH_MOUNT}/{WORKER.name}", f"{LAUNCH_MOUNT}/{LAUNCH_FILE}"),
            f"{STORAGE_MOUNT}/{launch.recipe.storage.path}",
        ]
        changes = {
            "restartPolicy": "Never",
            "containers": [
                {
                    "name": "trainer",
                    "command": command,
                    "env": [{"name": "RESTART_ATTEMPT", "valueFrom": attempt}],
                }
            ],
            "volumes": [{"name": LAUNCH_VOLUME, "configMap": {"name": self.name}}],
        }
        pod = {"spec": strategic_merge(pod_template(launch, job.INDEX_LABEL), {"spec": changes})["spec"]}
        indexed = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes, "backoffLimit": 0}
        jobs = [{"name": "node", "template": {"spec": indexed | {"template": pod}}}]
        files = {LAUNCH_FILE: launch.serialize(), WORKER.name: WORKER.read_text()}
        self.namespace.apply(kinds.CONFIG_MAP.new({"name": self.name}, data=files))
        restarting = {"failurePolicy": {"maxRestarts": 100}, "replicatedJobs": jobs}
        self.namespace.apply(kinds.JOBSET.new({"name": self.name}, spec=restarting))
        return self

    @property
    def pods(self):
        return self.namespace.list("pods")

    def describe(self):
        return self.namespace.kubectl(
            "logs", "--selector=job-name", "--tail=30", "--prefix", check=False
        ).stdout


SIDES = {EndlessRun: "Kubetron", UnderTorchrun: "torchrun"}


def time_recovery(run: EndlessRun, case: str) -> float:
    pod = run.advance(STEPS_BETWEEN).gang[CASES[case][0]]
    with run.restarting():
        if case == "a worker is killed":
            struck = signal_worker(pod, pod_index(pod), "KILL")
        else:
            run.namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
            struck = time.time()
    return time.time() - struck


def time_each_case(kind: type[EndlessRun], workers: str) -> dict[str, float]:
    variables = [{"name": "KUBETRON_WORKERS", "value": "spawn"}] if workers == "spawn" else []
    with Namespace.fresh() as namespace:
        run = kind(namespace, scheduling={"backend": "jobset"}, env=variables)
        run.inject("step-delay", 0.05)
        run.start()
        seconds = {case: time_recovery(run, case) for case in CASES}
        namespace.kubectl("delete", "ktr,jobsets", "--all", "--cascade=foreground")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--workers", choices=["fork", "spawn"], default="fork", help="spawn is the way of GPU runs"
    )
    arguments = parser.parse_args()

    install_chart()
    if not has_backend("jobset"):
        sys.exit("the baseline needs the JobSet controller; on kind, hack/install-controllers.sh installs it")
    times = defaultdict(list)
    for number in range(arguments.rounds):
        for kind in (UnderTorchrun, EndlessRun) if number % 2 else (EndlessRun, UnderTorchrun):
            for case, seconds in time_each_case(kind, arguments.workers).items():
                times[kind, case].append(seconds)
                print(f"round {number + 1}, {SIDES[kind]}: {case}: {seconds:.1f} s", flush=True)

    print(f"{os.cpu_count()} cores, at a load of {os.getloadavg()[0]:.1f} over the last minute")
    missed = False
    for case, (_, target) in CASES.items():
        ours, theirs = times[EndlessRun, case], times[UnderTorchrun, case]
        ratio = median(theirs) / median(ours)
        missed |= ratio < target
        listed = [", ".join(f"{each:.1f}" for each in side) for side in (ours, theirs)]
        print(
            f"{case}: Kubetron {listed[0]} s; torchrun {listed[1]} s; {ratio:.1f}x faster (target {target}x)"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
