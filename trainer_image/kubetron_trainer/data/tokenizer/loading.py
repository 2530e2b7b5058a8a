"""Loads each type of tokenizer, and chooses the tokens that open and end a document."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from kubetron.huggingface.hub import is_local
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.data.errors import RECIPE_FIELDS, SettingNames
from kubetron_trainer.data.tokenizer.files import TokenizerFiles, read_files
from kubetron_trainer.data.tokenizer.rules import resolve
from kubetron_trainer.data.tokenizer.special import backend_from
from kubetron_trainer.data.tokenizer.text import TextTokenizer
from kubetron_trainer.errors import TrainingError

BERT_TOKENS = ("[UNK]", "[CLS]", "[SEP]", "[MASK]")
END_OF_TEXT = "<|endoftext|>"
FIRST_FILES = {"huggingface": "tokenizer.json", "gpt2": "vocab.json", "wordpiece": "vocab.txt"}

# What vendors end a document of pretraining with: Llama 3; GPT-2, Qwen, Phi, SmolLM and GPT-OSS; DeepSeek;
# Gemma; Llama 2 and Mistral.
_ENDS_OF_TEXT = ("<|end_of_text|>", END_OF_TEXT, "<\uff5cend\u2581of\u2581sentence\uff5c>", "<eos>", "</s>")
# What instruct models name as their end of sequence, though it only ends a turn.
_ENDS_OF_TURN = ("<|eot_id|>", "<|eot|>", "<|im_end|>", "<end_of_turn>", "<|return|>", "<|EOT|>")


def tokenizer_for(recipe: Recipe) -> TextTokenizer:
    """The recipe's tokenizer, if the model's vocabulary can hold it."""
    tokenizer = load_tokenizer(recipe.data.tokenizer)
    # transformers may add a padding token, for one, that the model has no row for.
    size = tokenizer.size if recipe.data.traits.has_template else tokenizer.size_of_text()
    if size > recipe.model.vocab_size:
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"data.tokenizer has {tokenizer.size} tokens, and model.vocabSize is {recipe.model.vocab_size}; "
            f"raise model.vocabSize to {tokenizer.size}, or use the model's own tokenizer",
        )
    return tokenizer


def local_tokenizer_for(recipe: Recipe) -> TextTokenizer | None:
    """Like `tokenizer_for`, for a run that can do without: one on disk is checked, and none is downloaded."""
    path = recipe.data.tokenizer.path
    return tokenizer_for(recipe) if path and is_local(path) else None


def with_documents(recipe: Recipe, documents: dict[str, str]) -> Recipe:
    """The recipe with this `documentStart` and `documentEnd`, where it has not chosen its own."""
    tokenizer = data.Tokenizer.model_validate(documents | recipe.data.tokenizer.to_json())
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"tokenizer": tokenizer})})


def load_tokenizer(chosen: data.Tokenizer, names: SettingNames = RECIPE_FIELDS) -> TextTokenizer:
    if chosen.type == "bytes":
        return _with_chosen_documents(TextTokenizer(), chosen, names)
    with _wrap_errors(chosen, names):
        files = read_files(chosen.path or "", FIRST_FILES[chosen.type], names)
        if chosen.type == "wordpiece":
            tokenizer = _wordpiece(files, chosen.lowercase)
        else:
            tokenizer = _gpt2(files) if chosen.type == "gpt2" else _hugging_face(files, chosen, names)
    return _with_chosen_documents(tokenizer, chosen, names)


def opening_of(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """The ids that transformers puts before a text."""
    probe = backend.encode("a")
    return tuple(probe.ids[: probe.sequence_ids.index(0)]) if 0 in probe.sequence_ids else ()


@contextmanager
def _wrap_errors(chosen: data.Tokenizer, names: SettingNames) -> Iterator[None]:
    """Reports any failure to load the files as an error in the tokenizer's settings."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:  # which is all that the libraries raise for a bad file
        advice = names.beside_tokenizer_path if is_local(chosen.path or "") else "and the type"
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"{names.tokenizer_path}: cannot load {chosen.path} as type {chosen.type} "
            f"({' '.join(str(error).split())[:400]}); check the path, {advice}",
        ) from error


