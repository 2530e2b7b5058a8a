"""The host memory that an import and an export add, beside the size of the model. It needs Linux.

The model is a Llama of zeros in bf16. Each figure is the rise in a process's peak resident memory, mapped
files included, from just before the import or export. The baseline reads all the files at once.
"""

import argparse
import json
import re
import tempfile
from functools import partial
from pathlib import Path

from kubetron.huggingface.config import write_config
from tests.training.harness import in_worker, recipe_of, run_recipe
from tests.training.published import tensors_in
from tests.training.served import export_command, keep_recipe

MIB = 2**20
MODEL = {"hiddenSize": 1024, "ffnHiddenSize": 4096, "attentionHeads": 16, "kvHeads": 4, "vocabSize": 8192}


def added_by(work) -> float:
    """In MiB."""

    def status(name: str) -> float:
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def publish(folder: Path, model) -> None:
    import torch
    from safetensors.torch import save_file

    from kubetron.huggingface.architectures.registry import architecture_for

    tensors = architecture_for(model).tensors(model)
    shapes = {name: tensor.shape_of(name) for tensor in tensors.values() for name in tensor.parts}
    zeros = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(zeros, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(write_config(model, 16)))


def read_everything(folder: Path) -> list:
    return [values.max() for values in tensors_in(folder).values()]


def train_and_measure(ctx, channel) -> float:
    from kubetron_trainer.checkpoints import init_from
    from kubetron_trainer.worker import train

    load, added = init_from.load_weights, []
    init_from.load_weights = lambda *arguments: added.append(added_by(partial(load, *arguments)))
    train(ctx, channel)
    return added[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--shard-size-mib", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        spec = {
            "model": MODEL | {"layers": arguments.layers},
            "initFrom": {"huggingface": name},
            "parallelism": {"tensor": 2},
            "training": {"steps": 1, "precision": "bf16", "globalBatchSize": 1, "sequenceLength": 2},
        }
        recipes = {
            method: recipe_of(spec, {"peft": {"method": method}}, ranks=2) for method in ("none", "lora")
        }
        in_worker(publish, root, recipes["none"].model)
        figures = {"reading every file": in_worker(added_by, partial(read_everything, root))}
        for method, recipe in recipes.items():
            run = run_recipe(root / method, recipe, 2, work=train_and_measure)
            keep_recipe(run.folder, recipe)
            settings = {"shardSizeMiB": arguments.shard_size_mib}
            export = partial(export_command, run.folder, run.folder / "export", settings=settings)
            figures[f"import at TP 2, peft {method}"] = max(run.results)
            figures[f"export, peft {method}"] = in_worker(added_by, export)
        size = (root / "model.safetensors").stat().st_size / MIB
    print(f"the model: {size:.0f} MiB")
    for what, added in figures.items():
        print(f"{what}: {added:.0f} MiB, {added / size:.2f} of it")


if __name__ == "__main__":
    main()
