"""What `kubetron data` asks of the trainer."""

from typing import Literal

from kubetron.recipe.base import Count, Section
from kubetron.recipe.schema.data import Tokenizer

EXACT_CHUNKS = 32_768  # about where an exact search becomes slower than an approximate one


class Preparation(Section):
    """The arguments of `kubetron data prepare`."""

    output: str
    tokenizer: Tokenizer
    text_field: str
    sentences: bool
    workers: Count
    overwrite: bool


class Indexing(Section):
    """The arguments of `kubetron data retro-index`."""

    output: str
    tokenizer: Tokenizer
    text_field: str
    encoder: str
    chunk_size: Count
    neighbors: Count
    training_share: float
    search: Literal["auto", "exact", "approximate"]
    probes: Count
    batch_size: Count
    device: str | None
    overwrite: bool
