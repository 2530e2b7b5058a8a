"""A worker that measures in place of training: its device's speed, its kernels and its network.

It has a worker's entry points, so that the launcher gives it a run's variables and watches it for stalls.
"""

from kubetron.measurements import RankFacts
from kubetron.report import Activity
from kubetron_trainer import worker
from kubetron_trainer.contract import Heartbeat, LauncherChannel, WorkerContext
from kubetron_trainer.device import bind_to_numa_node, select_device
from kubetron_trainer.nccl_network import TCP, find_network

warm_up, record_collectives = worker.warm_up, worker.record_collectives


def train(ctx: WorkerContext, channel: LauncherChannel) -> bool:
    """Writes this rank's facts to the run's folder."""
    device = select_device(ctx)

    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.doctor import kernel_errors, speeds

    bind_to_numa_node(device)
    resources = ctx.recipe.resources
    asks = resources.on_gpu and resources.nodes > 1 and ctx.local_rank == 0
    transport = find_network(ctx.local_rank) if asks else None
    comm = Communicator(ctx, device)
    comm.barrier()
    channel.send(Heartbeat(activity=Activity.LOADING))  # a deadline of its own
    facts = RankFacts(
        rank=ctx.rank,
        local_rank=ctx.local_rank,
        flops=speeds.matrix_flops(device),
        rate_within=speeds.rate_within_node(resources, comm),
        rates_between=speeds.rates_between_nodes(resources, comm),
        transport=transport,
        uses_tcp=transport == TCP,
        kernel_errors=kernel_errors.measure(ctx.recipe, device),
    )
    (ctx.run_dir.path / f"rank-{ctx.rank}.json").write_text(facts.model_dump_json())
    comm.close()
    return True
