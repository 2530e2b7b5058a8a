"""Resumes a copy of a stored run, and notes what it loaded, read and computed.

It watches through torch's hooks and the stored files, so that it needs almost no name of Kubetron's.
"""

import json
import os
import runpy
import sys
import tarfile
from contextlib import chdir
from functools import partial
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

import yaml

from tests.support.metrics import TIMED, read_metrics
from tests.support.recipes import recipe_of
from tests.training import harness

V1 = Path(__file__).parent / "v1"
RUNS = ("pretraining", "lora", "bert", "retro")

# Each library reads its variable at its first use, and then leaves the CPU's wider instructions unused.
PINNED_ARITHMETIC = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


def read_json(path):
    return json.loads(path.read_bytes())


def digests(folder):
    """Of each file beneath the folder, by its relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): sha256(path.read_bytes()).hexdigest() for path in files}


def unpack(target):
    """The user's working directory. As an archive, it keeps its empty folders and the times of its files."""
    with tarfile.open(V1 / "workspace.tar.xz") as archive:
        archive.extractall(target, filter="data")
    return target


def command(*arguments):
    return [sys.executable, "-c", "from kubetron.cli.app import main; main()", *arguments]


def command_in_worker(workspace, *arguments):
    """Spares the command its import of torch. Not for `run`, whose launcher has a fork server of its own."""
    harness.in_worker(_call_main, workspace, arguments)


def _call_main(workspace, arguments):
    from kubetron.cli.app import main

    def become(_, words):
        module, *rest = words[words.index("-m") + 1 :]
        sys.argv = [module, *rest]
        runpy.run_module(module, run_name="__main__")

    os.chdir(workspace)
    sys.argv = ["kubetron", *arguments]
    with patch.object(os, "execv", become):
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                raise


def position_in(folder):
    """What the newest checkpoint's marker says of the run."""
    return read_json(max(folder.glob("checkpoints/*/kubetron.json")))["position"]


def metrics_after(step, folder):
    """The values that format 1 had, but for the time."""
    lines = (line for number, line in read_metrics(folder).items() if number > step)
    return [{key: value for key, value in line.items() if key not in (*TIMED, "tokens")} for line in lines]


def caches_in(folder):
    """Without the indices into tokenized text, whose names hash the absolute path of the run's folder."""
    found, has_text = digests(folder / "data"), any(folder.glob("data/*/tokens.bin"))
    return {name: digest for name, digest in found.items() if not (has_text and name.startswith("indices/"))}


def train(folder, work=harness.train):
    """With the resolved recipe that the folder holds."""
    spec = yaml.safe_load((folder / "recipe.yaml").read_bytes())["spec"]
    with chdir(folder.parent):  # where the recipe's paths begin; a worker inherits it
        recipe = recipe_of(spec)
        return harness.run_recipe(folder, recipe, recipe.resources.devices, work=work)


def resume(folder, tamper=None):
    """Trains the run to its end. Each rank calls `tamper` with Adam, just before its state is noted."""
    start = position_in(folder)["step"]
    run = train(folder, partial(_train_watched, tamper))
    position = position_in(folder)
    return {
        "loaded": [{key: notes[key] for key in ("weights", "optimizer")} for notes in run.results],
        "tokens": [notes["tokens"] for notes in run.results],
        "place": {key: position[key] for key in ("step", "samples", "skippedSteps", "dataOrder")},
        "metrics": metrics_after(start, folder),
        "caches": caches_in(folder),
        "warnings": [warning for channel in run.channels for warning in channel.warnings],
    }


def _train_watched(tamper, ctx, channel):
    from megatron.core.tensor_parallel import VocabParallelEmbedding
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    notes = {"tokens": []}

    def before_forward(module, inputs):
        if "weights" not in notes:  # the first module to be called is the whole model
            notes["weights"] = _digest_in_any_order([weight] for weight in module.parameters())
        if isinstance(module, VocabParallelEmbedding):
            notes["tokens"].append(_digest(inputs[0].long())[:16])

    def before_update(adam, *_):
        if "optimizer" not in notes:
            if tamper:
                tamper(adam)
            notes["optimizer"] = _digest_in_any_order(
                [weight, state["exp_avg"], state["exp_avg_sq"], state["step"]]
                for weight, state in adam.state.items()
            )

    _pin_arithmetic()
    register_module_forward_pre_hook(before_forward)
    register_optimizer_step_pre_hook(before_update)
    assert harness.train(ctx, channel)
    return notes


def _digest(*tensors):
    import torch

    values = (tensor.detach().flatten().contiguous().view(torch.uint8).numpy() for tensor in tensors)
    return sha256(b"".join(map(bytes, values))).hexdigest()


def _digest_in_any_order(groups):
    each = sorted(_digest(*tensors) for tensors in groups)
    assert each
    return sha256(" ".join(each).encode()).hexdigest()


def _pin_arithmetic():
    import torch

    os.environ.update(PINNED_ARITHMETIC)
    torch.set_num_threads(1)
    assert torch.backends.cpu.get_cpu_capability() == "DEFAULT", "an import has already run a kernel"


def probe_arithmetic():
    """A digest of what torch computes here, for the kinds of operation in a step. Call it in a worker.

    It leaves out `torch.sqrt`, which no stored run calls: MKL's differs between CPUs even when it is pinned.
    """
    import torch
    from torch.nn import functional as F

    _pin_arithmetic()
    torch.manual_seed(0)
    found = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        weight = torch.nn.Parameter((torch.rand(48, 48) - 0.5).to(dtype))
        x = (4 * torch.rand(2, 2, 32, 48) - 2).to(dtype) @ weight
        results = [
            *(function(x) for function in (F.gelu, F.silu, F.dropout, torch.tanh, torch.sin, torch.cos)),
            *(function(x.abs() + 1) for function in (torch.log, torch.rsqrt)),
            *(norm(x, [48]) for norm in (F.layer_norm, F.rms_norm)),
            (x / 4).exp(),
            x.softmax(-1),
            x @ x.mT,
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
        ]
        sum(result.float().mean() for result in results).backward()
        torch.optim.AdamW([weight], fused=True).step()
        found += [*results, weight, weight.grad, weight.grad.float().norm()]
    return _digest(*found)
