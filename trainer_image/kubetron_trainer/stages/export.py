"""The export stage: writes a finished run's `export/` from its checkpoint, in one process."""

from contextlib import closing
from dataclasses import replace

from kubetron.report import Activity, Cause
from kubetron_trainer.contract import Exported, WorkerContext, alone
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.export import exporter, folder
from kubetron_trainer.stages.copying import finish_copy, upload
from kubetron_trainer.stages.reporter import StageReporter
from kubetron_trainer.storage import ownership
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.training import data_setup


def export(ctx: WorkerContext, reporter: StageReporter) -> str:
    """Returns a phrase for what was exported."""
    copy_to = ctx.recipe.checkpoint.copy_to
    if not reporter.is_first or ctx.recipe.export.format == "none":
        return upload(ctx, reporter) if reporter.is_first and copy_to else "there is nothing to export"
    run_dir = ctx.run_dir
    with closing(ownership.lock_own_folder(run_dir, ctx.launch.owner.uid)):
        checkpoint = _last_checkpoint(ctx)
        # A generation of its own, so that no earlier pod can publish an export or prune what this one reads.
        ctx = replace(ctx, generation=run_dir.fence.claim_first())
        reporter.begin(Activity.EXPORTING)
        with run_dir.checkpoints.noting_failed_loads(ctx.generation):
            ctx = data_setup.settle_tokenizer(ctx, reporter, alone, checkpoint)
            target = exporter.export_from_run(ctx, alone, reporter.warn)
        reporter.send(Exported(target))
        copied = f"; {finish_copy(ctx, reporter, ctx.generation)}" if copy_to else ""
    marker = folder.read_marker(target)
    assert marker
    return f"step {marker.step} is in {target}{copied}"


def _last_checkpoint(ctx: WorkerContext) -> CommittedCheckpoint:
    """That of the run's last step. Where it is lost, an earlier one must not be served in its place."""
    store, recipe = ctx.run_dir.checkpoints, ctx.recipe
    newest = store.newest(ignore_divergence=recipe.recovery.ignores_divergence)
    result = ctx.run_dir.last_result()
    steps = recipe.training.given_steps or (result.progress.steps if result and result.progress else 0)
    if newest and newest.step >= steps:
        return newest
    damages = store.damages(after=newest)
    why = damages[0] if damages else "it is gone"
    raise TrainingError(
        Cause.DAMAGED_CHECKPOINT if damages else Cause.FOLDER_MISMATCH,
        f"export: {ctx.run_dir} has no whole checkpoint of the run's last step ({why}); restore it, or have "
        "the last steps trained again: raise attempt",
        is_final=True,
    )
