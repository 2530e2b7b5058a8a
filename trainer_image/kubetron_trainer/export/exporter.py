"""The three steps of an export, for the command and for the end of a run.

The three steps of an export: one process begins it, any number write, and the first ends it.

The export at the end of a run. All ranks share the writing, so that their devices soon go free.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError

from kubetron.huggingface.config import why_not_exportable
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.checkpoints import init_from
from kubetron_trainer.checkpoints.compatibility import as_text
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.export import request
from kubetron_trainer.export.assets import (
    ensure_base_is_unaltered,
    trained_on,
    write_adapter,
    write_configs,
    write_tokenizer,
)
from kubetron_trainer.export.request import ExportJob, choose_checkpoint, refusal
from kubetron_trainer.export.weights import TensorFiles, WriterResult
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn, check_weights
from kubetron_trainer.storage import atomic


def begin(job: ExportJob, warn: Warn) -> ExportJob:
    """Does all that can be refused before the long part, and returns the job with what it found."""
    recipe = job.recipe
    if reason := why_not_exportable(recipe):
        raise refusal(reason)
    for message in _caveats(job):
        warn(f"export: {message}")
    with _naming_failures(job.draft):
        TensorFiles(job).ensure_nothing_is_left_out()
        ensure_base_is_unaltered(recipe, job.run_dir)
        _ensure_same_vocabulary(job)
        if recipe.peft.is_on and not job.is_adapter:
            job = replace(job, base=init_from.find_base(recipe, job.run_dir, job.checkpoint))
            if isinstance(job.base, Pretrained):
                check_weights(job.base, recipe, warn)
        job.draft.mkdir(parents=True)
        return replace(job, ends=tuple(write_tokenizer(recipe, job.run_dir, job.draft)))


def write(job: ExportJob, writer: int, writers: int) -> WriterResult:
    if job.is_adapter:
        return WriterResult({})
    with _naming_failures(job.draft):
        return TensorFiles(job).write(writer, writers)


def complete(job: ExportJob, shares: list[WriterResult]) -> None:
    digest = as_text(sum(share.base_digest for share in shares))
    if job.base and digest != job.checkpoint.marker.position.base_digest:
        raise refusal(
            f"{job.base.path} holds other weights than the adapter was trained on; restore them, "
            "or export the adapter alone"
        )
    with _naming_failures(job.draft):
        if job.is_adapter:
            write_adapter(job)
        else:
            TensorFiles(job).complete(shares)
        write_configs(job)


def _ensure_same_vocabulary(job: ExportJob) -> None:
    saved, chosen = job.checkpoint.marker.position.vocabulary, job.recipe.data.tokenizer
    if saved and chosen.type != "none" and load_tokenizer(chosen).vocabulary() != saved:
        raise refusal(f"{chosen.path} has another vocabulary than the run was trained with; give its own")


def _caveats(job: ExportJob) -> Iterator[str]:
    if job.recipe.data.tokenizer.type == "none":
        yield "it has no tokenizer, since data.tokenizer.type is none"
    yield from job.architecture.export_warnings(job.recipe.model)
    if job.is_adapter and not trained_on(job):
        yield "the adapter names no base model; export the run in initFrom.checkpoint to get it"
    elif job.is_adapter and trained_on(job) != job.recipe.init_from.huggingface:
        yield f"the adapter names {trained_on(job)}, which it was trained on, and not today's initFrom"


@contextmanager
def _naming_failures(draft: Path) -> Iterator[None]:
    with hub.wrap_errors("export"):
        try:
            yield
        except SafetensorError as error:
            raise TrainingError(
                Cause.STORAGE_ERROR, f"export: cannot write in {draft} ({error}); make room"
            ) from None
        except (UnpicklingError, EOFError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
                raise
            raise refusal(f"the checkpoint is damaged ({str(error)[:200]}); export another step") from None


def dry_run(ctx: WorkerContext) -> None:
    """What would stop the export stops the run before it trains. Only rank 0 calls it."""
    recipe, target = ctx.recipe, ctx.run_dir.export
    if recipe.export.format == "none":
        return
    draft = request.draft_for(target, "gen-trial-")
    with atomic.writing(target), TemporaryDirectory(prefix=draft.name, dir=draft.parent) as scratch:
        request.ensure_replaceable(target, recipe, ctx.run_dir)
        with hub.wrap_errors("export"):
            ensure_base_is_unaltered(recipe, ctx.run_dir)
        try:
            write_tokenizer(recipe, ctx.run_dir, Path(scratch))
        except TrainingError as error:
            if error.cause is not Cause.DOWNLOAD_FAILED:  # an outage need not keep the devices waiting
                raise


def export_from_run(ctx: WorkerContext, on_rank_0: OnRankZero, warn: Warn) -> Path:
    """All ranks call it, once the last step is saved."""
    target = ctx.run_dir.export
    if job := on_rank_0(partial(_begin, ctx, target, warn)):
        shares: list[Any] = [None] * ctx.world_size
        dist.all_gather_object(shares, write(job, ctx.rank, ctx.world_size))
        on_rank_0(partial(_end, ctx, job, shares, target))
    return target


def _begin(ctx: WorkerContext, target: Path, warn: Warn) -> ExportJob | None:
    """None if this very export is there already."""
    recipe, draft = ctx.recipe, request.draft_for(target, f"gen-{ctx.generation}")
    with atomic.writing(target):
        ctx.ensure_newest()
        request.ensure_replaceable(target, recipe, ctx.run_dir)
        request.remove_drafts(target, "gen-*")
        job = ExportJob(recipe, ctx.run_dir, choose_checkpoint(recipe, ctx.run_dir, warn), draft)
        if request.marker_in(target) == request.marker_for(job):
            return None
    return begin(job, warn)


def _end(ctx: WorkerContext, job: ExportJob, shares: list[WriterResult], target: Path) -> None:
    complete(job, shares)
    with atomic.writing(target):
        ctx.ensure_newest()
        request.publish(job, target)
    print(f"exported step {job.checkpoint.step} to {target}", flush=True)