def _hugging_face(files: TokenizerFiles, chosen: data.Tokenizer, names: SettingNames) -> TextTokenizer:
    rules = resolve(files, "" if is_local(chosen.path or "") else chosen.path or "")
    backend = backend_from(rules.backend)
    if named := rules.special_tokens.get("eos_token"):
        end = _id_of(backend, named)
    elif rules.model_end is not None and backend.id_to_token(rules.model_end):
        end = rules.model_end
    elif chosen.document_end not in (None, "none", "eos", "bos"):
        end = _id_of(backend, str(chosen.document_end))
    else:
        raise ValueError(
            f"no token ends a document: set {names.document_end}, or eos_token in its tokenizer_config.json"
        )
    tokenizer = replace(
        _of_backend(backend, end),
        opening=opening_of(backend),
        special_tokens=rules.special_tokens,
        chat_templates=rules.chat_templates,
    )
    return _with_base_documents(tokenizer, backend)


def _with_base_documents(tokenizer: TextTokenizer, backend: tokenizers.Tokenizer) -> TextTokenizer:
    """The tokenizer with the tokens that opened and ended a document when its base model was pretrained."""
    templates, end = "".join(tokenizer.chat_templates.values()), tokenizer.end_of_sequence
    spelled = backend.id_to_token(end) or ""
    if spelled not in _ENDS_OF_TEXT and (spelled in _ENDS_OF_TURN or spelled in templates):
        added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        end = next((added[token] for token in _ENDS_OF_TEXT if token in added), end)
    start, first = tokenizer.opening, tokenizer.special_tokens.get("bos_token")
    # DeepSeek's tokenizers leave it to the template to write the token that opens every text.
    if not start and first and "bos_token" in templates and _id_of(backend, first) != end:
        start = (_id_of(backend, first),)
    return replace(tokenizer, start_of_document=start, end_of_document=end)


def _with_chosen_documents(
    tokenizer: TextTokenizer, chosen: data.Tokenizer, names: SettingNames
) -> TextTokenizer:
    def id_of(token: str, setting: str) -> int:
        if token == "eos":
            return tokenizer.end_of_sequence
        spelled = tokenizer.special_tokens.get("bos_token", "") if token == "bos" else token
        if tokenizer.backend and (number := tokenizer.backend.token_to_id(spelled)) is not None:
            return int(number)
        known = ", ".join(map(repr, dict.fromkeys(tokenizer.special_tokens.values()))) or "eos"
        message = (
            f"{setting}: the tokenizer has no token {token!r}; spell one as its vocabulary does: {known}"
        )
        raise TrainingError(Cause.BAD_CONFIGURATION, message)

    if chosen.document_start:
        start = (
            () if chosen.document_start == "none" else (id_of(chosen.document_start, names.document_start),)
        )
        tokenizer = replace(tokenizer, start_of_document=start, opening=start)
    if chosen.document_end == "none":
        tokenizer = replace(tokenizer, end_of_document=None)
    elif chosen.document_end:
        end = id_of(chosen.document_end, names.document_end)
        tokenizer = replace(tokenizer, end_of_document=end, closing=end)
    return tokenizer


def _gpt2(files: TokenizerFiles) -> TextTokenizer:
    words = json.loads("".join(_lines(files, "vocab.json")))
    lines = (line for line in _lines(files, "merges.txt") if not line.startswith("#version"))
    merges = [(left, right) for left, right in (line.split(" ") for line in lines if line)]
    backend = tokenizers.Tokenizer(models.BPE(words, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _of_backend(backend, _id_of(backend, END_OF_TEXT))


def _wordpiece(files: TokenizerFiles, lowercase: bool | None) -> TextTokenizer:
    words = {word: number for number, word in enumerate(_lines(files, "vocab.txt"))}
    if lowercase is None:
        lowercase = not any(re.fullmatch("[A-Z][a-z]*", word) for word in words)
    backend = tokenizers.Tokenizer(models.WordPiece(words, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return _of_backend(backend, {token: _id_of(backend, token) for token in BERT_TOKENS}["[SEP]"])


def _lines(files: TokenizerFiles, name: str) -> list[str]:
    if name not in files:
        raise FileNotFoundError(f"there is no {name} there")
    return io.StringIO(files[name].decode(), newline=None).read().rstrip("\n").split("\n")


def _of_backend(backend: tokenizers.Tokenizer, end: int) -> TextTokenizer:
    size = max(backend.get_vocab().values()) + 1
    return TextTokenizer(backend, size, end_of_sequence=end, closing=end, end_of_document=end)


def _id_of(backend: tokenizers.Tokenizer, token: str) -> int:
    if (number := backend.token_to_id(token)) is None:
        raise ValueError(f"its vocabulary has no {token}")
    return int(number)
