"""The steps of an export, for the command and for the end of a run.

One process calls `begin`, any number `write`, and the first `complete`. The export stage does all three. A
run that has none exports itself, and all ranks share the writing, so that their devices are soon free.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist
from safetensors import SafetensorError

from kubetron.huggingface.config import why_not_exportable
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.checkpoints import init_from
from kubetron_trainer.checkpoints.base_digest import format_digest
from kubetron_trainer.checkpoints.vocabulary import has_same_vocabulary, with_trained_documents
from kubetron_trainer.contract import OnRankZero, StageListener, WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.export import folder
from kubetron_trainer.export.adapter import adapter_base, ensure_base_is_unaltered, write_adapter
from kubetron_trainer.export.assets import write_configs
from kubetron_trainer.export.plan import ExportPlan, choose_checkpoint, refusal
from kubetron_trainer.export.tokenizer import write_tokenizer
from kubetron_trainer.export.weights import SafetensorsWriter, WriterResult
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn, check_weights
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.history import trained_spec


def begin(plan: ExportPlan, warn: Warn) -> ExportPlan:
    """Does all that can be refused before the long part, and returns the plan with what it found."""
    recipe = plan.recipe
    if reason := why_not_exportable(recipe):
        raise refusal(reason)
    for message in _warnings(plan):
        warn(f"export: {message}")
    with _wrap_errors(plan.draft):
        SafetensorsWriter(plan).ensure_nothing_is_left_out()
        ensure_base_is_unaltered(recipe, plan.run_dir)
        _ensure_same_vocabulary(plan)
        if recipe.peft.is_on and not plan.is_adapter:
            plan = replace(plan, base=init_from.find_base(recipe, plan.run_dir, plan.checkpoint))
            if isinstance(plan.base, Pretrained):
                check_weights(plan.base, recipe, warn)
        recipe = with_trained_documents(recipe, plan.checkpoint)
        plan.draft.mkdir(parents=True)
        return replace(plan, eos_ids=tuple(write_tokenizer(recipe, plan.run_dir, plan.draft)))


def write(plan: ExportPlan, writer: int, writers: int, stage: StageListener | None = None) -> WriterResult:
    """Writes one writer's share of the weights in the draft."""
    if plan.is_adapter:
        return WriterResult({})
    with _wrap_errors(plan.draft):
        return SafetensorsWriter(plan).write(writer, writers, stage)


def complete(plan: ExportPlan, results: list[WriterResult]) -> None:
    """Checks what the writers did, and adds the index or the adapter, and the configs."""
    digest = format_digest(sum(result.base_digest for result in results))
    if plan.base and digest != plan.checkpoint.state.base_digest:
        raise refusal(
            f"{plan.base.path} holds other weights than the adapter was trained on; restore them, "
            "or export the adapter alone"
        )
    with _wrap_errors(plan.draft):
        if plan.is_adapter:
            write_adapter(plan)
        else:
            SafetensorsWriter(plan).complete(results)
        write_configs(plan)


def dry_run(ctx: WorkerContext) -> None:
    """Tries what could stop the export, so that it stops the run before it trains. Only rank 0 calls it."""
    recipe, target = ctx.recipe, ctx.run_dir.export
    if recipe.export.format == "none":
        return
    draft = folder.draft_for(target, "gen-trial-")
    with atomic.writing(target), TemporaryDirectory(prefix=draft.name, dir=draft.parent) as scratch:
        folder.ensure_replaceable(target, recipe, ctx.run_dir)
        with hub.wrap_errors("export"):
            ensure_base_is_unaltered(recipe, ctx.run_dir)
        try:
            with hub.waiting(0):
                write_tokenizer(recipe, ctx.run_dir, Path(scratch))
        except TrainingError as error:
            if error.cause is not Cause.DOWNLOAD_FAILED:  # an outage need not keep the devices waiting
                raise


def export_from_run(ctx: WorkerContext, on_rank_0: OnRankZero, warn: Warn) -> Path:
    """Exports to the run's `export/`. All ranks call it, once the last step is saved."""
    target = ctx.run_dir.export
    if plan := on_rank_0(partial(_begin_in_run, ctx, target, warn)):
        results = [write(plan, ctx.rank, ctx.world_size, ctx.stage)] * ctx.world_size
        if ctx.world_size > 1:
            dist.all_gather_object(results, results[0])
        on_rank_0(partial(_publish_in_run, ctx, plan, results, target, warn))
    return target


def _begin_in_run(ctx: WorkerContext, target: Path, warn: Warn) -> ExportPlan | None:
    """None if this very export is there already."""
    recipe, draft = ctx.recipe, folder.draft_for(target, f"gen-{ctx.generation}")
    with atomic.writing(target):
        ctx.ensure_newest()
        folder.ensure_replaceable(target, recipe, ctx.run_dir)
        folder.remove_drafts(target, "gen-([0-9]+|trial-[a-z0-9_]+)")
        checkpoint = choose_checkpoint(recipe, ctx.run_dir, warn)
        trained = Recipe.model_validate(trained_spec(checkpoint)).training  # the best may predate an edit
        plan = ExportPlan(recipe.model_copy(update={"training": trained}), ctx.run_dir, checkpoint, draft)
        if folder.holds(target, plan):
            return None
    return begin(plan, warn)


def _publish_in_run(
    ctx: WorkerContext, plan: ExportPlan, results: list[WriterResult], target: Path, warn: Warn
) -> None:
    complete(plan, results)
    with atomic.writing(target):
        ctx.ensure_newest()
        folder.publish(plan, target, warn)
    print(f"exported step {plan.checkpoint.step} to {target}", flush=True)


def _ensure_same_vocabulary(plan: ExportPlan) -> None:
    chosen = plan.recipe.data.tokenizer
    if not has_same_vocabulary(plan.checkpoint, plan.recipe, "", is_own=True):
        raise refusal(f"{chosen.path} has another vocabulary than the run was trained with; give its own")


def _warnings(plan: ExportPlan) -> Iterator[str]:
    if plan.recipe.data.tokenizer.type == "none":
        yield "it has no tokenizer, since data.tokenizer.type is none"
    yield from plan.architecture.export_warnings(plan.recipe.model)
    if plan.is_adapter and not adapter_base(plan):
        yield "the adapter names no base model; export the run in initFrom.checkpoint to get it"
    elif plan.is_adapter and adapter_base(plan) != plan.recipe.init_from.huggingface:
        yield f"the adapter names {adapter_base(plan)}, which it was trained on, and not today's initFrom"


@contextmanager
def _wrap_errors(draft: Path) -> Iterator[None]:
    with hub.wrap_errors("export"):
        try:
            yield
        except SafetensorError as error:
            raise TrainingError(
                Cause.STORAGE_ERROR, f"export: cannot write in {draft} ({error}); make room"
            ) from None
