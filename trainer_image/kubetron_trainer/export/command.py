"""`kubetron export`: one process, which needs no GPU."""

import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from kubetron.recipe.launch import spec_in
from kubetron.recipe.merge import merge
from kubetron.recipe.parsing import parse_section
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.recipe.tool_requests import ExportRequest
from kubetron_trainer import hub
from kubetron_trainer.checkpoints import base_copy
from kubetron_trainer.copies.remote import RemoteRun, age_of
from kubetron_trainer.copies.restore import fetch_kept
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.export import exporter
from kubetron_trainer.export.folder import draft_for, ensure_replaceable, publish, read_marker
from kubetron_trainer.export.plan import ExportPlan, choose_checkpoint, refusal
from kubetron_trainer.huggingface import origin
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn
from kubetron_trainer.storage import atomic, checkpoint_store, retention
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.damage import DamagedContentError
from kubetron_trainer.storage.history import trained_spec
from kubetron_trainer.storage.object_store import StoreClient
from kubetron_trainer.storage.pins import pinned
from kubetron_trainer.storage.run_dir import RunDir

_MOST_FINDINGS = 8  # a machine that misreads would find damage without end


def export(request: ExportRequest, warn: Warn) -> ExportPlan:
    """Exports a run as the command asks, and returns what was exported."""
    if is_url(request.run):
        return _export_copy(request, warn)
    run_dir, warn_once = RunDir(Path(request.run).absolute()), cache(warn)
    while True:
        try:
            return _export(request, run_dir, warn_once)
        except DamagedContentError as damage:  # the next try passes that checkpoint over, or refuses
            if len(run_dir.known_damage) >= _MOST_FINDINGS:
                raise refusal(f"{damage}, and much else is damaged; check the volume") from None
            run_dir = replace(run_dir, known_damage=(*run_dir.known_damage, damage.note))


def _export_copy(request: ExportRequest, warn: Warn) -> ExportPlan:
    """Fetches what the export needs of a run's copy, to a folder beside the output that goes afterwards."""
    target = Path(request.output).resolve()
    if (earlier := read_marker(target)) and earlier.is_whole and not request.overwrite:
        raise _is_taken(target)
    with atomic.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=draft_for(target, "copy-").name, dir=target.parent)
    with scratch as folder:
        run_dir = RunDir(Path(folder))
        remote = RemoteRun(StoreClient(), request.run, run_dir)
        for file in (run_dir.recipe, run_dir.history):
            remote.fetch_file(file)
        if not run_dir.recipe.exists():
            raise refusal(f"{remote.url} holds no run; give the URL that was its checkpoint.copyTo")
        recipe = _latest_recipe(request, run_dir)
        recipe = recipe.model_copy(
            update={"checkpoint": recipe.checkpoint.model_copy(update={"keep_best": 0})}
        )
        names = [name for name in remote.names() if not request.step or age_of(name)[1] == request.step]
        chosen, damages = fetch_kept(remote, names, lambda sound: retention.kept_copies(sound, 1, recipe))
        for damage in damages.values():
            warn(f"export: a damaged checkpoint is passed over: {damage}")
        if not chosen:
            which = f" of step {request.step}" if request.step else ""
            raise refusal(f"{remote.url} has no whole checkpoint{which}; `kubetron verify` lists what it has")
        remote.fetch_sources(chosen[0])
        return export(request.model_copy(update={"run": folder}), warn)


def _is_taken(target: Path) -> TrainingError:
    return refusal(f"{target} holds an export; choose another --output, or pass --overwrite")


