"""A real Prometheus with the chart's alerts. It finds the operator's pods as the chart's PodMonitor says."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager
from http import HTTPStatus
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from tests.support.monitoring import ALERTS_FILE, program
from tests.support.waiting import wait_for

POD = "__meta_kubernetes_pod"


class Prometheus:
    def __init__(self, address, log):
        self._address, self._log = address, log

    @classmethod
    @contextmanager
    def following(cls, pod_monitor, folder):
        settings = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": settings, "rule_files": [str(ALERTS_FILE)], "scrape_configs": [_job(pod_monitor)]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        words, log = [program("prometheus"), f"--web.listen-address={address}"], folder / "log"
        with log.open("w") as output, subprocess.Popen(words, cwd=folder, stderr=output) as process:
            try:
                yield cls(address, log)
            finally:
                process.kill()

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"
        try:
            with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
                return json.load(response)["data"]
        except HTTPError as error:
            if error.code != HTTPStatus.SERVICE_UNAVAILABLE:
                raise AssertionError(f"{parameters}: {error.read().decode()}") from None
        except URLError:
            pass
        return None  # it is still starting

    def query(self, expression):
        """The labels and the value of each sample."""
        answer = self.get("query", query=expression) or {"result": []}
        return [(sample["metric"], float(sample["value"][1])) for sample in answer["result"]]

    def wait_for(self, expression, seconds=90):
        return wait_for(
            lambda: self.query(expression),
            seconds,
            describe=lambda: f"{expression}\n{self.get('targets')}\n{self._log.read_text()}",
        )


def _job(pod_monitor):
    (endpoint,) = pod_monitor["spec"]["podMetricsEndpoints"]
    wanted = {
        f"{POD}_label_{re.sub(r'[^A-Za-z0-9]', '_', key)}": value
        for key, value in pod_monitor["spec"]["selector"]["matchLabels"].items()
    } | {f"{POD}_container_port_name": endpoint["port"], f"{POD}_phase": "Running"}
    added = {"namespace": "__meta_kubernetes_namespace", "pod": f"{POD}_name"}
    discovery = {
        "role": "pod",
        "kubeconfig_file": os.environ["KUBECONFIG"],
        "namespaces": {"names": [pod_monitor["metadata"]["namespace"]]},
    }
    return {
        "job_name": "kubetron",
        "metrics_path": endpoint["path"],
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [key], "regex": value} for key, value in wanted.items()),
            *({"source_labels": [source], "target_label": label} for label, source in added.items()),
        ],
    }
