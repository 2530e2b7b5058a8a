"""A run's tokenizer as the files that transformers reads."""

import json
import shutil
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from kubetron.huggingface.hub import Repository, open_repository
from kubetron.recipe.base import Json
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import hub
from kubetron_trainer.data.readers import Record
from kubetron_trainer.data.sft.chat import ChatTemplate
from kubetron_trainer.data.tokenizer import BERT_TOKENS, load_tokenizer
from kubetron_trainer.huggingface import pin
from kubetron_trainer.huggingface.vocabulary import RULES, add_word_list

SETTINGS = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # which follows tokenizer.json to the letter
END = "<|endoftext|>"


def is_the_origins(recipe: Recipe, run_folder: Path) -> bool:
    """`recipe` has been through `pin.with_its_tokenizer`."""
    return recipe.data.tokenizer.path == str(run_folder.absolute() / pin.FOLDER)


def write_tokenizer(recipe: Recipe, run_folder: Path, target: Path) -> list[int]:
    """Returns the ids that ended a text in training, at which generation must stop."""
    chosen = recipe.data.tokenizer
    if chosen.type == "none":
        return []
    loaded = load_tokenizer(chosen)
    rules = loaded.rules or _bytes()
    ends = [loaded.end_of_document]
    if recipe.data.format == "chat":
        ends += _end_of_turn(rules, ChatTemplate.of(chosen.path or "", loaded.stops()))
    if is_the_origins(recipe, run_folder):
        _copy(Repository.in_folder(run_folder / pin.FOLDER), target)
        return ends
    if chosen.type == "huggingface":
        settings = _copy_own(Path(chosen.path or ""), target)
    else:
        settings = _for_bert(rules) if chosen.type == "wordpiece" else _for_bytes(rules)
        rules.save(str(target / RULES))
        add_word_list(target)
    if not settings.get("eos_token") and recipe.model.family != "bert":
        settings["eos_token"] = rules.id_to_token(loaded.end_of_document)
    settings.setdefault("tokenizer_class", GENERIC_CLASS)
    (target / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    return ends


def _end_of_turn(rules: tokenizers.Tokenizer, template: ChatTemplate) -> list[int]:
    """A base model's template may close an answer with a special token that is not its end of sequence."""
    probe = Record("a trial conversation", {"prompt": "Hello", "completion": "Hello"})
    *_, example = template.examples(probe)
    last = rules.encode(example.text, add_special_tokens=False).ids[-1]
    return [last] if last in rules.get_added_tokens_decoder() else []


def _copy(source: Repository, target: Path) -> None:
    for name in source.files.intersection(hub.TOKENIZER_FILES):
        shutil.copyfile(source.fetch(name), target / name)


def _copy_own(path: Path, target: Path) -> Json:
    """`path` is a hub id, a folder or the file of rules. Returns its settings."""
    with hub.blaming("data.tokenizer.path"):
        if path.exists():
            _copy(Repository.in_folder(path if path.is_dir() else path.parent), target)
        else:
            _copy(open_repository(str(path), None, Path.cwd()), target)
    if path.is_file():
        shutil.copyfile(path, target / RULES)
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
