"""An adapter in PEFT's format. Where one A serves q, k and v, or gate and up, each of them gets a copy."""

import json

from kubetron_trainer import files
from kubetron_trainer.export.job import Job
from kubetron_trainer.export.sources import Adapters, cast, split
from kubetron_trainer.export.tensor_files import save
from kubetron_trainer.huggingface import pin
from kubetron_trainer.huggingface.names import tensors_of

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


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
    peft, base, pinned = job.recipe.peft, job.recipe.init_from.huggingface, pin.read(job.run_folder)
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
    files.write_atomically(job.draft / CONFIG, json.dumps(config, indent=2) + "\n")
