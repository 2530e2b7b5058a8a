"""`kubetron data`: the trainer's tools, which run as processes of their own."""

import json
import math
import os
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kubetron.cli.options import File, Output, OutputFormat, Overrides, UsageError
from kubetron.cli.runners.tools import exec_module, inherited_file, require_extra

if TYPE_CHECKING:
    from kubetron.recipe.schema.data import Tokenizer

app = typer.Typer(
    help="Look at data, and get it ready for training.", no_args_is_help=True, rich_markup_mode=None
)


class TokenizerType(StrEnum):
    """The values of `--tokenizer`."""

    HUGGINGFACE = "huggingface"
    GPT2 = "gpt2"
    WORDPIECE = "wordpiece"
    BYTES = "bytes"


class InputFormat(StrEnum):
    """The values of `--format`."""

    TEXT = "text"
    CHAT = "chat"


class SearchMethod(StrEnum):
    """The values of `--search`."""

    AUTO = "auto"
    EXACT = "exact"
    APPROXIMATE = "approximate"


Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Files of text or records, folders or globs, or their URLs."),
]
TokenizerKind = Annotated[TokenizerType, typer.Option(help="Its type.")]
TokenizerPath = Annotated[str | None, typer.Option(metavar="PATH", help="Its hub id, folder or file.")]
Lowercase = Annotated[
    bool | None, typer.Option("--lowercase/--cased", help="With wordpiece. Default: as the vocabulary is.")
]
TextField = Annotated[str, typer.Option(metavar="KEY", help="The key or column of the text.")]


@app.command()
def show(
    file: File,
    count: Annotated[int, typer.Option(min=0, max=100_000, metavar="N", help="How many samples.")] = 3,
    overrides: Overrides = None,
    output: Output = OutputFormat.TABLE,
) -> None:
    """Print a recipe's first samples as the trainer sees them, and what each source holds."""
    from kubetron.cli.inputs.check import check_one

    launch = check_one(file, overrides or [])
    require_extra("trainer", "torch", "megatron")
    with inherited_file(launch.serialize()) as frozen:
        exec_module("kubetron_trainer.show", f"/dev/fd/{frozen}", count, output)


@app.command()
def prepare(
    inputs: Inputs,
    output: Annotated[
        str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and .idx, or for chat that folder.")
    ],
    kind: Annotated[InputFormat, typer.Option("--format", help="What the inputs hold.")] = InputFormat.TEXT,
    tokenizer: TokenizerKind = TokenizerType.HUGGINGFACE,
    tokenizer_path: TokenizerPath = None,
    lowercase: Lowercase = None,
    document_start: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="Or bos, eos, none. Default: as in pretraining.")
    ] = None,
    document_end: Annotated[str | None, typer.Option(metavar="TOKEN", help="In the same way.")] = None,
    text_field: TextField = "text",
    sentences: Annotated[bool, typer.Option("--sentences", help="Split into sentences, for BERT.")] = False,
    chat_template: Annotated[str | None, typer.Option(metavar="FILE", help="As data.chatTemplate.")] = None,
    chat_template_arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="As data.chatTemplateArguments.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Processes. Default: one for each core.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that are there.")] = False,
) -> None:
    """Tokenize text into Megatron's indexed files, or conversations into a folder of examples."""
    from kubetron.recipe.tool_requests import DataPrepareRequest

    _ensure_on_a_disk(output)
    chosen = _tokenizer_of(tokenizer, tokenizer_path, lowercase)
    if tokenizer is not TokenizerType.WORDPIECE and (sentences or lowercase is not None):
        raise UsageError("--sentences, --lowercase and --cased are for BERT; use --tokenizer wordpiece")
    if "" in (document_start, document_end):
        raise UsageError("--document-start or --document-end is empty; give a token, or none")
    if (document_start or document_end) and (sentences or kind is InputFormat.CHAT):
        raise UsageError("--document-start and --document-end are not for sentences or chat; remove them")
    chosen = chosen.model_copy(update={"document_start": document_start, "document_end": document_end})
    if kind is InputFormat.CHAT:
        if tokenizer is not TokenizerType.HUGGINGFACE or text_field != "text":
            raise UsageError("--format chat needs --tokenizer huggingface, and reads no --text-field")
    elif chat_template or chat_template_arguments:
        raise UsageError("--chat-template and its arguments are for conversations; add --format chat")
    elif not Path(output).name or output.endswith("/"):
        raise UsageError(f"--output {output!r} is a folder; add the files' name, as in {Path(output, 'web')}")
    require_extra("trainer", "numpy", "tokenizers", "fastokens")
    settings = {
        "output": output,
        "tokenizer": chosen,
        "textField": text_field,
        "sentences": sentences,
        "format": kind.value,
        "chatTemplate": chat_template,
        "chatTemplateArguments": _chat_arguments(chat_template_arguments or "{}"),
        "workers": workers or _cores(),
        "overwrite": overwrite,
    }
    request = DataPrepareRequest.model_validate(settings).model_dump_json(by_alias=True)
    exec_module("kubetron_trainer.data.prepare", request, *inputs)


