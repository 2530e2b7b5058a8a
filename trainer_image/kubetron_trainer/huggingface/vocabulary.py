"""The tokenizer that came with a model, beside the one that a recipe asks for."""

from pathlib import Path

import tokenizers

from kubetron.recipe.schema import data
from kubetron_trainer.data.tokenizer import load_tokenizer

RULES, WORD_LIST = "tokenizer.json", "vocab.txt"


def add_word_list(folder: Path) -> None:
    """The `wordpiece` type reads a file that transformers 5 no longer writes."""
    rules = None if (folder / WORD_LIST).exists() else _rules_in(folder)
    if rules and isinstance(rules.model, tokenizers.models.WordPiece):
        rules.model.save(str(folder), None)


def misread_token(folder: Path, chosen: data.Tokenizer) -> str | None:
    """A token of theirs that has another id in `chosen`. An instruct model may rename the special ones."""
    if chosen.type == "none" or (theirs := _rules_in(folder)) is None:
        return None
    ours, special = load_tokenizer(chosen), theirs.get_added_tokens_decoder()
    if ours.rules is None:
        return theirs.id_to_token(ours.size)  # bytes have no spelling to compare, and no token this high
    ids = ours.rules.get_vocab()
    misread = [
        token
        for token, number in theirs.get_vocab().items()
        if number not in special and ids.get(token) != number
    ]
    return min(misread, default=None)


def _rules_in(folder: Path) -> tokenizers.Tokenizer | None:
    try:
        return tokenizers.Tokenizer.from_file(str(folder / RULES))
    except Exception:  # which is all that the library raises; a run that needs the file will say so
        return None
