"""The data and the tokenizer must be fully named, and suit the model."""

from kubetron.recipe.data import BYTES_VOCAB_SIZE
from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def sources_suit_the_format(recipe: Recipe) -> Problems:
    data = recipe.data
    if data.format == "mock" and data.sources:
        yield Problem(
            "data.format",
            "mock would ignore data.sources and train on noise",
            "use text, or remove the sources",
        )
    if data.format != "mock" and not data.sources:
        yield Problem(
            "data.sources", f"format {data.format} has nothing to read", "add one, as [{path: /data/web}]"
        )


@rule
def each_source_is_one_thing(recipe: Recipe) -> Problems:
    sources = recipe.data.sources
    is_weighted = any(source.weight for source in sources)
    for index, source in enumerate(sources):
        if bool(source.path) == bool(source.sample):
            yield Problem(f"data.sources[{index}]", "it needs either path or sample", "give one of them")
        if is_weighted and not source.weight:
            yield Problem(
                f"data.sources[{index}].weight", "other sources have a weight", "give all one, or none"
            )


@rule
def split_has_what_is_used(recipe: Recipe) -> Problems:
    train, validation, _ = recipe.data.split
    if not train:
        yield Problem(
            "data.split", "it leaves nothing to train on", "raise its first number, as in [98, 1, 1]"
        )
    if recipe.evaluation.every_steps and not validation:
        yield Problem(
            "evaluation.everySteps",
            "data.split leaves nothing to evaluate on",
            "set it to 0, or raise the split's second number",
        )


@rule
def tokenizer_is_usable(recipe: Recipe) -> Problems:
    tokenizer, vocab_size = recipe.data.tokenizer, recipe.model.vocab_size
    if tokenizer.type == "huggingface" and not tokenizer.path:
        yield Problem(
            "data.tokenizer.path", "it is required with type huggingface", "give a hub id or a folder"
        )
    elif tokenizer.type != "huggingface" and tokenizer.path:
        yield Problem(
            "data.tokenizer.path",
            f"type {tokenizer.type} reads no files",
            "remove it, or use type huggingface",
        )
    elif tokenizer.type == "none" and recipe.data.format == "text":
        yield Problem(
            "data.tokenizer.type", "text needs a tokenizer", "use bytes, or huggingface with a path"
        )
    if tokenizer.type == "bytes" and vocab_size < BYTES_VOCAB_SIZE:
        yield Problem(
            "model.vocabSize",
            f"{vocab_size} is less than the tokenizer's 256 bytes + 1 end of document = {BYTES_VOCAB_SIZE}",
            f"use at least {BYTES_VOCAB_SIZE}",
        )