@app.command()
def retro_index(
    inputs: Inputs,
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder of the index.")],
    encoder: Annotated[
        str, typer.Option(metavar="MODEL", help="The hub id or folder of a sentence-transformers model.")
    ],
    tokenizer: TokenizerKind = TokenizerType.HUGGINGFACE,
    tokenizer_path: TokenizerPath = None,
    lowercase: Lowercase = None,
    text_field: TextField = "text",
    chunk_size: Annotated[
        int, typer.Option(min=1, max=8192, metavar="N", help="Tokens, as model.retro.chunkSize.")
    ] = 64,
    neighbors: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="Stored for each chunk. Leave some to spare.")
    ] = 8,
    split: Annotated[
        str, typer.Option(metavar="A,B,C", help="As data.split. Only training text is retrieved.")
    ] = "98,1,1",
    search: Annotated[
        SearchMethod, typer.Option(help="`auto` is exact for a small corpus.")
    ] = SearchMethod.AUTO,
    probes: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="Lists that an approximate search reads.")
    ] = 32,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoder's, as cuda:1. Default: a GPU, if any.")
    ] = None,
    batch_size: Annotated[
        int, typer.Option(min=1, max=2048, metavar="N", help="Chunks that the encoder reads at once.")
    ] = 64,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an index, or unfinished work on other inputs.")
    ] = False,
) -> None:
    """Find the neighbors of each chunk of a corpus, for RETRO. Run it again to resume."""
    from kubetron.recipe.tool_requests import RetroIndexRequest

    _ensure_on_a_disk(output)
    chosen = _tokenizer_of(tokenizer, tokenizer_path, lowercase)
    if tokenizer is not TokenizerType.WORDPIECE and lowercase is not None:
        raise UsageError("--lowercase and --cased are for --tokenizer wordpiece; remove them")
    for option, value in (("--output", output), ("--encoder", encoder)):
        if not value.strip():
            raise UsageError(f"{option} is empty; give it a value")
    settings = {
        "output": output,
        "tokenizer": chosen,
        "textField": text_field,
        "encoder": encoder,
        "chunkSize": chunk_size,
        "neighbors": neighbors,
        "trainingShare": _training_share(split),
        "search": search.value,
        "probes": probes,
        "batchSize": batch_size,
        "device": device or None,
        "overwrite": overwrite,
    }
    require_extra("retro", "faiss", "sentence_transformers")
    request = RetroIndexRequest.model_validate(settings).model_dump_json(by_alias=True)
    exec_module("kubetron_trainer.families.retro.indexer", request, *inputs)


def _ensure_on_a_disk(output: str) -> None:
    from kubetron.recipe.schema.urls import is_url

    if is_url(output):
        raise UsageError("--output cannot be a URL; write to a disk, and upload the files from there")


def _tokenizer_of(kind: TokenizerType, path: str | None, lowercase: bool | None) -> "Tokenizer":
    from kubetron.recipe.schema.data import Tokenizer

    chosen = Tokenizer(type=kind.value, path=path or None, lowercase=lowercase)
    if chosen.has_files and not chosen.path:
        raise UsageError(f"--tokenizer {kind} needs --tokenizer-path; give a hub id or a folder")
    if chosen.path and not chosen.has_files:
        raise UsageError(f"--tokenizer {kind} reads no files; remove --tokenizer-path")
    return chosen


def _chat_arguments(text: str) -> dict[str, object]:
    from kubetron.recipe.schema.data import why_no_chat_argument

    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise UsageError(
            """--chat-template-arguments is no JSON object; write it as '{"enable_thinking": false}'"""
        )
    for name in arguments:
        if reason := why_no_chat_argument(name):
            raise UsageError(f"--chat-template-arguments has {name}, and {reason}; remove it")
    return arguments


def _training_share(split: str) -> float:
    try:
        shares = [float(word) for word in re.split(r"\s*,\s*|\s+", split.strip("[] "))]
    except ValueError:
        shares = []
    if len(shares) != 3 or not (shares[0] > 0 and min(shares) >= 0 and math.isfinite(sum(shares))):
        raise UsageError(f"--split {split!r} is not shares for training, validation and test; write 98,1,1")
    return shares[0] / sum(shares)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
