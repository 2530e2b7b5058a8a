"""The stages' part in `checkpoint.copyTo`: they fetch a lost folder, and finish a copy with no GPU held."""

import time
from contextlib import closing
from functools import partial

from kubetron.report import Activity
from kubetron_trainer import hub
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.copies import background
from kubetron_trainer.copies.copier import Copier
from kubetron_trainer.copies.lease import RENEW_SECONDS
from kubetron_trainer.copies.restore import open_copy
from kubetron_trainer.copies.upload import repeating
from kubetron_trainer.stages.reporter import StageReporter
from kubetron_trainer.storage import ownership

PATIENCE_SECONDS = 120  # with a store that fails, after which the status says what it lacks


def fetch_copy(ctx: WorkerContext, reporter: StageReporter) -> None:
    """Checks the store, and rebuilds the folder from it if need be."""
    if ctx.recipe.checkpoint.copy_to and reporter.is_first:
        reporter.begin(Activity.DOWNLOADING)
        hub.patiently(partial(open_copy, ctx.run_dir, ctx.launch, reporter.warn))


def upload(ctx: WorkerContext, reporter: StageReporter) -> str:
    """The upload stage, and the export stage of a run that has no export."""
    with closing(ownership.lock_own_folder(ctx.run_dir, ctx.launch.owner.uid)):
        return finish_copy(ctx, reporter, ctx.run_dir.fence.newest())


def finish_copy(ctx: WorkerContext, reporter: StageReporter, generation: int) -> str:
    """Copies what the store lacks, until a later generation takes over. Returns a phrase for the outcome."""
    run_dir, failing_since = ctx.run_dir, None
    copier = Copier(ctx.launch, run_dir, ensure_newest=partial(run_dir.fence.ensure_newest, generation))

    def tell() -> None:
        reporter.update(copy_status=copier.status)

    reporter.begin(Activity.SAVING)
    with repeating(RENEW_SECONDS, copier.lease.renew), repeating(1, tell):
        while not copier.catch_up():
            failing_since = failing_since or time.monotonic()
            if time.monotonic() - failing_since >= PATIENCE_SECONDS:
                break
            time.sleep(background.PAUSE_SECONDS)
        else:
            copier.prune_folder()
    copier.lease.renew(is_active=False)
    tell()
    newest = run_dir.checkpoints.newest()
    saved = newest.as_report() if newest else None
    lacking = copier.status.shortfall(saved, has_export=bool(reporter.report.export))
    return lacking or f"the copy in {copier.status.url} is up to date"
