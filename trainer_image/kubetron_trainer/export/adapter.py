"""An adapter in PEFT's format. Where one A serves q, k and v, or gate and up, each of them gets a copy."""

import json
from pathlib import Path

from kubetron.huggingface.architectures.decoder import tensors_of
from kubetron.huggingface.config import read_architecture
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.export.job import Job, refusal
from kubetron_trainer.export.sources import Adapters, cast, split
from kubetron_trainer.export.tensor_files import save
from kubetron_trainer.huggingface import pin
from kubetron_trainer.huggingface.matching import config_differences
from kubetron_trainer.huggingface.weights import read_config
from kubetron_trainer.storage import atomic

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def trained_on(job: Job) -> str | None:
    """From the checkpoint: the recipe may have been edited since, and no weights are read to check it."""
    return job.checkpoint.marker.position.origin.get("huggingface")


def ensure_base_is_unaltered(recipe: Recipe, run_folder: Path) -> None:
    """PEFT takes the base's own config, which would undo what a lenient start has changed."""
    config = run_folder / pin.FOLDER / "config.json"
    if recipe.export.lora != "adapter" or not recipe.init_from.huggingface or not config.exists():
        return
    if found := config_differences(read_architecture(read_config(config)), recipe):
        raise refusal(f"an adapter cannot change its base's config, and {', '.join(found)}; export it merged")


def write_adapter(job: Job) -> None:
    adapters, contents, targets = Adapters(job), {}, set()
    for key, tensor in tensors_of(job.model).items():
        if adapter := adapters.read(key, tensor):
            down, up = (cast(key, matrix, job.dtype) for matrix in adapter)
            for name, rows in split(tensor, up).items():
                module = name.removesuffix(".weight")
                targets.add(module.rpartition(".")[2])
                contents[f"base_model.model.{module}.lora_A.weight"] = down.clone()
                contents[f"base_model.model.{module}.lora_B.weight"] = rows
    save(contents, job.draft / WEIGHTS)
    peft, base, pinned = job.recipe.peft, trained_on(job), pin.read(job.run_folder)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": pinned.commit if pinned and pinned.name == base else None,
        "r": peft.rank,
        "lora_alpha": int(peft.alpha) if peft.alpha.is_integer() else peft.alpha,
        "lora_dropout": peft.dropout,
        "target_modules": sorted(targets),
        "bias": "none",
        "inference_mode": True,
    }
    atomic.write_atomically(job.draft / CONFIG, json.dumps(config, indent=2) + "\n")
