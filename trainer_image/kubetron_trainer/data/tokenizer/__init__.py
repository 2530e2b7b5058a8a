"""Tokenizers: `loading` makes a `TextTokenizer` from the recipe's choice, and that turns text into ids."""

from kubetron_trainer.data.tokenizer.loading import (
    load_tokenizer,
    local_tokenizer_for,
    tokenizer_for,
    with_documents,
)
from kubetron_trainer.data.tokenizer.text import TextTokenizer

__all__ = ["TextTokenizer", "load_tokenizer", "local_tokenizer_for", "tokenizer_for", "with_documents"]
