"""`kubetron export`: the trainer's exporter, as a process of its own."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kubetron.cli.options import UsageError
from kubetron.cli.runners.tools import exec_module, require_extra


class LoraChoice(StrEnum):
    """The values of `--lora`."""

    MERGED = "merged"
    ADAPTER = "adapter"


class WeightsChoice(StrEnum):
    """The values of `--from`."""

    LAST = "last"
    BEST = "best"


class PrecisionChoice(StrEnum):
    """The values of `--precision`."""

    AUTO = "auto"
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or the URL of its copy.")],
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: export/ in RUN.")] = None,
    lora: Annotated[LoraChoice | None, typer.Option(help="A whole model, or the adapter for PEFT.")] = None,
    source: Annotated[WeightsChoice | None, typer.Option("--from", help="Which checkpoint.")] = None,
    step: Annotated[int | None, typer.Option(min=1, metavar="N", help="In place of --from.")] = None,
    precision: Annotated[PrecisionChoice | None, typer.Option(help="auto is that of training.")] = None,
    shard_size_mib: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="The largest file.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where an adapter's frozen weights are now.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the run's tokenizer is now.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a checkpoint for transformers and vLLM. Defaults come from the run's `export`."""
    from kubetron.recipe.pod_contract import EXPORT_FOLDER
    from kubetron.recipe.schema.urls import is_url
    from kubetron.recipe.tool_requests import ExportRequest

    if step and source:
        raise UsageError("--step and --from both choose the checkpoint; give one")
    if is_url(run) and not output:
        raise UsageError("a copy in an object store is exported to a folder here; give --output")
    require_extra("trainer", "torch", "megatron", "safetensors")
    settings = {"lora": lora, "from": source, "precision": precision, "shardSizeMiB": shard_size_mib}
    request = ExportRequest(
        run=run,
        output=str(output or Path(run, EXPORT_FOLDER)),
        settings=settings,
        step=step or 0,
        base=base,
        tokenizer=tokenizer,
        overwrite=overwrite,
    )
    exec_module("kubetron_trainer.export", request.model_dump_json())
