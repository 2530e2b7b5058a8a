"""`kubetron export`: one process, which needs no GPU."""

import shutil
import signal
import sys
from pathlib import Path
from uuid import uuid4

from kubetron.recipe.launch import spec_in
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.schema.finetune import ExportRequest
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.validation import validate
from kubetron_trainer import hub
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.export import exporter
from kubetron_trainer.export.request import (
    ExportJob,
    choose_checkpoint,
    draft_for,
    ensure_replaceable,
    marker_in,
    publish,
    refusal,
)
from kubetron_trainer.huggingface import origin
from kubetron_trainer.huggingface.pretrained import Warn
from kubetron_trainer.storage import atomic, checkpoint_store
from kubetron_trainer.storage.run_dir import RunDir


def export(request: ExportRequest, warn: Warn) -> ExportJob:
    run_dir, target = RunDir(Path(request.run).absolute()), Path(request.output).resolve()
    recipe = _recipe(request, run_dir)
    with hub.wrap_errors("export"):
        recipe = origin.with_its_tokenizer(recipe, run_dir)
        checkpoint = choose_checkpoint(recipe, run_dir, warn, request.step)
        ensure_replaceable(target, recipe, run_dir)
        if marker_in(target) and not request.overwrite:
            raise refusal(f"{target} holds an export; choose another --output, or pass --overwrite")
    job = ExportJob(recipe, run_dir, checkpoint, draft_for(target, uuid4().hex[:8]))
    try:
        job = exporter.begin(job, warn)
        exporter.complete(job, [exporter.write(job, 0, 1)])
        with atomic.writing(target):
            publish(job, target)
    except TrainingError:
        if (checkpoint.path / checkpoint_store.MARKER).exists():
            raise
        fix = "stop the run first, or export a step that it keeps"
        raise refusal(f"the run pruned step {checkpoint.step} during the export; {fix}") from None
    finally:
        shutil.rmtree(job.draft, ignore_errors=True)
    return job


def _recipe(request: ExportRequest, run_dir: RunDir) -> Recipe:
    try:
        spec = merge(spec_in(run_dir.path), {"export": request.settings | {"format": "huggingface"}})
        if request.tokenizer:
            kind = spec["data"]["tokenizer"]["type"]
            spec["data"]["tokenizer"] |= {
                "type": kind.replace("none", "huggingface"),
                "path": request.tokenizer,
            }
        if request.base:
            kind = "checkpoint" if RunDir(Path(request.base)).checkpoints.path.is_dir() else "huggingface"
            spec = merge(spec, {"initFrom": {kind: request.base}})
        recipe = validate(Recipe, spec)
    except OSError as error:
        raise refusal(f"cannot read {error.filename} ({error.strerror}); give a run's folder") from None
    except (ValueError, KeyError, RecipeError) as error:
        raise refusal(f"{run_dir.recipe} is damaged, or of a newer Kubetron ({error})") from None
    if not recipe.model.traits.supports_huggingface:
        raise refusal(
            f"the {recipe.model.family} family has no model in transformers to export to; "
            "use initFrom.checkpoint"
        )
    if not recipe.peft.is_on and (request.base or recipe.export.lora == "adapter"):
        raise refusal("this run trained every weight, and has no adapter; leave out --lora and --base")
    if request.base and recipe.export.lora == "adapter":
        raise refusal("an adapter alone needs no weights; leave out --base, or pass --lora merged")
    return recipe


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    request = ExportRequest.model_validate_json(sys.argv[1])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        job = export(request, _warn)
    except TrainingError as error:
        hints = {"initFrom": "--base", "data.tokenizer": "--tokenizer"}
        options = [option for field, option in hints.items() if str(error).startswith(field)]
        sys.exit(f"{error}{''.join(f' (if it has moved, pass {option})' for option in options)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    print(f"exported step {job.checkpoint.step} to {request.output}")
