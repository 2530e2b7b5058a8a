"""`kubetron data prepare`: tokenizes text into indexed files, or conversations into a folder of examples."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from kubetron.huggingface.hub import HubRefusedError, HubUnreachableError
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.tool_requests import DataPrepareRequest
from kubetron_trainer.data.chat.prepare import prepare_chat
from kubetron_trainer.data.errors import COMMAND_OPTIONS, bad_data
from kubetron_trainer.data.indexed_writer import (
    PassageEncoder,
    TokenCounts,
    tokenize_to_indexed,
    without_extension,
)
from kubetron_trainer.data.parallel import ONE_CORE
from kubetron_trainer.data.prepared import RECORD_SUFFIX, write_prepared
from kubetron_trainer.data.readers import Passage, SourceReader
from kubetron_trainer.data.readers.remote import RemoteFiles
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.data.tokenizer.files import with_files_here
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic


def prepare(
    inputs: Sequence[Path | str], settings: DataPrepareRequest, remote: RemoteFiles | None = None
) -> TokenCounts:
    """Tokenizes the inputs into a draft, and moves the finished pair into place."""
    prefix = Path(without_extension(settings.output))
    data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    _refuse_to_overwrite([data, index], settings)
    sources = [SourceReader(path, names=COMMAND_OPTIONS, remote=remote) for path in inputs]
    encoder = PassageEncoder(
        load_tokenizer(tokenizer_here(settings.tokenizer, remote), COMMAND_OPTIONS), settings.sentences
    )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=atomic.DRAFT_PREFIX, dir=prefix.parent) as drafts,
        _progress_through(sources) as advance,
    ):

        def read() -> Iterator[Passage]:
            return (each for source in sources for each in source.passages(settings.text_field, advance))

        totals = tokenize_to_indexed(read, encoder, Path(drafts, "tokens"), settings.workers)
        if not totals.tokens:
            raise bad_data("the tokenizer makes no tokens of this text; check both")
        write_prepared(f"{drafts}/tokens", settings.tokenizer, encoder.tokenizer)
        _refuse_to_overwrite([data, index], settings)
        index.unlink(missing_ok=True)  # first gone and last back, so that no crash leaves a false pair
        for suffix in (".bin", RECORD_SUFFIX, ".idx"):
            atomic.publish(Path(drafts, f"tokens{suffix}"), Path(f"{prefix}{suffix}"))
    print_left_out(sources)
    return totals


def _prepare_conversations(inputs: list[str], settings: DataPrepareRequest, remote: RemoteFiles) -> str:
    """Returns the line that says what was written."""
    sources = [SourceReader(path, names=COMMAND_OPTIONS, remote=remote) for path in inputs]
    here = {
        "tokenizer": tokenizer_here(settings.tokenizer, remote),
        "chat_template": settings.chat_template and remote.file(settings.chat_template),
    }
    with _progress_through(sources) as advance:
        summary = prepare_chat(sources, settings.model_copy(update=here), advance)
    for line in summary.describe_left_out():
        print(line, file=sys.stderr)
    return f"{settings.output}: {summary.describe()}"


@contextmanager
def _progress_through(sources: list[SourceReader]) -> Iterator[Callable[[int], None]]:
    """Shows a bar, and gives the function that advances it by so many bytes."""
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        yield partial(bar.advance, bar.add_task("tokenizing", total=sum(each.size for each in sources)))


@contextmanager
def urls_of_a_command() -> Iterator[RemoteFiles]:
    """Reads URLs with the shell's credentials, and keeps nothing."""
    with TemporaryDirectory(prefix="kubetron-") as folder:
        yield RemoteFiles(Path(folder))


def tokenizer_here(chosen: Tokenizer, remote: RemoteFiles | None) -> Tokenizer:
    return with_files_here(chosen, remote, COMMAND_OPTIONS.tokenizer_path) if remote else chosen


def print_left_out(sources: list[SourceReader]) -> None:
    for source in sources:
        for line in source.counts.describe_left_out():
            print(f"{source.path}: {line}", file=sys.stderr)


def _refuse_to_overwrite(outputs: list[Path], settings: DataPrepareRequest) -> None:
    for path in outputs:
        if path.exists() and not settings.overwrite:
            raise bad_data(f"{path} exists; choose another --output, or pass --overwrite")


@contextmanager
def exit_on_errors(output: str, interrupted: str = "interrupted") -> Iterator[None]:
    """Ends the process with one line for whatever a user can mend."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (TrainingError, HubRefusedError, HubUnreachableError) as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or output}: {error.strerror}; check the path and its disk")
    except BrokenExecutor:
        sys.exit("a worker was killed, perhaps for lack of memory; lower --workers")
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def main() -> None:
    settings = DataPrepareRequest.model_validate_json(sys.argv[1])
    os.environ |= ONE_CORE
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or transformers spends seconds on it
    inputs = sys.argv[2:]
    with exit_on_errors(settings.output), urls_of_a_command() as remote:
        if settings.format == "chat":
            print(_prepare_conversations(inputs, settings, remote))
            return
        totals = prepare(inputs, settings, remote)
    sentences = f"{totals.sequences:,} sentences, " if settings.sentences else ""
    print(
        f"{without_extension(settings.output)}.bin and .idx: "
        f"{totals.documents:,} documents, {sentences}{totals.tokens:,} tokens"
    )


if __name__ == "__main__":
    main()
