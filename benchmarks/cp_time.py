"""The time of `kubetron cp` beside `kubectl cp`, each way, on one large file and on many small ones.

Run it in a test cluster. Both begin with no pod and leave none: kubectl's time includes making and deleting
the idle pod that it needs. Its copy alone is timed too, beside the time that `kubetron cp` gives for its own.
"""

import argparse
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from kubetron.manifests import kinds
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import bare_launch, claim_pod
from kubetron.manifests.pod import pod_template
from tests.support import api
from tests.support.cluster import Namespace, command, install_chart_for_tests
from tests.support.recipes import OWNER
from tests.support.viewer import KUBETRON

SHAPES = {"1 file of 512 MiB": (1, 2**29), "10,000 files of 4 KiB": (10_000, 2**12)}


def idle_pod() -> dict:
    launch = bare_launch(OWNER, {}, api.get("trainingprofiles", "default")["spec"])
    container = {"command": ["sleep", "600"], "volumeMounts": [{"name": "data", "mountPath": "/runs"}]}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    spec = claim_pod(pod_template(launch, INDEX_LABEL), container, volumes, {})["spec"]
    return kinds.POD.new({"name": "idle"}, spec=spec | {"terminationGracePeriodSeconds": 0})


def by_kubectl(namespace: Namespace, words: list[str]) -> tuple[float, float]:
    pod, began = idle_pod(), time.perf_counter()
    namespace.apply(pod)
    namespace.kubectl("wait", "--for=condition=Ready", "pod/idle")
    ready = time.perf_counter()
    namespace.kubectl("cp", *(word.replace("pvc/data:", "idle:/runs/") for word in words))
    copied = time.perf_counter()
    namespace.kubectl("delete", "pod/idle")
    return time.perf_counter() - began, copied - ready


def by_kubetron(namespace: Namespace, words: list[str]) -> tuple[float, float]:
    began = time.perf_counter()
    said = command(KUBETRON, "cp", "-n", namespace.name, *words).stderr
    return time.perf_counter() - began, float(re.search(r"in ([\d.]+) s", said)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    install_chart_for_tests()
    with Namespace.fresh() as namespace, tempfile.TemporaryDirectory() as scratch:
        volume, here = namespace.claim("data"), Path(scratch)
        for shape, (count, size) in SHAPES.items():
            (here / "tree").mkdir()
            for number in range(count):
                (here / "tree" / str(number)).write_bytes(os.urandom(size))
            ways = {"up": [f"{here}/tree", "pvc/data:tree"], "down": ["pvc/data:tree", f"{here}/back"]}
            times = {(way, tool): [] for way in ways for tool in (by_kubectl, by_kubetron)}
            for tool in [by_kubectl, by_kubetron] * rounds:
                for way, words in ways.items():
                    times[way, tool].append(tool(namespace, words))
                assert [file.stat().st_size for file in (here / "back").iterdir()] == [size] * count
                shutil.rmtree(here / "back")
                shutil.rmtree(volume / "tree")
            shutil.rmtree(here / "tree")
            for way in ways:
                theirs, ours = (
                    map(median, zip(*times[way, tool], strict=True)) for tool in (by_kubectl, by_kubetron)
                )
                for part, slow, quick in zip(("in all", "copy alone"), theirs, ours, strict=True):
                    print(
                        f"{shape}, {way}, {part}: {slow:.1f} s by kubectl, {quick:.1f} s, {slow / quick:.2f}x"
                    )


if __name__ == "__main__":
    main()
