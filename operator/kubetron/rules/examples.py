"""What data of prompts and answers needs, whose sequences differ in length."""

from kubetron.recipe.features import option_for_one_length
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.data import Data
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule

SHORTEST_SEQUENCE = 4


@rule
def examples_suit_the_model(recipe: Recipe) -> Problems:
    data = recipe.data
    if not data.has_examples:
        return
    if recipe.model.family != "gpt":
        fix = "use retro" if recipe.model.family == "retro" else "use text or indexed"
        yield Problem("data.format", f"{data.format} is for the gpt family", fix)
    elif data.tokenizer.type == "none":
        yield Problem(
            "data.tokenizer.type", f"{data.format} needs a tokenizer", "use huggingface, with a path"
        )
    elif data.format == "chat" and data.tokenizer.type != "huggingface":
        message = f"chat needs a chat template, and {data.tokenizer.type} has none"
        yield Problem("data.tokenizer.type", message, "use huggingface, with a path")
    if recipe.model.mtp.layers and not recipe.peft.is_on:  # LoRA has a rule of its own
        yield Problem("model.mtp.layers", f"prediction layers do not train on {data.format} data", "use 0")
    if recipe.model.moe.capacity_factor:
        message = f"the padding of {data.format} data would use up the experts' capacity"
        yield Problem("model.moe.capacityFactor", message, "use 0")
    if recipe.training.sequence_length < SHORTEST_SEQUENCE:
        message = "it leaves no room for a prompt and its answer"
        yield Problem("training.sequenceLength", message, f"use at least {SHORTEST_SEQUENCE}")


@rule
def chat_ends_in_a_token_that_the_model_knows(recipe: Recipe) -> Problems:
    origin, data = recipe.init_from.huggingface, recipe.data
    if recipe.peft.is_on and data.format == "chat" and origin and data.tokenizer.path not in (origin, None):
        yield Problem(
            "data.tokenizer.path",
            f"LoRA freezes the output layer, so if {origin} never trained the token that ends a turn in this"
            " template, it can hardly learn to stop",
            "start from the instruct model, use peft.method none, or end turns in the base's own end token",
            is_warning=True,
        )


@rule
def hub_data_comes_split(recipe: Recipe) -> Problems:
    if recipe.data.is_on_the_hub and recipe.data.split != Data().split:
        yield Problem("data.split", "the hub's SQuAD has its own splits", "remove it, or give data.sources")


@rule
def packing_has_examples_and_room(recipe: Recipe) -> Problems:
    data, size = recipe.data, recipe.parallelism.context
    if data.packing and not data.has_examples:
        yield Problem("data.packing", f"format {data.format} has no examples to pack", "remove it")
    elif data.packing and size > 1 and (option := option_for_one_length(recipe)):
        yield Problem(
            "data.packing",
            f"over {size} context-parallel ranks packed sequences vary in length, and {option} cannot",
            "do without one of the three",
        )