def _export(request: ExportRequest, run_dir: RunDir, warn: Warn) -> ExportPlan:
    target = Path(request.output).resolve()
    latest = _latest_recipe(request, run_dir)
    with hub.wrap_errors("export"):
        checkpoint = choose_checkpoint(latest, run_dir, warn, request.step)
        recipe = origin.with_origin_tokenizer(_recipe(request, latest, checkpoint), run_dir)
        ensure_replaceable(target, recipe, run_dir)
        if (earlier := read_marker(target)) and earlier.is_whole and not request.overwrite:
            raise _is_taken(target)
    plan = ExportPlan(recipe, run_dir, checkpoint, draft_for(target, uuid4().hex[:8]))
    try:
        with ExitStack() as reading:
            reading.enter_context(pinned(checkpoint.path))
            if _is_pruned(checkpoint):  # before the pin could hold it
                return _export(request, run_dir, warn)
            plan = exporter.begin(plan, warn)
            if isinstance(plan.base, CommittedCheckpoint):
                reading.enter_context(pinned(plan.base.path))
            exporter.complete(plan, [exporter.write(plan, 0, 1)])
            with atomic.writing(target):
                publish(plan, target, warn)
            if plan.base and not request.base:
                _keep_base(plan, plan.base, warn)
    except TrainingError:
        if not _is_pruned(checkpoint):
            raise
        fix = "let this user write in its folder, stop the run first, or export a step that it keeps"
        raise refusal(f"the run pruned step {checkpoint.step} during the export; {fix}") from None
    finally:
        shutil.rmtree(plan.draft, ignore_errors=True)
    return plan


def _is_pruned(checkpoint: CommittedCheckpoint) -> bool:
    return not (checkpoint.path / checkpoint_store.MARKER).exists()


def _keep_base(plan: ExportPlan, base: CommittedCheckpoint | Pretrained, warn: Warn) -> None:
    """Gives an adapter of release 0.1.0 its copy of the base, which the merge has just proved."""
    try:
        base_copy.keep_proven(plan.run_dir, plan.recipe, base.path if isinstance(base, Pretrained) else base)
    except OSError as error:
        warn(f"the adapter needs {base.path}, and {plan.run_dir} cannot keep a copy ({error.strerror})")


def main() -> None:
    """Runs the ExportRequest that the first argument holds as JSON."""
    request = ExportRequest.model_validate_json(sys.argv[1])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        plan = export(request, _warn)
    except TrainingError as error:
        hints = {"initFrom": "--base", "data.tokenizer": "--tokenizer"}
        options = [option for field, option in hints.items() if str(error).startswith(field)]
        sys.exit(f"{error}{''.join(f' (if it has moved, pass {option})' for option in options)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    print(f"exported step {plan.checkpoint.step} to {request.output}")


def _latest_recipe(request: ExportRequest, run_dir: RunDir) -> Recipe:
    """The folder's `recipe.yaml` with the command's options, which says what to export, and in which form."""
    try:
        spec = merge(spec_in(run_dir.path), {"export": request.settings | {"format": "huggingface"}})
        recipe = parse_section(Recipe, spec)
    except OSError as error:
        raise refusal(f"cannot read {error.filename} ({error.strerror}); give a run's folder") from None
    except (ValueError, RecipeError) as error:
        raise refusal(f"{run_dir.recipe} is damaged, or of a newer Kubetron ({error})") from None
    if not recipe.model.traits.supports_huggingface:
        raise refusal(
            f"the {recipe.model.family} family has no model in transformers to export to; "
            "use initFrom.checkpoint"
        )
    return recipe


def _recipe(request: ExportRequest, latest: Recipe, checkpoint: CommittedCheckpoint) -> Recipe:
    """The recipe that trained the checkpoint, with the command's options in it."""
    spec = trained_spec(checkpoint) | {"export": latest.export.to_json()}
    if request.tokenizer:
        kind = spec["data"]["tokenizer"]["type"]
        spec["data"]["tokenizer"] |= {"type": kind.replace("none", "huggingface"), "path": request.tokenizer}
    if request.base:
        kind = "checkpoint" if RunDir(Path(request.base)).checkpoints.path.is_dir() else "huggingface"
        spec = merge(spec, {"initFrom": {kind: request.base}})
    recipe = parse_section(Recipe, spec)
    if not recipe.peft.is_on and (request.base or recipe.export.lora == "adapter"):
        raise refusal("this run trained every weight, and has no adapter; leave out --lora and --base")
    if request.base and recipe.export.lora == "adapter":
        raise refusal("an adapter alone needs no weights; leave out --base, or pass --lora merged")
    return recipe


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
