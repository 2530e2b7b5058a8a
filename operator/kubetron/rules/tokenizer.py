"""The tokenizer must be fully named, and suit the model."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.data import BYTES_VOCAB_SIZE
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule

SHORTEST_BERT_SEQUENCE = 8  # three special tokens, and enough of two sentences to mask one token


@rule
def tokenizer_is_usable(recipe: Recipe) -> Problems:
    tokenizer, vocab_size = recipe.data.tokenizer, recipe.model.vocab_size
    if tokenizer.has_files and not tokenizer.path:
        yield Problem(
            "data.tokenizer.path", f"it is required with type {tokenizer.type}", "give a hub id or a folder"
        )
    elif tokenizer.path and not tokenizer.has_files:
        yield Problem(
            "data.tokenizer.path",
            f"type {tokenizer.type} reads no files",
            "remove it, or use type huggingface, gpt2 or wordpiece",
        )
    elif tokenizer.type == "none" and recipe.data.format == "text" and recipe.model.family != "bert":
        yield Problem(
            "data.tokenizer.type", "text needs a tokenizer", "use bytes, or huggingface with a path"
        )
    if tokenizer.lowercase is not None and tokenizer.type != "wordpiece":
        yield Problem("data.tokenizer.lowercase", "only type wordpiece has this choice", "remove it")
    if tokenizer.type == "bytes" and vocab_size < BYTES_VOCAB_SIZE:
        yield Problem(
            "model.vocabSize",
            f"{vocab_size} is less than the tokenizer's 256 bytes + 1 end of document = {BYTES_VOCAB_SIZE}",
            f"use at least {BYTES_VOCAB_SIZE}",
        )


@rule
def bert_can_mask_its_data(recipe: Recipe) -> Problems:
    if recipe.model.family != "bert":
        return
    if recipe.data.format != "mock" and recipe.data.tokenizer.type != "wordpiece":
        yield Problem(
            "data.tokenizer.type",
            "BERT masks whole words, and needs [CLS], [SEP] and [MASK]",
            "use wordpiece, with a path",
        )
    if recipe.training.sequence_length < SHORTEST_BERT_SEQUENCE:
        yield Problem(
            "training.sequenceLength",
            "it leaves BERT no room for two sentences",
            f"use at least {SHORTEST_BERT_SEQUENCE}",
        )
