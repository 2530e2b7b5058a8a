"""Every preset and variant, for pretraining and for each method of fine-tuning."""

from kubetron.recipe import presets
from kubetron.recipe.features import essential_options, without_droppable_options
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import Recipe

METHODS = {"lora": "lora", "full": "none"}


def _specs():
    for name in presets.names():
        tasks = {name: ({}, presets.load(name))}
        if presets.has_fine_tuning(name):
            for label, method in METHODS.items():
                task = {"task": "finetune", "peft": {"method": method}}
                tasks[f"{name}-{label}"] = task, presets.load_fine_tuning(name, method)
        for label, (task, preset) in tasks.items():
            for variant in ("default", *preset.variants):
                yield f"{label}-{variant}", {"preset": name, "variant": variant, **task}


SPECS = dict(_specs())
"""By names such as `llama3_8b-default` and `llama3_8b-lora-performance`."""


def edited(recipe, changes):
    """A resolved recipe with other values, which neither the defaults nor the rules see."""
    return Recipe.model_validate(merge(recipe.to_json(), changes))


def for_torch_kernels(recipe):
    """The recipe without what needs Transformer Engine. It has the same layout, and the same shapes."""
    precision = "bf16" if recipe.training.precision == "fp8" else recipe.training.precision
    plain = {"training": {"kernels": "torch", "precision": precision}, "optimizer": {"precisionAware": False}}
    dump = merge(recipe.to_json(), plain)
    for field, _ in essential_options(Recipe.model_validate(dump)):  # what `megatron` passes through
        _, section, name = field.split(".")
        del dump["megatron"][section][name]
    return without_droppable_options(Recipe.model_validate(dump))
