"""`kubetron data prepare --format chat`: tokenizes conversations into a folder that a recipe can name.

The examples are left whole, so the folder serves any `training.sequenceLength`.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from kubetron.recipe.tool_requests import DataPrepareRequest
from kubetron_trainer.data.chat.encoder import ChatEncoder
from kubetron_trainer.data.chat.template import ChatTemplates
from kubetron_trainer.data.errors import COMMAND_OPTIONS, bad_data
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sft.files import ARRAYS, SUMMARY, ExampleSummary, ExampleWriter, holds_examples
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.storage import atomic


def prepare_chat(
    sources: list[SourceReader], settings: DataPrepareRequest, advance: Callable[[int], None]
) -> ExampleSummary:
    """Tokenizes the sources into a draft, and moves the finished folder into place."""
    folder = Path(settings.output).resolve()
    _refuse_to_overwrite(folder, settings)
    tokenizer = load_tokenizer(settings.tokenizer, COMMAND_OPTIONS)
    templates = ChatTemplates.chosen(
        tokenizer, settings.chat_template, settings.chat_template_arguments, COMMAND_OPTIONS
    )
    writer = ExampleWriter(ChatEncoder(tokenizer, templates), tokenizer.vocabulary(), limit=None)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic.drafting(folder) as draft:
        summary = writer.write(sources, draft, settings.workers, advance)
        _refuse_to_overwrite(folder, settings)
        if folder.exists():
            shutil.rmtree(folder)
    return summary


def _refuse_to_overwrite(folder: Path, settings: DataPrepareRequest) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not holds_examples(folder) or {each.name for each in folder.iterdir()} - {SUMMARY, *ARRAYS}:
        raise bad_data(f"{settings.output} holds other files than prepared examples; choose another --output")
    if not settings.overwrite:
        raise bad_data(f"{settings.output} exists; choose another --output, or pass --overwrite")
