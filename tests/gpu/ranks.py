"""Several NCCL ranks on one GPU, each as the only rank of a node of its own.

NCCL refuses two ranks with one bus id only if their hosts' hashes are equal too, and NCCL_HOSTID sets the
hash. Between hosts it uses neither peer access nor shared memory, so all traffic takes sockets on loopback.
A waiting collective spins until its time slice ends, so each costs milliseconds for each busy process.
"""

import os
from dataclasses import replace
from functools import partial, reduce
from unittest.mock import patch

from kubetron.manifests.pod import default_variables
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_contract import WORKERS_VARIABLE
from kubetron_trainer.launcher.agent.gpu_variables import gpu_variables
from kubetron_trainer.worker import warm_up
from tests.gpu.runs import DEVICE
from tests.launcher.gang import Gang
from tests.support.recipes import launch_of
from tests.training import harness

IS_SPAWNED = DEVICE == "gpu" or os.environ.get(WORKERS_VARIABLE) == "spawn"
# Each rank of each case would compile for half a minute, and could tune its kernels differently.
EAGER = "TORCH_COMPILE_DISABLE"
SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_MNNVL_ENABLE": "0",  # or hosts in one NVLink domain would count as one
    "NCCL_CUMEM_HOST_ENABLE": "0",  # it needs NUMA, which virtual machines hide
    "NCCL_RAS_ENABLE": "0",  # it has one port for the whole machine
}


def spec_on_nodes(changes, ranks):
    placed = {"resources": {"device": DEVICE, "nodes": ranks, "devicesPerNode": 1}}
    return reduce(merge, [*changes, placed, {"training": {"kernels": "torch"}}], harness.TINY)


def node_variables(recipe, rank):
    """What a pod would have, and what makes it a host of its own."""
    defaults = default_variables(recipe) | {EAGER: "1"}
    chosen = {name: os.environ[name] for name in (EAGER, "NCCL_DEBUG") if name in os.environ}
    return defaults | chosen | SOCKETS_ONLY | {"NCCL_HOSTID": f"node{rank}"}


def share_the_device(monkeypatch):
    """Makes `harness.run` put all its ranks on the device, so that the CPU's tests run there as they are."""
    recipe_of, run_recipe = harness.recipe_of, harness.run_recipe

    def run_on_device(folder, recipe, ranks, stop, before, work, start_method):
        as_node = partial(_work_as_a_node, before, work)
        return run_recipe(folder, recipe, ranks, stop, None, as_node, "spawn" if IS_SPAWNED else start_method)

    monkeypatch.setattr(harness, "run_recipe", run_on_device)
    monkeypatch.setattr(
        harness, "recipe_of", lambda *changes, ranks: recipe_of(base=spec_on_nodes(changes, ranks))
    )


def _work_as_a_node(before, work, ctx, channel):
    os.environ.update(node_variables(ctx.recipe, ctx.rank), LOCAL_RANK="0")
    os.environ.update(gpu_variables(ctx.recipe))
    warm_up(on_gpu=ctx.recipe.resources.on_gpu)
    if before:
        before(ctx)
    return work(replace(ctx, local_rank=0), channel)


class GangOnOneDevice(Gang):
    """A real launcher for each rank, around the real trainer and its scripted faults."""

    def __init__(self, root, ranks, *changes):
        super().__init__(root)
        self.spec = spec_on_nodes(changes, ranks)
        self.module = f"tests.training.{'scripted_faults' if IS_SPAWNED else 'faulty_trainer'}"

    def start(self, index, **changes):
        with patch.dict(os.environ, node_variables(launch_of(self.spec).recipe, index)):
            return super().start(index, **changes)
