"""A LoRA adapter in PEFT's format.

Where one A serves q, k and v, or gate and up, each of them gets a copy.
"""

import json

from kubetron.huggingface.comparison import listed_mismatches
from kubetron.huggingface.config import read_config
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron_trainer.checkpoints import base_copy
from kubetron_trainer.checkpoints.stages import earlier_stage, trained_model
from kubetron_trainer.export.plan import ExportPlan, refusal
from kubetron_trainer.export.weights import AdapterWeights, cast, save_safetensors, split
from kubetron_trainer.huggingface import origin
from kubetron_trainer.huggingface.weights import CONFIG, config_differences, load_config
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.run_dir import RunDir

_WEIGHTS_FILE, _CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"


def write_adapter(plan: ExportPlan) -> None:
    """Writes the adapter's weights and its config in the draft."""
    adapters, contents, targets = AdapterWeights(plan), {}, set()
    for key, tensor in plan.architecture.tensors(plan.model).items():
        if adapter := adapters.read(key, tensor):
            down, up = (cast(key, matrix, plan.dtype) for matrix in adapter)
            for name, rows in split(tensor, up).items():
                module = name.removesuffix(".weight")
                targets.add(module.rpartition(".")[2])
                contents[f"base_model.model.{module}.lora_A.weight"] = down.clone()
                contents[f"base_model.model.{module}.lora_B.weight"] = rows
    save_safetensors(contents, plan.draft / _WEIGHTS_FILE)
    peft, base, pinned = plan.recipe.peft, adapter_base(plan), origin.read_revision(plan.run_dir)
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
    atomic.write_atomically(plan.draft / _CONFIG_FILE, json.dumps(config, indent=2) + "\n")


def adapter_base(plan: ExportPlan) -> str | None:
    """The `initFrom.huggingface` that the adapter was trained on.

    It is the checkpoint's: the recipe may have been edited since, and no weights are read to check it.
    Where that export has since been replaced, it is the run's copy.
    """
    name: str | None = plan.checkpoint.state.origin.get("huggingface")
    if name and not is_url(name) and base_copy.is_replaced(plan.run_dir, name):
        return str(plan.run_dir.absolute().base.export)
    return name


def ensure_base_is_unaltered(recipe: Recipe, run_dir: RunDir) -> None:
    """Refuses to export an adapter alone if `model` differs from its base's config.

    PEFT takes the base's own config, which would undo a stretched `rope` or any other change.
    """
    config, found = run_dir.origin / CONFIG, []
    if recipe.export.lora != "adapter":
        return
    if recipe.init_from.huggingface and config.exists():
        found = config_differences(read_config(load_config(config)), recipe)
    elif name := recipe.init_from.checkpoint:
        base = base_copy.find(run_dir, recipe, recipe.init_from.step) or earlier_stage(run_dir, name)
        if base and (theirs := trained_model(base)):
            found = listed_mismatches(theirs, recipe.model)
    if found:
        raise refusal(f"an adapter cannot change its base's config, and {', '.join(found)}; export it merged")
