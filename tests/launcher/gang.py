"""Real launchers, as processes on loopback, around a scripted worker."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import sys
from contextlib import ExitStack
from dataclasses import replace
from types import ModuleType
from urllib.request import urlopen

import psutil

from kubetron.report import Report
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.main import start_launcher
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.ports import reserved_port
from tests.support.recipes import OWNER, ROOT, launch_of, tiny
from tests.support.waiting import wait_for


def _pod(config, script):
    multiprocessing.forkserver._forkserver.__init__()  # forgets the one that training tests have started
    sys.modules["__main__"] = ModuleType("__main__")  # or each worker would import pytest's
    os.environ.update(SCRIPT=json.dumps(script), PYTHONPATH=str(ROOT), LAUNCHER=str(os.getpid()))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os._exit(start_launcher(config))


class Gang:
    def __init__(self, root):
        self.root, self.folder, self.processes = root, root / "run", []
        self.script, self.spec, self.owner = {}, tiny(resources={"nodes": 2}), OWNER
        self._ports = ExitStack()
        self.port = self.reserve_port()
        self.module = "tests.launcher.scripted_worker"

    def reserve_port(self):
        return self._ports.enter_context(reserved_port())

    def start(self, index, **changes):
        launch = launch_of(self.spec, owner=self.owner)
        log = self.root / f"termination-log-{len(self.processes)}"
        place = (index, launch.recipe.resources.nodes, f"node{index}", "127.0.0.1", self.port)
        config = replace(
            LauncherConfig(launch, RunDir(self.folder), *place, True, log, self.module), **changes
        )
        process = multiprocessing.get_context("fork").Process(target=_pod, args=(config, self.script))
        process.start()
        process.config = config
        process.termination_message = lambda: Report.model_validate_json(log.read_bytes())
        self.processes.append(process)
        return process

    def start_all(self, script):
        self.script = script
        return [self.start(index) for index in reversed(range(self.spec["resources"].get("nodes", 1)))][::-1]

    def finish(self, *pods, seconds=60):
        """Their exit codes."""
        wait_for(lambda: all(pod.exitcode is not None for pod in pods), seconds, interval=0.02)
        return [pod.exitcode for pod in pods]

    def run(self, script):
        pods = self.start_all(script)
        assert set(self.finish(*pods)) == {0}
        assert {pod.termination_message().model_dump_json() for pod in pods} == {
            self.result.model_dump_json()
        }
        return self.result

    def worker(self, generation, rank):
        path = self.folder / f"started-{generation}-{rank}"
        wait_for(path.exists, interval=0.02)
        return json.loads(path.read_text())

    def named(self, pod, name):
        """The id of that process of a pod, if it has one."""
        family = psutil.Process(pod.pid).children(recursive=True)
        return next((process.pid for process in family if process.name() == name), None)

    def report(self, port=None):
        with urlopen(f"http://127.0.0.1:{port or self.port}/report") as response:
            return Report.model_validate_json(response.read())

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._ports.close()

    @property
    def result(self):
        return Report.model_validate_json((self.folder / "result.json").read_bytes())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
