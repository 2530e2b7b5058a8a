"""The prepare stage: all that a run does before its first step and that needs no model.

It adds to caches, or fills an empty folder from its copy, and changes nothing else, so it may run beside the
training of an earlier launch, and beside a stale copy of itself. It takes no generation and records no
launch: the training pods do both, after they have made the same checks again on what they find ready.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from kubetron.report import Activity
from kubetron.stages import has_corpus
from kubetron_trainer.checkpoints import compatibility, init_from
from kubetron_trainer.contract import WorkerContext, alone
from kubetron_trainer.data.counts import counted
from kubetron_trainer.data.types import Splits
from kubetron_trainer.data_formats import check_files
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.export import exporter
from kubetron_trainer.stages.copying import fetch_copy
from kubetron_trainer.stages.reporter import StageReporter
from kubetron_trainer.storage import atomic, ownership
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.training import data_setup, run


def prepare(ctx: WorkerContext, reporter: StageReporter) -> str:
    """Returns a phrase for what is ready."""
    if not (reporter.is_first or has_corpus(ctx.recipe)):
        return "there is nothing to share, and the first pod does it all"
    run_dir = ctx.run_dir
    fetch_copy(ctx, reporter)
    checkpoint = ownership.ensure_usable(run_dir, ctx.launch)
    if checkpoint:
        compatibility.ensure_same_architecture(checkpoint, ctx.recipe)
        compatibility.ensure_same_adapter(checkpoint, ctx.recipe)
    run_dir.path.mkdir(parents=True, exist_ok=True)
    with _undone_on_refusal(run_dir, reporter), TemporaryDirectory(prefix="kubetron-") as scratch:
        if checkpoint:
            return _prepare(ctx, reporter, checkpoint)
        own_origin = _with_origin_in(Path(scratch), run_dir)
        summary = _prepare(replace(ctx, run_dir=own_origin), reporter, None)
        _keep_origin(own_origin.origin, run_dir)
    return summary


def _prepare(ctx: WorkerContext, reporter: StageReporter, checkpoint: CommittedCheckpoint | None) -> str:
    """Follows `run_rank`, so that it refuses what that would, and nothing else."""
    reporter.begin(Activity.PREPARING_DATA)
    ctx = data_setup.settle_tokenizer(ctx, reporter, alone, checkpoint)
    ctx = replace(ctx, done=data_setup.steps_done(ctx, checkpoint))
    ctx, splits = run.settle_length(ctx, reporter, alone)
    if checkpoint:
        ownership.ensure_can_go_on(checkpoint, ctx.launch, ctx.recipe.training.steps)
        if run.has_nothing_to_do(checkpoint, ctx.done, ctx.recipe):
            if not splits:
                check_files(ctx)
            return "the run has made its steps, and needs no data"
    if reporter.is_first:
        exporter.dry_run(ctx)
    splits = data_setup.open_data(ctx, reporter, alone, checkpoint, splits)
    run.log_sources(ctx, splits)
    if ctx.recipe.init_from.huggingface or ctx.recipe.init_from.checkpoint:
        reporter.begin(Activity.DOWNLOADING)
    base = init_from.choose_base(ctx, reporter, checkpoint)
    return (
        " and ".join(filter(None, [_describe(splits), "the starting weights" if base else None]))
        or "nothing was needed"
    )


def _describe(splits: Splits) -> str | None:
    if not splits.sources:
        return None
    tokens = sum(source.counts.tokens for source in splits.sources)
    return f"{counted(tokens, 'token')} in {counted(len(splits.sources), 'source')}"


def _with_origin_in(scratch: Path, run_dir: RunDir) -> RunDir:
    """The run's folder with a private copy of its `origin/`, which a launch without a checkpoint rewrites."""
    with suppress(FileNotFoundError, shutil.Error):  # it has none, or a training pod is rewriting it
        shutil.copytree(run_dir.origin, scratch / "origin", ignore=shutil.ignore_patterns("*.safetensors"))
    return replace(run_dir, other_origin=scratch / "origin")


def _keep_origin(found: Path, run_dir: RunDir) -> None:
    """Pins the commit that was downloaded, or a branch that moves would leave the download to the GPUs."""
    if found.exists() and not ownership.is_trained(run_dir):
        with suppress(OSError), atomic.drafting(run_dir.origin, replace=False) as draft:
            shutil.copytree(found, draft)


@contextmanager
def _undone_on_refusal(run_dir: RunDir, reporter: StageReporter) -> Iterator[None]:
    """Removes what a refused launch has added to a folder in which something has been trained.

    After a full volume or a long outage the same launch is tried again, so its work is kept.
    """
    caches = (run_dir.data_cache, run_dir.hf_home.parent)
    is_watched = reporter.is_first and ownership.is_trained(run_dir)
    before = {path for cache in caches if is_watched for path in _paths_in(cache)}
    try:
        yield
    except TrainingError as error:
        if is_watched and not error.cause.is_retried:
            for path in sorted({path for cache in caches for path in _paths_in(cache)} - before):
                with suppress(OSError):
                    atomic.discard(path)
        raise


def _paths_in(folder: Path) -> list[Path]:
    return [folder, *folder.rglob("*")] if folder.exists() else []
