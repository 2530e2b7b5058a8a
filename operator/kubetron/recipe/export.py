"""The model that a finished run leaves for serving."""

from typing import Literal

from pydantic import Field

from kubetron.recipe.section import Count, Json, Section


class Export(Section):
    format: Literal["none", "huggingface"] = "none"
    """`huggingface` writes safetensors, config and tokenizer to `export/` in the run's folder."""
    lora: Literal["merged", "adapter"] = "merged"
    """`merged` is a whole model. `adapter` is the adapter alone, in PEFT's format."""
    source: Literal["last", "best"] = Field("last", alias="from")
    """The checkpoint to export. `best` has the lowest checkpoint.monitor, and needs checkpoint.keepBest."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The type of the weights. `auto` is the one that they were trained in."""
    shard_size_mib: Count = Field(2048, alias="shardSizeMiB")
    """The largest file, unless one tensor is larger. An exporting worker holds one file in memory."""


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
