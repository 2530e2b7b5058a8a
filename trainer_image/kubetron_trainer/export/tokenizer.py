"""An export's tokenizer, of which `AutoTokenizer` makes the same ids as training did.

A tokenizer's own files are kept where they do that. They may not: transformers picks a class by the model's
type, and many classes put their own rules in the place of the file's. So each form is loaded before it is
written, and the next is the resolved rules under the class that follows them to the letter.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from kubetron.huggingface.architectures.registry import architecture_for
from kubetron.huggingface.hub import TEMPLATE_FOLDER
from kubetron.recipe.base import Json
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.errors import RECIPE_FIELDS
from kubetron_trainer.data.tokenizer import TextTokenizer, load_tokenizer
from kubetron_trainer.data.tokenizer.files import CONFIG, TokenizerFiles, read_files, write_files
from kubetron_trainer.data.tokenizer.loading import BERT_TOKENS, END_OF_TEXT, opening_of
from kubetron_trainer.data.tokenizer.rules import resolve
from kubetron_trainer.export.plan import refusal
from kubetron_trainer.huggingface.origin import read_revision
from kubetron_trainer.huggingface.pretrained import TOKENIZER_JSON, add_vocab_txt
from kubetron_trainer.storage.run_dir import RunDir

_SETTINGS = "tokenizer_config.json"
_KEPT_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")


def write_tokenizer(recipe: Recipe, run_dir: RunDir, target: Path) -> list[int]:
    """Writes the tokenizer's files in `target`, and returns the ids that ended a text in training."""
    chosen = recipe.data.tokenizer
    if chosen.type == "none":
        return []
    loaded, architecture = load_tokenizer(chosen), architecture_for(recipe.model)
    backend = _completed(loaded, chosen)
    # Pretrained weights have seen far more text with their opening than this run has without.
    keeps_opening = not chosen.document_start or (not loaded.opening and read_revision(run_dir))
    if not keeps_opening and chosen.type != "wordpiece":
        _open_with(backend, loaded.opening)
    named = _named_tokens(loaded, backend, chosen)
    if architecture.generates_text:
        named.setdefault("eos_token", str(backend.id_to_token(loaded.end_of_sequence)))
    is_adapter = recipe.peft.is_on and recipe.export.lora == "adapter"  # which has no config.json
    config = {} if is_adapter else {CONFIG: json.dumps({"model_type": architecture.model_type}).encode()}
    own = {}
    if chosen.type == "huggingface" or has_origin_tokenizer(recipe, run_dir):
        own = read_files(chosen.path or "", TOKENIZER_JSON, RECIPE_FIELDS)
        own.pop(CONFIG, None)
    for files in _forms(own, backend, named, loaded.chat_templates):
        if _is_served_as(files | config, backend, named, loaded.chat_templates):
            write_files(files, target)
            add_vocab_txt(target)
            return list(dict.fromkeys((loaded.closing, loaded.end_of_sequence)))
    raise refusal(
        f"transformers would give other ids than data.tokenizer for a {architecture.model_type} model; "
        "use that model's own tokenizer, or set export.format to none"
    )


def has_origin_tokenizer(recipe: Recipe, run_dir: RunDir) -> bool:
    """`recipe` has been through `origin.with_origin_tokenizer`."""
    return recipe.data.tokenizer.path == str(run_dir.absolute().origin)


def _forms(
    own: TokenizerFiles, backend: tokenizers.Tokenizer, named: dict[str, str], templates: dict[str, str]
) -> Iterator[TokenizerFiles]:
    """The ways to write a tokenizer, from the one that changes least."""
    settings = json.loads(own.get(_SETTINGS, "{}"))
    if "tokenizer_class" in settings:
        yield own
    files = {TOKENIZER_JSON: backend.to_str(pretty=True).encode()}
    for name, template in templates.items():
        files["chat_template.jinja" if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"] = (
            template.encode()
        )
    kept = {name: settings[name] for name in _KEPT_SETTINGS if name in settings} | named
    choices: list[Json] = [{"tokenizer_class": "PreTrainedTokenizerFast"}]
    if isinstance(backend.model, models.WordPiece) and hasattr(backend.normalizer, "lowercase"):
        bert = {"tokenizer_class": "BertTokenizer", "do_lower_case": backend.normalizer.lowercase}
        choices.insert(0, bert | {"pad_token": named.get("pad_token")})
    for choice in choices:
        yield files | {_SETTINGS: f"{json.dumps(kept | choice, indent=2)}\n".encode()}


def _is_served_as(
    files: TokenizerFiles, backend: tokenizers.Tokenizer, named: dict[str, str], templates: dict[str, str]
) -> bool:
    try:
        rules = resolve(files)
    except Exception:  # as when a class cannot take this kind of vocabulary
        return False
    return (
        _what_decides_ids(tokenizers.Tokenizer.from_str(rules.backend)) == _what_decides_ids(backend)
        and rules.chat_templates == templates
        and rules.special_tokens.items() >= named.items()
    )


def _what_decides_ids(backend: tokenizers.Tokenizer) -> object:
    rules = json.loads(backend.to_str())
    ordinary = [token for token in rules["added_tokens"] if not token["special"]]
    steps = [rules[step] for step in ("normalizer", "pre_tokenizer", "model")]
    return steps, ordinary, backend.get_vocab(), opening_of(backend)


def _completed(loaded: TextTokenizer, chosen: data.Tokenizer) -> tokenizers.Tokenizer:
    """A copy of the backend, with what training does without: a decoder, and BERT's tokens around a text."""
    backend = tokenizers.Tokenizer.from_str(loaded.backend.to_str()) if loaded.backend else _byte_tokenizer()
    if chosen.type == "wordpiece":
        backend.decoder = decoders.WordPiece()
        separator, first = ((token, backend.token_to_id(token) or 0) for token in ("[SEP]", "[CLS]"))
        backend.post_processor = processors.BertProcessing(separator, first)
    elif chosen.type != "huggingface":
        backend.decoder = decoders.ByteLevel()
    return backend


def _open_with(backend: tokenizers.Tokenizer, opening: tuple[int, ...]) -> None:
    if opening != opening_of(backend):
        first = ["start"] if opening else []
        start = {"id": "start", "ids": list(opening), "tokens": list(map(backend.id_to_token, opening))}
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A"], pair=[*first, "$A", *first, "$B"], special_tokens=[start]
        )


def _named_tokens(
    loaded: TextTokenizer, backend: tokenizers.Tokenizer, chosen: data.Tokenizer
) -> dict[str, str]:
    if chosen.type != "wordpiece":
        return dict(loaded.special_tokens)
    roles = zip(("unk", "cls", "sep", "mask", "pad"), (*BERT_TOKENS, "[PAD]"), strict=True)
    return {f"{role}_token": token for role, token in roles if backend.token_to_id(token) is not None}


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """Byte-level BPE without merges. It spells a printable byte as itself, and the rest in order from 256."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    vocabulary[END_OF_TEXT] = data.BYTES_VOCAB_SIZE - 1
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return tokenizer
