"""An export's config, tokenizer and adapter files.

config.json and generation_config.json.

A run's tokenizer as the files that transformers reads.

An adapter in PEFT's format. Where one A serves q, k and v, or gate and up, each of them gets a copy.
"""

import json
import shutil
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from kubetron.huggingface.architectures.registry import architecture_for
from kubetron.huggingface.config import read_config, write_config
from kubetron.huggingface.hub import Repository, is_local
from kubetron.recipe.base import Json
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import hub
from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.sft.chat import ChatTemplate
from kubetron_trainer.data.tokenizer import BERT_TOKENS, load_tokenizer
from kubetron_trainer.export.request import ExportJob, refusal
from kubetron_trainer.export.weights import Adapters, cast, save, split
from kubetron_trainer.huggingface import origin
from kubetron_trainer.huggingface.origin import GENERATION_CONFIG
from kubetron_trainer.huggingface.pretrained import TOKENIZER_JSON, add_vocab_txt
from kubetron_trainer.huggingface.weights import CONFIG, config_differences, load_config
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.run_dir import RunDir

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

SETTINGS = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # which follows tokenizer.json to the letter
END = "<|endoftext|>"

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def write_configs(job: ExportJob) -> None:
    """The config comes last, since without it nothing takes the folder for a model."""
    recipe, ends, origin = job.recipe, job.ends, job.run_dir.origin
    theirs, generation = _read(origin / CONFIG), _read(origin / GENERATION_CONFIG)
    ids = dict.fromkeys(TOKEN_IDS)  # null, or transformers would assume those of the family's first model
    if not ends or is_the_origins(recipe, job.run_dir):
        ids |= {name: theirs.get(name) for name in TOKEN_IDS}
    else:
        generation = {name: value for name, value in generation.items() if name not in TOKEN_IDS}
    if job.architecture.generates_text:
        ids["eos_token_id"] = _with(ids["eos_token_id"], ends)
        generation = {name: value for name, value in ids.items() if value is not None} | generation
        generation["eos_token_id"] = _with(generation.get("eos_token_id"), ends)
        generation.pop("_from_model_config", None)
        _write(job.draft / GENERATION_CONFIG, generation)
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


def is_the_origins(recipe: Recipe, run_dir: RunDir) -> bool:
    """`recipe` has been through `pin.with_its_tokenizer`."""
    return recipe.data.tokenizer.path == str(run_dir.absolute().origin)


def write_tokenizer(recipe: Recipe, run_dir: RunDir, target: Path) -> list[int]:
    """Returns the ids that ended a text in training, at which generation must stop."""
    chosen = recipe.data.tokenizer
    if chosen.type == "none":
        return []
    loaded = load_tokenizer(chosen)
    rules = loaded.rules or _bytes()
    ends = [loaded.end_of_document]
    if recipe.data.format == "chat":
        ends += _end_of_turn(rules, ChatTemplate.of(chosen.path or "", loaded.stops()))
    if is_the_origins(recipe, run_dir):
        _copy(Repository.in_folder(run_dir.origin), target)
        return ends
    if chosen.type == "huggingface":
        settings = _copy_own(Path(chosen.path or ""), target)
    else:
        settings = _for_bert(rules) if chosen.type == "wordpiece" else _for_bytes(rules)
        rules.save(str(target / TOKENIZER_JSON))
        add_vocab_txt(target)
    if not settings.get("eos_token") and architecture_for(recipe.model).generates_text:
        settings["eos_token"] = rules.id_to_token(loaded.end_of_document)
    settings.setdefault("tokenizer_class", GENERIC_CLASS)
    (target / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    return ends


def _end_of_turn(rules: tokenizers.Tokenizer, template: ChatTemplate) -> list[int]:
    """A base model's template may close an answer with a special token that is not its end of sequence."""
    probe = DataRecord("a trial conversation", {"prompt": "Hello", "completion": "Hello"})
    *_, example = template.examples(probe)
    last = rules.encode(example.text, add_special_tokens=False).ids[-1]
    return [last] if last in rules.get_added_tokens_decoder() else []


def _copy(source: Repository, target: Path) -> None:
    for name in source.files.intersection(hub.TOKENIZER_FILES):
        shutil.copyfile(source.fetch(name), target / name)


def _copy_own(path: Path, target: Path) -> Json:
    """`path` is a hub id, a folder or the file of rules. Returns its settings."""
    with hub.wrap_errors("data.tokenizer.path"):
        if is_local(str(path)):
            _copy(Repository.in_folder(path if path.is_dir() else path.parent), target)
        else:
            _copy(Repository.on_hub(str(path)), target)
    if path.is_file():
        shutil.copyfile(path, target / TOKENIZER_JSON)
    return json.loads((target / SETTINGS).read_bytes()) if (target / SETTINGS).exists() else {}


def _for_bytes(rules: tokenizers.Tokenizer) -> Json:
    rules.decoder = decoders.ByteLevel()
    return {}


def _for_bert(rules: tokenizers.Tokenizer) -> Json:
    rules.decoder = decoders.WordPiece()
    separator, first = ((token, rules.token_to_id(token) or 0) for token in ("[SEP]", "[CLS]"))
    rules.post_processor = processors.BertProcessing(separator, first)
    roles = zip(("unk", "cls", "sep", "mask", "pad"), (*BERT_TOKENS, "[PAD]"), strict=True)
    return {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": rules.normalizer.lowercase,
        **{f"{role}_token": token if rules.token_to_id(token) is not None else None for role, token in roles},
    }


def _bytes() -> tokenizers.Tokenizer:
    """Byte-level BPE without merges. It spells a printable byte as itself, and the rest in order from 256."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)} | {END: data.BYTES_VOCAB_SIZE - 1}
    rules = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return rules


def trained_on(job: ExportJob) -> str | None:
    """From the checkpoint: the recipe may have been edited since, and no weights are read to check it."""
    return job.checkpoint.marker.position.origin.get("huggingface")


def ensure_base_is_unaltered(recipe: Recipe, run_dir: RunDir) -> None:
    """PEFT takes the base's own config, which would undo what a lenient start has changed."""
    config = run_dir.origin / "config.json"
    if recipe.export.lora != "adapter" or not recipe.init_from.huggingface or not config.exists():
        return
    if found := config_differences(read_config(load_config(config)), recipe):
        raise refusal(f"an adapter cannot change its base's config, and {', '.join(found)}; export it merged")


def write_adapter(job: ExportJob) -> None:
    adapters, contents, targets = Adapters(job), {}, set()
    for key, tensor in job.architecture.tensors(job.model).items():
        if adapter := adapters.read(key, tensor):
            down, up = (cast(key, matrix, job.dtype) for matrix in adapter)
            for name, rows in split(tensor, up).items():
                module = name.removesuffix(".weight")
                targets.add(module.rpartition(".")[2])
                contents[f"base_model.model.{module}.lora_A.weight"] = down.clone()
                contents[f"base_model.model.{module}.lora_B.weight"] = rows
    save(contents, job.draft / ADAPTER_WEIGHTS)
    peft, base, pinned = job.recipe.peft, trained_on(job), origin.read(job.run_dir)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": pinned.commit if pinned and pinned.name == base else None,
        "r": peft.rank,
        "lora_alpha": int(peft.alpha) if peft.alpha.is_integer() else peft.alpha,
        "lora_dropout": peft.dropout,
        "target_modules": sorted(targets),
        "bias": "none",
        "inference_mode": True,
    }
    atomic.write_atomically(job.draft / ADAPTER_CONFIG, json.dumps(config, indent=2) + "\n")
