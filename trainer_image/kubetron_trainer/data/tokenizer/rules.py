"""Resolves a tokenizer's files into plain rules, by transformers' `AutoTokenizer`.

transformers does not follow tokenizer.json to the letter: it adds the tokens of tokenizer_config.json, and
many of its classes bring rules of their own. Importing it takes seconds, so what it made of the same files
is kept in Hugging Face's cache of assets. In a pod, that is in the run's folder.
"""

import json
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from kubetron.report import VersionedRecord
from kubetron_trainer import hub
from kubetron_trainer.data.tokenizer.files import CONFIG, TokenizerFiles, write_files
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import RecordError, read_record

CACHE_VERSION = 1  # part of each name: raise it when the same files would give other rules


class TokenizerRules(VersionedRecord):
    """All that `AutoTokenizer` knows of a tokenizer, for processes that do not import transformers."""

    backend: str
    """The tokenizers library's JSON."""
    special_tokens: dict[str, str]
    chat_templates: dict[str, str]
    model_end: int | None
    """The first `eos_token_id` of config.json."""


def resolve(files: TokenizerFiles, hub_id: str = "") -> TokenizerRules:
    """The rules of these files. transformers corrects those of a few repositories, by their `hub_id`."""
    from huggingface_hub import constants

    if not files.keys() & hub.VOCABULARY_FILES:  # or it would make up one of special tokens alone
        raise ValueError("there is no tokenizer.json there")
    digests = sorted((name, sha256(content).hexdigest()) for name, content in files.items())
    identity = json.dumps([CACHE_VERSION, version("transformers"), tokenizers.__version__, hub_id, digests])
    path = Path(constants.HF_ASSETS_CACHE, "kubetron", f"{sha256(identity.encode()).hexdigest()[:32]}.json")
    with suppress(OSError, RecordError):
        return read_record(TokenizerRules, path)
    _ensure_json(files)
    with TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        rules = _ask_transformers(folder, hub_id, has_config=CONFIG in files)
    with suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_atomically(path, rules.model_dump_json())
    return rules


def _ensure_json(files: TokenizerFiles) -> None:
    """Names a file that is no JSON, which the libraries' errors do not."""
    for name in (name for name in files if name.endswith(".json")):
        try:
            json.loads(files[name].decode())
        except ValueError as error:
            is_pointer = files[name].startswith(b"version https://git-lfs")
            reason = "a Git LFS pointer: run `git lfs pull`" if is_pointer else f"not JSON in UTF-8: {error}"
            raise ValueError(f"{name} is {reason}") from None


def _ask_transformers(folder: str, hub_id: str, *, has_config: bool) -> TokenizerRules:
    from transformers import AutoTokenizer

    config = _model_config(folder, has_config)
    config.name_or_path = hub_id
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ValueError("it needs code of its own, which is never run") from None
        raise
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # a saved tokenizer may have these on, and would silently cut every document
    backend.no_padding()
    templates, end = tokenizer.chat_template or {}, getattr(config, "eos_token_id", None)
    named = tokenizer.special_tokens_map.items()
    return TokenizerRules(
        backend=backend.to_str(),
        special_tokens={name: token for name, token in named if isinstance(token, str)},
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        model_end=next(iter(end), None) if isinstance(end, list) else end,
    )


def _model_config(folder: str, has_config: bool) -> Any:
    """What `AutoTokenizer` itself would take for the model's config."""
    from transformers import AutoConfig, PreTrainedConfig

    if not has_config:
        return PreTrainedConfig()
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        return PreTrainedConfig.from_pretrained(folder)
