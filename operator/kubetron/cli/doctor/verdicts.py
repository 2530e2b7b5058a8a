"""Judges what the doctor has measured. Each check says what it found, and what to change if that is amiss."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median_high
from typing import Literal

from pydantic import Field

from kubetron.cli.doctor.visit import Visit
from kubetron.measurements import (
    JOINING,
    KILLED_AT_STEP,
    SAVED_AT_STEP,
    MachineFacts,
    Measurements,
    RankFacts,
    TrialResult,
)
from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import GPUS, model_named
from kubetron.report import Record

GIB = 2**30
MIN_SHARED_MEMORY = GIB
MIN_LOCKABLE = 8 * GIB
MIN_WRITE_RATE = 100e6  # of a node
MIN_NVLINK_RATE = 50e9  # above what PCIe gives
MIN_RDMA_RATE = 5e9  # of a GPU
SLOW_SHARES = {"compute": 0.7, "network": 0.5}  # of the median, below which a GPU is slow
SLOW_SHARE_ON_CPU = 0.1  # other processes share the cores
FP32_TOLERANCE, BF16_TOLERANCE = 1e-3, 5e-2
MOST_NAMED = 8

RETIRE = "cordon it, and run doctor there again with --node"
VOLUME_ADVICE = {
    "sharing": "use a ReadWriteMany volume that every node mounts, and that user or group 65532 may write",
    "mkdir": "use a POSIX file system, not a bucket: two leaders could both take a run's folder",
    "rename": "use a POSIX file system, not a bucket, and on NFS lower actimeo: checkpoints commit by rename",
    "flock": "mount it with locks across nodes (NFS without nolock or local_lock, Lustre with flock):"
    " two runs could write to one folder",
    "speed": "check the volume's free space, its quota and its server",
}


class Verdict(Record):
    """The outcome of one check."""

    name: str
    status: Literal["passed", "warning", "failed", "skipped"]
    measured: str
    advice: str | None = None
    nodes: list[str] = Field([])
    """Those at fault."""


def judge(visit: Visit) -> list[Verdict]:
    """Every check, in the order in which they are made. One that was not reached is skipped."""
    found = visit.measurements
    verdicts = [_start(visit)]
    for name, (needs, check) in CHECKS.items():
        verdict = check(found) if getattr(found, needs) else _skipped("an earlier check has failed")
        verdicts.append(verdict.model_copy(update={"name": name}))
    if found.error and found.stage != JOINING:
        advice = "mend the node that it names, or else report it with this text"
        verdicts.append(_failed(f"while {found.stage}: {found.error}", advice, name="completion"))
    if visit.leftovers:
        verdicts.append(_failed(visit.leftovers, "remove what is left", name="clean-up"))
    return verdicts


def _passed(measured: str) -> Verdict:
    return Verdict(name="", status="passed", measured=measured)


def _skipped(why: str, advice: str | None = None) -> Verdict:
    return Verdict(name="", status="skipped", measured=why, advice=advice)


def _failed(measured: str, advice: str, nodes: Iterable[str] = (), name: str = "") -> Verdict:
    return Verdict(name=name, status="failed", measured=measured, advice=advice, nodes=sorted(set(nodes)))


def _warning(measured: str, advice: str, name: str = "") -> Verdict:
    return Verdict(name=name, status="warning", measured=measured, advice=advice)


def _by_node(findings: Iterable[tuple[str, str]]) -> str:
    """Each distinct finding once, after the nodes that have it."""
    nodes: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for node, finding in findings:
        nodes[finding][node] = None
    return _some([f"{_some(list(where), ', ')}: {finding}" for finding, where in nodes.items()], "; ")


def _some(items: Sequence[str], between: str) -> str:
    rest = [f"and {len(items) - MOST_NAMED} more"] if len(items) > MOST_NAMED else []
    return between.join([*items[:MOST_NAMED], *rest])


def _at_fault(findings: list[tuple[str, str]], advice: str) -> Verdict | None:
    return _failed(_by_node(findings), advice, (node for node, _ in findings)) if findings else None


def _scaled(value: float, unit: str) -> str:
    size, prefix = next((each for each in ((1e12, "T"), (1e9, "G")) if value >= each[0]), (1e6, "M"))
    return f"{value / size:.3g} {prefix}{unit}"


def _size(count: int | None) -> str:
    if count is None:
        return "no limit"
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.3g} MiB"


def _start(visit: Visit) -> Verdict:
    found = visit.measurements
    if visit.start_error:
        advice = "a run would not start either; see that reason in docs/failures.md"
        return _failed(visit.start_error, advice, name="start")
    if found.stage == JOINING:
        advice = "check the image, and that pods on different nodes can resolve and reach each other"
        return _failed(f"while {JOINING}: {found.error}", advice, name="start")
    measured = f"on {_some(found.joined, ', ')}"
    if visit.fewer:
        advice = "if the cluster has more, check the profile's resources, nodeSelector and tolerations"
        return _warning(f"{measured}, since more was refused ({visit.fewer})", advice, name="start")
    return Verdict(name="start", status="passed", measured=measured)


def _gpus(found: Measurements) -> Verdict:
    if found.device == "cpu":
        return _skipped("resources.device is cpu, so the other checks use the CPU and gloo")
    # A container on a GPU machine sees the driver even if it was meant to have no GPU.
    has_signs = any(each.gpus or (each.driver and not found.is_local) for each in found.machines)
    if found.device == "gpu" and not (has_signs or found.on_gpu):
        advice = None if found.is_local else "if these nodes have GPUs, install the driver and its toolkit"
        return _skipped("there is no GPU, so the other checks use the CPU and gloo", advice)
    least = found.machines[0].least_driver
    short = [
        (each.node, f"torch can use {each.usable_gpus} of {found.devices_per_node} GPU(s) ({_why(each)})")
        for each in found.machines
        if each.usable_gpus < found.devices_per_node
    ]
    if short:
        advice = (
            f"install driver {least} or later, a torch built for CUDA, and for pods NVIDIA's container"
            " runtime; --set resources.device=cpu goes without GPUs"
        )
        return _failed(_by_node(short), advice, (node for node, _ in short))
    others = [
        (each.node, f"{gpu}, where resources.device is {found.device}")
        for each in found.machines
        for gpu in sorted(set(each.gpus))
        if found.device in GPUS and model_named(gpu) != found.device
    ]
    if others:
        advice = (
            f"correct resources.device, or have GPU Feature Discovery label the nodes with {PRODUCT_LABEL}"
        )
        return _failed(_by_node(others), advice, (node for node, _ in others))
    kinds = [
        (each.node, f"{each.usable_gpus} x {' or '.join(sorted(set(each.gpus)))}, driver {each.driver}")
        for each in found.machines
    ]
    if any(map(_is_too_old, found.machines)):  # torch has found the GPUs, so this image works with it
        return _warning(_by_node(kinds), f"the default trainer image needs driver {least} or later")
    if len({kind for _, kind in kinds}) > 1:
        return _warning(_by_node(kinds), "give a run's nodes one model of GPU and one driver")
    return _passed(kinds[0][1])


def _is_too_old(machine: MachineFacts) -> bool:
    major = (machine.driver or "").partition(".")[0]
    return major.isdecimal() and int(major) < machine.least_driver


def _why(machine: MachineFacts) -> str:
    driver = f"driver {machine.driver}" if machine.driver else "no driver"
    return f"{driver}; {machine.gpu_error}" if machine.gpu_error else driver


def _locked_memory(found: Measurements) -> Verdict:
    limits = [each.lockable_bytes for each in found.machines if each.lockable_bytes is not None]
    low = [
        (each.node, f"{_size(each.lockable_bytes)}, with RDMA devices")
        for each in found.machines
        if each.rdma_devices and each.lockable_bytes is not None and each.lockable_bytes < MIN_LOCKABLE
    ]
    advice = "RDMA pins memory: give the container runtime LimitMEMLOCK=infinity, or run ulimit -l unlimited"
    has_rdma = any(each.rdma_devices for each in found.machines)
    remark = "" if has_rdma or not limits else "; there is no RDMA device, which would need more"
    return _at_fault(low, advice) or _passed(_size(min(limits, default=None)) + remark)


def _shared_memory(found: Measurements) -> Verdict:
    small = [
        (each.node, f"{_size(each.shared_memory_bytes)} free")
        for each in found.machines
        if each.shared_memory_bytes < MIN_SHARED_MEMORY
    ]
    advice = "NCCL needs 1 GiB or more: raise the volume's sizeLimit, or the container's --shm-size"
    if small and not found.on_gpu:
        return _warning(_by_node(small), advice)
    least = min(each.shared_memory_bytes for each in found.machines)
    return _at_fault(small, advice) or _passed(f"{_size(least)} free")


def _volume(operation: str, holds: str) -> Callable[[Measurements], Verdict]:
    def check(found: Measurements) -> Verdict:
        if operation != "sharing" and any("sharing" in each.problems for each in found.volume):
            return _skipped("an earlier check has failed")
        broken = [
            (each.node, each.problems[operation]) for each in found.volume if operation in each.problems
        ]
        where = f"across {len(found.volume)} nodes" if len(found.volume) > 1 else "on one node"
        return _at_fault(broken, VOLUME_ADVICE[operation]) or _passed(f"{holds}, {where}")

    return check


def _volume_speed(found: Measurements) -> Verdict:
    if (verdict := _volume("speed", "")(found)).status != "passed":
        return verdict
    writes = {each.node: each.write_rate or 0 for each in found.volume}
    read = sum(each.read_rate or 0 for each in found.volume)
    measured = f"writes {_scaled(sum(writes.values()), 'B/s')} and reads {_scaled(read, 'B/s')} in all"
    if slow := [(node, _scaled(rate, "B/s")) for node, rate in writes.items() if rate < MIN_WRITE_RATE]:
        advice = "saves will be slow; compare it with the bandwidth that `kubetron plan` asks for"
        return _warning(f"{measured}; {_by_node(slow)}", advice)
    return _passed(measured)


def _speed(
    found: Measurements, figure: Callable[[RankFacts], float], unit: str, kind: str, remark: str = ""
) -> Verdict:
    """Names the ranks that are far below the median, since a step is as slow as its slowest rank."""
    usual, slowest = median_high(map(figure, found.ranks)), min(found.ranks, key=figure)
    limit = usual * (SLOW_SHARES[kind] if found.on_gpu else SLOW_SHARE_ON_CPU)
    slow = {rank.node: rank for rank in sorted(found.ranks, key=figure, reverse=True) if figure(rank) < limit}
    measured = f"{_scaled(usual, unit)} a rank{remark}"
    if not slow:
        return _passed(f"{measured}; the least is {_scaled(figure(slowest), unit)}, on {slowest.node}")
    findings = [
        (node, f"slow, {_scaled(figure(rank), unit)} at local rank {rank.local_rank}")
        for node, rank in slow.items()
    ]
    parts = "clocks and cooling" if kind == "compute" else "links, adapters and cables"
    return _failed(
        f"{_by_node(findings)}; the median is {measured}", f"check its {parts}, or cordon it", slow
    )


def _compute(found: Measurements) -> Verdict:
    remark = " in bf16" if found.on_gpu else " on the CPU"
    return _speed(found, lambda rank: rank.flops, "FLOP/s", "compute", remark)


def _within_nodes(found: Measurements) -> Verdict:
    if found.ranks[0].rate_within is None:
        return _skipped("a node has one rank", "if it has more GPUs, give --set resources.devicesPerNode=8")
    remark = " by NCCL" if found.on_gpu else " by gloo, in NCCL's place"
    verdict = _speed(found, lambda rank: rank.rate_within or 0, "B/s", "network", remark)
    best = max(rank.rate_within or 0 for rank in found.ranks)
    if found.on_gpu and verdict.status == "passed" and best < MIN_NVLINK_RATE:
        advice = "that is PCIe's speed; if the GPUs have NVLink, check `nvidia-smi topo -m` and NCCL_P2P_*"
        return _warning(verdict.measured, advice)
    return verdict


def _between_nodes(found: Measurements) -> Verdict:
    if not found.ranks[0].rates_between:
        return _skipped("there is one node")
    remark = " by NCCL" if found.on_gpu else " by gloo, in NCCL's place"
    verdict = _speed(found, lambda rank: max(rank.rates_between), "B/s", "network", remark)
    best = max(max(rank.rates_between) for rank in found.ranks)
    if found.on_gpu and verdict.status == "passed" and best < MIN_RDMA_RATE:
        advice = "check that each GPU has an RDMA adapter; --nodes 3 can tell which of two nodes is slow"
        return _warning(verdict.measured, advice)
    return verdict


def _transport(found: Measurements) -> Verdict:
    if not found.on_gpu:
        return _skipped("NCCL needs GPUs")
    if len(found.machines) == 1:
        return _skipped("there is one node")
    asked = [rank for rank in found.ranks if rank.local_rank == 0]
    networks = [(rank.node, rank.transport or "NCCL did not say") for rank in asked]
    on_tcp = [(rank.node, f"TCP ({rank.transport})") for rank in asked if rank.uses_tcp]
    advice = "request the RDMA devices in the profile, and check NCCL_IB_HCA and the image's network plugin"
    if on_tcp and any(each.rdma_devices for each in found.machines):
        return _failed(f"{_by_node(on_tcp)}, though there are RDMA devices", advice, dict(on_tcp))
    if on_tcp:
        return _warning(f"{_by_node(on_tcp)}; the pods have no RDMA device", advice)
    if all(rank.transport for rank in asked):
        return _passed(_by_node(networks))
    return _warning(_by_node(networks), "set NCCL_DEBUG to INFO in a run, and look for `Using network`")


def _kernels(found: Measurements) -> Verdict:
    wrong = [
        (rank.node, f"{kernel} is off by {error:.1e}")
        for rank in found.ranks
        for kernel, error in rank.kernel_errors.items()
        if error > FP32_TOLERANCE
    ]
    is_everywhere = {node for node, _ in wrong} == {rank.node for rank in found.ranks}
    advice = "use another trainer image or driver, and report this" if is_everywhere else RETIRE
    worst = max(error for rank in found.ranks for error in rank.kernel_errors.values())
    kernels = ", ".join(found.ranks[0].kernel_errors)
    return _at_fault(wrong, advice) or _passed(f"within {worst:.0e} of float64: {kernels}")


def _reference(found: Measurements) -> Verdict:
    run = found.trials[0]
    if run.error or not run.losses:
        return _failed(run.error or "it logged no loss", "no run can train until that error is mended")
    return _passed("losses " + ", ".join(f"{loss:.5f}" for loss in run.losses))


def _gap(run: TrialResult, reference: TrialResult) -> float:
    """The largest relative difference in a loss or a gradient norm."""
    pairs = zip(run.losses + run.grad_norms, reference.losses + reference.grad_norms, strict=True)
    return max(abs(ours - theirs) / max(abs(theirs), 1e-12) for ours, theirs in pairs)


def _compared(
    found: Measurements, runs: list[TrialResult], tolerance: float, advice: str, what: str = ""
) -> Verdict:
    if not runs:
        return _skipped("an earlier check has failed")
    reference = found.trials[0]

    def outcomes() -> Iterator[tuple[bool, str]]:
        for run in runs:
            label = f"{what or run.name}:"
            if run.error:
                yield False, f"{label} {run.error}"
            elif (len(run.losses), len(run.grad_norms)) != (len(reference.losses), len(reference.grad_norms)):
                yield False, f"{label} {len(run.losses)} of {len(reference.losses)} steps have a finite loss"
            else:
                yield (gap := _gap(run, reference)) <= tolerance, f"{label} {gap:.1e} from one rank"

    measured = "; ".join(words for _, words in outcomes()) + f" (at most {tolerance:.0e})"
    return _passed(measured) if all(holds for holds, _ in outcomes()) else _failed(measured, advice)


def _layouts(found: Measurements) -> Verdict:
    if len(found.ranks) == 1:
        return _skipped("there is one rank")
    runs = [run for run in found.trials if run.kind == "layout"]
    advice = "do not train here: mend what failed above, or else try other nodes with --node, and report this"
    return _compared(found, runs, FP32_TOLERANCE, advice)


def _kernel_set(name: str, advice: str) -> Callable[[Measurements], Verdict]:
    def check(found: Measurements) -> Verdict:
        runs = [run for run in found.trials if (run.kind, run.name) == ("kernels", name)]
        if name != "torch" and not found.on_gpu:
            return _skipped("Transformer Engine needs GPUs")
        if name != "torch" and not all("transformer-engine" in each.versions for each in found.machines):
            return _warning("it is not installed", "runs get the slower torch kernels; install it")
        return _compared(found, runs, BF16_TOLERANCE, advice, "bf16")

    return check


def _resume(found: Measurements) -> Verdict:
    runs = [run for run in found.trials if run.kind == "resume"]
    advice = "a fault would cost a run its steps; check the volume, and report this"
    if runs and not runs[0].error:
        if runs[0].restarts != 1:
            return _failed(f"a rank was killed once, and the run restarted {runs[0].restarts} times", advice)
        if runs[0].lost_steps > KILLED_AT_STEP - SAVED_AT_STEP:
            return _failed(f"it did not go on from the checkpoint of step {SAVED_AT_STEP}", advice)
    what = f"saved at step {SAVED_AT_STEP}, killed at {KILLED_AT_STEP} and resumed"
    return _compared(found, runs, FP32_TOLERANCE, advice, what)


# For each check: the field of the measurements that it needs, and its judge.
CHECKS: dict[str, tuple[str, Callable[[Measurements], Verdict]]] = {
    "driver and GPUs": ("machines", _gpus),
    "locked memory": ("machines", _locked_memory),
    "/dev/shm": ("machines", _shared_memory),
    "volume": ("volume", _volume("sharing", "files are written and seen")),
    "volume mkdir": ("volume", _volume("mkdir", "a name has one winner")),
    "volume rename": ("volume", _volume("rename", "files and folders move whole")),
    "volume flock": ("volume", _volume("flock", "a lock has one holder")),
    "volume speed": ("volume", _volume_speed),
    "compute": ("ranks", _compute),
    "within nodes": ("ranks", _within_nodes),
    "between nodes": ("ranks", _between_nodes),
    "NCCL transport": ("ranks", _transport),
    "kernels": ("ranks", _kernels),
    "one rank": ("trials", _reference),
    "layouts": ("trials", _layouts),
    "torch kernels": ("trials", _kernel_set("torch", "use another trainer image, and report this")),
    "Transformer Engine": (
        "trials",
        _kernel_set("transformerEngine", "set training.kernels: torch or use another image, and report this"),
    ),
    "resume": ("trials", _resume),
}
