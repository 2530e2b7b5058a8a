"""An export's config.json and generation_config.json, as transformers reads them."""

import json
from pathlib import Path

from kubetron.huggingface.config import write_config
from kubetron.recipe.base import Json
from kubetron_trainer.checkpoints.stages import longest_context
from kubetron_trainer.export.chat import write_chat_templates
from kubetron_trainer.export.plan import ExportPlan
from kubetron_trainer.export.tokenizer import has_origin_tokenizer
from kubetron_trainer.huggingface.origin import GENERATION_CONFIG
from kubetron_trainer.huggingface.weights import CONFIG
from kubetron_trainer.storage import atomic

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_configs(plan: ExportPlan) -> None:
    """Writes the chat templates, and the two configs, which build on those in the run's `origin/`.

    The config comes last, since without it nothing takes the folder for a model.
    """
    recipe, origin = plan.recipe, plan.run_dir.origin
    eos_ids = (*plan.eos_ids, *write_chat_templates(recipe, plan.checkpoint.state.chat_templates, plan.draft))
    original, generation = _read_json(origin / CONFIG), _read_json(origin / GENERATION_CONFIG)
    ids = dict.fromkeys(_TOKEN_IDS)  # null, or transformers would assume those of the family's first model
    if not eos_ids or has_origin_tokenizer(recipe, plan.run_dir):
        ids |= {name: original.get(name) for name in _TOKEN_IDS}
    else:
        generation = {name: value for name, value in generation.items() if name not in _TOKEN_IDS}
    if plan.architecture.generates_text:
        ids["eos_token_id"] = _merged_eos_ids(ids["eos_token_id"], eos_ids)
        generation = {name: value for name, value in ids.items() if value is not None} | generation
        generation["eos_token_id"] = _merged_eos_ids(generation.get("eos_token_id"), eos_ids)
        generation.pop("_from_model_config", None)
        _write_json(plan.draft / GENERATION_CONFIG, generation)
    if plan.is_adapter:  # a config would make transformers look for whole weights
        return
    trained = longest_context(plan.checkpoint) or recipe.training.sequence_length
    context = max(original.get("max_position_embeddings") or 0, trained)
    dtype = str(plan.dtype).removeprefix("torch.")
    _write_json(
        plan.draft / CONFIG, write_config(plan.model, context) | ids | {"torch_dtype": dtype, "dtype": dtype}
    )


def _merged_eos_ids(original: int | list[int] | None, trained: tuple[int, ...]) -> int | list[int] | None:
    eos_ids = list(dict.fromkeys([*([original] if isinstance(original, int) else original or []), *trained]))
    return eos_ids[0] if len(eos_ids) == 1 else eos_ids or None


def _read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # transformers too does without one that is broken
        return {}


def _write_json(path: Path, fields: Json) -> None:
    atomic.write_atomically(path, json.dumps(fields, indent=2, sort_keys=True) + "\n")
