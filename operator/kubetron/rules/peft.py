"""Fine-tuning needs weights to start from, and an adapter needs layers that it can go beside."""

from kubetron.recipe.layers import lora_targets
from kubetron.recipe.problems import Problem, either
from kubetron.recipe.schema.finetune import Peft
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, rule


@rule
def fine_tuning_has_weights_to_start_from(recipe: Recipe) -> Problems:
    origin = recipe.init_from
    if (recipe.task == "finetune" or recipe.peft.is_on) and not (origin.huggingface or origin.checkpoint):
        yield Problem(
            "initFrom",
            "without it, fine-tuning would start from random weights",
            "set initFrom.huggingface or initFrom.checkpoint",
        )


@rule
def adapter_options_have_an_adapter(recipe: Recipe) -> Problems:
    if not recipe.peft.is_on and recipe.peft != Peft():
        yield Problem("peft.method", "none would ignore the rest of peft", "use lora, or remove the rest")


@rule
def adapter_suits_the_run(recipe: Recipe) -> Problems:
    obstacles = [
        ("peft.method", not recipe.model.traits.supports_lora, "LoRA is for the gpt family", "use none"),
        ("model.mtp.layers", recipe.model.mtp.layers, "LoRA does not train prediction layers", "use 0"),
        (
            "parallelism.fsdp",
            recipe.parallelism.fsdp,
            "Kubetron does not shard frozen weights",
            "turn it off",
        ),
        (
            "communication.deferEmbeddingGrad",
            recipe.communication.defer_embedding_grad,
            "under LoRA the output layer has no gradient to defer",
            "turn it off",
        ),
        (
            "initFrom.load",
            recipe.init_from.load != "weights",
            "an adapter starts with an optimizer of its own",
            "use weights",
        ),
    ]
    for field, applies, message, fix in obstacles:
        if applies and recipe.peft.is_on:
            yield Problem(field, message, fix)


@rule
def targets_are_in_the_model(recipe: Recipe) -> Problems:
    if not recipe.peft.is_on:
        return
    layers = lora_targets(recipe.model)
    for target in dict.fromkeys(recipe.peft.targets or ()):
        if target not in layers:
            is_expert = target.startswith("linear_fc")
            reason = "takes no adapter in a model with experts" if is_expert else "is not in this model"
            yield Problem("peft.targets", f"{target} {reason}", f"choose from {either(layers)}")
