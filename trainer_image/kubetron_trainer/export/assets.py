"""An export's config.json, generation_config.json and tokenizer, as transformers reads them."""

import json
import shutil
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from kubetron.huggingface.architectures.registry import architecture_for
from kubetron.huggingface.config import write_config
from kubetron.huggingface.hub import Repository, is_local
from kubetron.recipe.base import Json
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import hub
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.data.tokenizer.loading import BERT_TOKENS
from kubetron_trainer.export.chat import write_chat_templates
from kubetron_trainer.export.plan import ExportPlan
from kubetron_trainer.huggingface.origin import GENERATION_CONFIG
from kubetron_trainer.huggingface.pretrained import TOKENIZER_JSON, add_vocab_txt
from kubetron_trainer.huggingface.weights import CONFIG
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.run_dir import RunDir

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERIC_CLASS = "PreTrainedTokenizerFast"  # which follows tokenizer.json to the letter
_END_OF_TEXT = "<|endoftext|>"


def write_configs(plan: ExportPlan) -> None:
    """Writes the chat templates, and the two configs, which build on those in the run's `origin/`.

    The config comes last, since without it nothing takes the folder for a model.
    """
    recipe, origin = plan.recipe, plan.run_dir.origin
    eos_ids = (*plan.eos_ids, *write_chat_templates(recipe, plan.checkpoint.state.chat_templates, plan.draft))
    original, generation = _read_json(origin / CONFIG), _read_json(origin / GENERATION_CONFIG)
    ids = dict.fromkeys(_TOKEN_IDS)  # null, or transformers would assume those of the family's first model
    if not eos_ids or _has_origin_tokenizer(recipe, plan.run_dir):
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
    context = max(original.get("max_position_embeddings") or 0, recipe.training.sequence_length)
    dtype = str(plan.dtype).removeprefix("torch.")
    _write_json(
        plan.draft / CONFIG, write_config(plan.model, context) | ids | {"torch_dtype": dtype, "dtype": dtype}
    )


def write_tokenizer(recipe: Recipe, run_dir: RunDir, target: Path) -> list[int]:
    """Writes the tokenizer's files in `target`, and returns the ids that ended a text in training."""
    chosen = recipe.data.tokenizer
    if chosen.type == "none":
        return []
    loaded = load_tokenizer(chosen)
    tokenizer = loaded.backend or _byte_tokenizer()
    eos_ids = [loaded.closing]
    if _has_origin_tokenizer(recipe, run_dir):
        _copy_tokenizer_files(Repository.in_folder(run_dir.origin), target)
        return eos_ids
    if chosen.type == "huggingface":
        settings = _copy_named_tokenizer(Path(chosen.path or ""), target)
    else:
        settings = (
            _complete_wordpiece(tokenizer) if chosen.type == "wordpiece" else _complete_byte_level(tokenizer)
        )
        tokenizer.save(str(target / TOKENIZER_JSON))
        add_vocab_txt(target)
    if not settings.get("eos_token") and architecture_for(recipe.model).generates_text:
        settings["eos_token"] = tokenizer.id_to_token(loaded.closing)
    settings.setdefault("tokenizer_class", _GENERIC_CLASS)
    (target / _TOKENIZER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    return eos_ids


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


def _has_origin_tokenizer(recipe: Recipe, run_dir: RunDir) -> bool:
    """`recipe` has been through `origin.with_origin_tokenizer`."""
    return recipe.data.tokenizer.path == str(run_dir.absolute().origin)


def _copy_named_tokenizer(path: Path, target: Path) -> Json:
    """`path` is a hub id, a folder or a tokenizer.json. Returns its tokenizer_config.json."""
    with hub.wrap_errors("data.tokenizer.path"):
        if is_local(str(path)):
            _copy_tokenizer_files(Repository.in_folder(path if path.is_dir() else path.parent), target)
        else:
            _copy_tokenizer_files(Repository.on_hub(str(path)), target)
    if path.is_file():
        shutil.copyfile(path, target / TOKENIZER_JSON)
    settings = target / _TOKENIZER_CONFIG
    return json.loads(settings.read_bytes()) if settings.exists() else {}


def _copy_tokenizer_files(source: Repository, target: Path) -> None:
    for name in hub.tokenizer_files(source.files):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.fetch(name), target / name)


def _complete_byte_level(tokenizer: tokenizers.Tokenizer) -> Json:
    """Adds the decoder, which training does without. Returns its tokenizer_config.json."""
    tokenizer.decoder = decoders.ByteLevel()
    return {}


def _complete_wordpiece(tokenizer: tokenizers.Tokenizer) -> Json:
    """Adds the decoder and the special tokens around a text. Returns its tokenizer_config.json."""
    tokenizer.decoder = decoders.WordPiece()
    separator, first = ((token, tokenizer.token_to_id(token) or 0) for token in ("[SEP]", "[CLS]"))
    tokenizer.post_processor = processors.BertProcessing(separator, first)
    roles = zip(("unk", "cls", "sep", "mask", "pad"), (*BERT_TOKENS, "[PAD]"), strict=True)
    return {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": tokenizer.normalizer.lowercase,
        **{
            f"{role}_token": token if tokenizer.token_to_id(token) is not None else None
            for role, token in roles
        },
    }


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """Byte-level BPE without merges. It spells a printable byte as itself, and the rest in order from 256."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    vocabulary[_END_OF_TEXT] = data.BYTES_VOCAB_SIZE - 1
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return tokenizer
