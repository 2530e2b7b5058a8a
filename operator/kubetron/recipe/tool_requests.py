"""What `kubetron data` and `kubetron export` pass to the trainer's tools."""

from typing import Literal

from kubetron.recipe.base import Count, Json, Section
from kubetron.recipe.schema.data import Tokenizer

EXACT_CHUNKS = 32_768  # about where an exact search becomes slower than an approximate one


class DataPrepareRequest(Section):
    """The arguments of `kubetron data prepare`."""

    output: str
    tokenizer: Tokenizer
    text_field: str
    sentences: bool
    format: Literal["text", "chat"] = "text"
    chat_template: str | None = None
    chat_template_arguments: Json = {}  # noqa: RUF012
    workers: Count
    overwrite: bool


class RetroIndexRequest(Section):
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


class ExportRequest(Section):
    """What `kubetron export` asks of the trainer."""

    run: str
    output: str
    settings: Json
    """Fields of Export, to lay over the run's own."""
    step: int
    base: str | None
    tokenizer: str | None
    overwrite: bool
