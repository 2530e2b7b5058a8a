"""Starts worker processes, one generation ahead, so that a restart waits for no import."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
from concurrent.futures import Future
from multiprocessing.context import ForkServerContext, SpawnContext

from kubetron.recipe.pod_contract import WORKERS_VARIABLE
from kubetron_trainer.launcher.agent import bootstrap
from kubetron_trainer.launcher.agent.gpu_variables import gpu_variables
from kubetron_trainer.launcher.agent.process import WorkerProcess
from kubetron_trainer.launcher.config import TRAINING_MODULE, LauncherConfig
from kubetron_trainer.launcher.tasks import in_thread

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
FAMILY_VARIABLE = "NCCL_SOCKET_FAMILY"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class StandbyPool:
    """The workers of the next generation, which do their imports and then wait to be taken."""

    def __init__(self, config: LauncherConfig) -> None:
        self._config = config
        self._next: Future[list[WorkerProcess]] | None = None
        _start_resource_tracker()  # first, as it unblocks the signals
        # Slurm signals every process of a job. The fork server inherits this mask, and so lives on.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._context = _process_context(config)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def fill(self) -> None:
        """Starts the next workers in the background, unless that has been done."""
        if self._next is None:
            self._next = in_thread(self._start_all)

    def take(self) -> list[WorkerProcess]:
        """Gives the workers, or none until all have started. Raises OSError or EOFError if one cannot."""
        self.fill()
        assert self._next is not None
        if not self._next.done():
            return []
        started, self._next = self._next, None
        workers = started.result()
        if any(worker.has_died_on_standby for worker in workers):  # which is no fault of the next generation
            for worker in workers:
                worker.kill()
            return []
        return workers

    def _start_all(self) -> list[WorkerProcess]:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a worker unblocks them once it has handlers
        return [self._start(rank) for rank in self._config.ranks]

    def _start(self, rank: int) -> WorkerProcess:
        config, resources = self._config, self._config.launch.recipe.resources
        variables = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank - config.ranks.start),
            "WORLD_SIZE": str(resources.devices),
            "LOCAL_WORLD_SIZE": str(len(config.ranks)),
            **gpu_variables(config.launch.recipe),
        }
        if config.agent_count == 1:  # no other machine has to reach the ranks
            variables |= {name: os.environ.get(name, LOOPBACK_INTERFACE) for name in INTERFACE_VARIABLES}
        elif ":" in (config.address or ""):  # NCCL would take the node-local IPv4 address that EKS adds
            variables[FAMILY_VARIABLE] = os.environ.get(FAMILY_VARIABLE, "AF_INET6")
        ours, theirs = self._context.Pipe()
        our_stacks, their_stacks = self._context.Pipe(duplex=False)
        with theirs, their_stacks:
            arguments = (config.training_module, resources.on_gpu, variables, theirs, their_stacks)
            process = self._context.Process(target=bootstrap.run, args=arguments)
            process.start()
        return WorkerProcess(rank, process, ours, our_stacks)


def _start_resource_tracker() -> None:
    """Starts it with warnings off: workers always end by being killed, so their semaphores are no leak."""
    sys.warnoptions.append("ignore:resource_tracker")  # which it is started with
    multiprocessing.resource_tracker.ensure_running()
    sys.warnoptions.pop()


def _process_context(config: LauncherConfig) -> SpawnContext | ForkServerContext:
    """Importing Megatron touches CUDA, which does not survive a fork; CPU workers can share one import."""
    if config.launch.recipe.resources.on_gpu or os.environ.get(WORKERS_VARIABLE) == "spawn":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    module = config.training_module
    preload = "kubetron_trainer.preload" if module == TRAINING_MODULE else module
    context.set_forkserver_preload([preload, bootstrap.__name__])
    multiprocessing.forkserver.ensure_running()  # it imports while the agents join
    return context
