"""The export at the end of a run. All ranks share the writing, so that their devices soon go free."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist

from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.contract import Assignment, OnRankZero, TrainingError
from kubetron_trainer.export import folder, steps
from kubetron_trainer.export.adapter import ensure_base_is_unaltered
from kubetron_trainer.export.job import Job, choose_checkpoint
from kubetron_trainer.export.tensor_files import Share
from kubetron_trainer.export.tokenizer import write_tokenizer
from kubetron_trainer.huggingface.pretrained import Warn
from kubetron_trainer.storage import atomic, fence


def rehearse(assignment: Assignment) -> None:
    """What would stop the export stops the run before it trains. Only rank 0 calls it."""
    recipe, target = assignment.recipe, assignment.folder / folder.FOLDER
    if recipe.export.format == "none":
        return
    draft = folder.draft_for(target, "gen-trial-")
    with atomic.writing(target), TemporaryDirectory(prefix=draft.name, dir=draft.parent) as scratch:
        folder.ensure_replaceable(target, recipe, assignment.folder)
        with hub.blaming("export"):
            ensure_base_is_unaltered(recipe, assignment.folder)
        try:
            write_tokenizer(recipe, assignment.folder, Path(scratch))
        except TrainingError as error:
            if error.cause is not Cause.DOWNLOAD_FAILED:  # an outage need not keep the devices waiting
                raise


def export(assignment: Assignment, on_rank_0: OnRankZero, warn: Warn) -> Path:
    """All ranks call it, once the last step is saved."""
    target = assignment.folder / folder.FOLDER
    if job := on_rank_0(partial(_begin, assignment, target, warn)):
        shares: list[Any] = [None] * assignment.world_size
        dist.all_gather_object(shares, steps.write(job, assignment.rank, assignment.world_size))
        on_rank_0(partial(_end, assignment, job, shares, target))
    return target


def _begin(assignment: Assignment, target: Path, warn: Warn) -> Job | None:
    """None if this very export is there already."""
    recipe, draft = assignment.recipe, folder.draft_for(target, f"gen-{assignment.generation}")
    with atomic.writing(target):
        fence.ensure_newest(assignment.folder, assignment.generation)
        folder.ensure_replaceable(target, recipe, assignment.folder)
        folder.remove_drafts(target, "gen-*")
        job = Job(recipe, assignment.folder, choose_checkpoint(recipe, assignment.folder, warn), draft)
        if folder.marker_in(target) == folder.marker_for(job):
            return None
    return steps.begin(job, warn)


def _end(assignment: Assignment, job: Job, shares: list[Share], target: Path) -> None:
    steps.complete(job, shares)
    with atomic.writing(target):
        fence.ensure_newest(assignment.folder, assignment.generation)
        folder.publish(job, target)
    print(f"exported step {job.checkpoint.step} to {target}", flush=True)
