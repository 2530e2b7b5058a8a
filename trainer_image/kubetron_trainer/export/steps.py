"""The three steps of an export: one process begins it, any number write, and the first ends it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from pickle import UnpicklingError

from safetensors import SafetensorError

from kubetron.huggingface.config import LATENT_NORM_EPSILON, model_type, obstacles
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.checkpoints import init_from
from kubetron_trainer.checkpoints.base_digest import as_text
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.export.adapter import ensure_base_is_unaltered, trained_on, write_adapter
from kubetron_trainer.export.configs import write_configs
from kubetron_trainer.export.job import Job, refusal
from kubetron_trainer.export.tensor_files import Share, TensorFiles
from kubetron_trainer.export.tokenizer import write_tokenizer
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn, check_weights


def begin(job: Job, warn: Warn) -> Job:
    """Does all that can be refused before the long part, and returns the job with what it found."""
    recipe = job.recipe
    if found := list(obstacles(recipe)):
        raise refusal(f"transformers' {model_type(recipe.model)} cannot hold {', '.join(found)}")
    for message in _caveats(job):
        warn(f"export: {message}")
    with _naming_failures(job.draft):
        TensorFiles(job).ensure_nothing_is_left_out()
        ensure_base_is_unaltered(recipe, job.run_folder)
        _ensure_same_vocabulary(job)
        if recipe.peft.is_on and not job.is_adapter:
            job = replace(job, base=init_from.find(recipe, job.run_folder, job.checkpoint))
            if isinstance(job.base, Pretrained):
                check_weights(job.base, recipe, warn)
        job.draft.mkdir(parents=True)
        return replace(job, ends=tuple(write_tokenizer(recipe, job.run_folder, job.draft)))


def write(job: Job, writer: int, writers: int) -> Share:
    if job.is_adapter:
        return Share({})
    with _naming_failures(job.draft):
        return TensorFiles(job).write(writer, writers)


def complete(job: Job, shares: list[Share]) -> None:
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


def _ensure_same_vocabulary(job: Job) -> None:
    saved, chosen = job.checkpoint.marker.position.vocabulary, job.recipe.data.tokenizer
    if saved and chosen.type != "none" and load_tokenizer(chosen).vocabulary() != saved:
        raise refusal(f"{chosen.path} has another vocabulary than the run was trained with; give its own")


def _caveats(job: Job) -> Iterator[str]:
    model = job.recipe.model
    if job.recipe.data.tokenizer.type == "none":
        yield "it has no tokenizer, since data.tokenizer.type is none"
    if model.mtp.layers != job.model.mtp.layers:
        yield f"the prediction layers are left out, since {model_type(model)} has none"
    if model.mla.kv_rank and model.norm_epsilon != LATENT_NORM_EPSILON:
        yield f"transformers' latent norms have an epsilon of {LATENT_NORM_EPSILON}, not model.normEpsilon"
    if job.is_adapter and not trained_on(job):
        yield "the adapter names no base model; export the run in initFrom.checkpoint to get it"
    elif job.is_adapter and trained_on(job) != job.recipe.init_from.huggingface:
        yield f"the adapter names {trained_on(job)}, which it was trained on, and not today's initFrom"


@contextmanager
def _naming_failures(draft: Path) -> Iterator[None]:
    with hub.blaming("export"):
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
