"""`kubetron data`: the trainer's tools, which run as processes of their own."""

import os
import sys
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kubetron.cli.errors import UsageError

app = typer.Typer(help="Get data ready for training.", no_args_is_help=True, rich_markup_mode=None)


class TokenizerType(StrEnum):
    HUGGINGFACE = "huggingface"
    GPT2 = "gpt2"
    WORDPIECE = "wordpiece"
    BYTES = "bytes"


@app.command()
def prepare(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Text or JSON Lines files, or folders of them.")
    ],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[TokenizerType, typer.Option(help="Its type.")] = TokenizerType.HUGGINGFACE,
    tokenizer_path: Annotated[
        str | None, typer.Option(metavar="PATH", help="Its hub id, folder or file.")
    ] = None,
    lowercase: Annotated[
        bool | None,
        typer.Option("--lowercase/--cased", help="With wordpiece. Default: as the vocabulary is."),
    ] = None,
    text_field: Annotated[
        str, typer.Option(metavar="KEY", help="A JSON record's key for its text.")
    ] = "text",
    sentences: Annotated[bool, typer.Option("--sentences", help="Split into sentences, for BERT.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Processes. Default: one for each core.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that are there.")] = False,
) -> None:
    """Tokenize text into Megatron's indexed files."""
    from kubetron.recipe.data import Tokenizer
    from kubetron.recipe.preparation import Preparation

    chosen = Tokenizer(type=tokenizer.value, path=tokenizer_path or None, lowercase=lowercase)
    if chosen.has_files and not chosen.path:
        raise UsageError(f"--tokenizer {tokenizer} needs --tokenizer-path; give a hub id or a folder")
    if chosen.path and not chosen.has_files:
        raise UsageError(f"--tokenizer {tokenizer} reads no files; remove --tokenizer-path")
    if tokenizer is not TokenizerType.WORDPIECE and (sentences or lowercase is not None):
        raise UsageError("--sentences, --lowercase and --cased are for BERT; use --tokenizer wordpiece")
    if not Path(output).name or output.endswith("/"):
        raise UsageError(f"--output {output!r} is a folder; add the files' name, as in {Path(output, 'web')}")
    if missing := [name for name in ("numpy", "tokenizers") if find_spec(name) is None]:
        raise UsageError(f"this needs {' and '.join(missing)}; install Kubetron with its [trainer] extra")
    settings = Preparation.model_validate(
        {
            "output": output,
            "tokenizer": chosen,
            "textField": text_field,
            "sentences": sentences,
            "workers": workers or _cores(),
            "overwrite": overwrite,
        }
    )
    arguments = ["-P", "-m", "kubetron_trainer.data.prepare", settings.model_dump_json(by_alias=True)]
    os.execv(sys.executable, [sys.executable, *arguments, *map(str, inputs)])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
