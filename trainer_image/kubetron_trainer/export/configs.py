"""config.json and generation_config.json."""

import json
from pathlib import Path

from kubetron.huggingface.config import write_config
from kubetron.recipe.base import Json
from kubetron_trainer.export.job import Job
from kubetron_trainer.export.tokenizer import is_the_origins
from kubetron_trainer.huggingface import pin
from kubetron_trainer.huggingface.weights import CONFIG
from kubetron_trainer.storage import atomic

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_configs(job: Job) -> None:
    """The config comes last, since without it nothing takes the folder for a model."""
    recipe, ends, origin = job.recipe, job.ends, job.run_folder / pin.FOLDER
    theirs, generation = _read(origin / CONFIG), _read(origin / pin.GENERATION_CONFIG)
    ids = dict.fromkeys(TOKEN_IDS)  # null, or transformers would assume those of the family's first model
    if not ends or is_the_origins(recipe, job.run_folder):
        ids |= {name: theirs.get(name) for name in TOKEN_IDS}
    else:
        generation = {name: value for name, value in generation.items() if name not in TOKEN_IDS}
    if job.model.family != "bert":
        ids["eos_token_id"] = _with(ids["eos_token_id"], ends)
        generation = {name: value for name, value in ids.items() if value is not None} | generation
        generation["eos_token_id"] = _with(generation.get("eos_token_id"), ends)
        generation.pop("_from_model_config", None)
        _write(job.draft / pin.GENERATION_CONFIG, generation)
    if job.is_adapter:  # a config would make transformers look for whole weights
        return
    context = max(theirs.get("max_position_embeddings") or 0, recipe.training.sequence_length)
    dtype = str(job.dtype).removeprefix("torch.")
    _write(
        job.draft / CONFIG, write_config(job.model, context) | ids | {"torch_dtype": dtype, "dtype": dtype}
    )


def _with(theirs: int | list[int] | None, ours: tuple[int, ...]) -> int | list[int] | None:
    ends = list(dict.fromkeys([*([theirs] if isinstance(theirs, int) else theirs or []), *ours]))
    return ends[0] if len(ends) == 1 else ends or None


def _read(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # transformers too does without one that is broken
        return {}


def _write(path: Path, fields: Json) -> None:
    atomic.write_atomically(path, json.dumps(fields, indent=2, sort_keys=True) + "\n")
