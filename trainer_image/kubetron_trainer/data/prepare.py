"""`kubetron data prepare`. It imports no torch, so it starts at once."""

import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from kubetron.recipe.preparation import Preparation
from kubetron_trainer.data.indexed_writer import Encoder, Totals, tokenize
from kubetron_trainer.data.readers import list_files, read_passages
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.data.types import bad_data, without_extension
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic

# Errors name a recipe's fields. These are the command's words for them.
WORDS = {
    "data.textField": "--text-field",
    "data.tokenizer.path": "--tokenizer-path",
    "data.sources": "the inputs",
    "the type, and `volumes`": "and --tokenizer",
    "huggingface.tokenSecretRef": "HF_TOKEN",
}


def prepare(inputs: list[Path], settings: Preparation) -> Totals:
    prefix = Path(without_extension(settings.output))
    data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    _protect([data, index], settings)
    sizes = [(file, file.stat().st_size) for path in inputs for file in files_of(path)]
    encoder = Encoder(load_tokenizer(settings.tokenizer), settings.sentences)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with (
        TemporaryDirectory(prefix=atomic.DRAFT_PREFIX, dir=prefix.parent) as drafts,
        Progress(*columns, console=Console(stderr=True)) as bar,
    ):
        advance = partial(bar.advance, bar.add_task("tokenizing", total=sum(size for _, size in sizes)))
        passages = (each for file, _ in sizes for each in read_passages(file, settings.text_field, advance))
        totals = tokenize(passages, encoder, Path(drafts, "tokens"), settings.workers)
        if not totals.tokens:
            raise bad_data("the tokenizer makes no tokens of this text; check both")
        _protect([data, index], settings)
        index.unlink(missing_ok=True)  # first gone and last back, so that no crash leaves a false pair
        atomic.publish(Path(drafts, "tokens.bin"), data)
        atomic.publish(Path(drafts, "tokens.idx"), index)
    return totals


def files_of(path: Path) -> list[Path]:
    if not (found := list_files(path)):
        raise bad_data(f"the folder {path} has no files; check the path")
    return found


def _protect(outputs: list[Path], settings: Preparation) -> None:
    for path in outputs:
        if path.exists() and not settings.overwrite:
            raise bad_data(f"{path} exists; choose another --output, or pass --overwrite")


@contextmanager
def as_a_command(output: str, interrupted: str = "interrupted") -> Iterator[None]:
    """Ends the process with one line for whatever a user can mend."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except TrainingError as error:
        message = str(error)
        for field, option in WORDS.items():
            message = message.replace(field, option)
        sys.exit(message)
    except OSError as error:
        sys.exit(f"{error.filename or output}: {error.strerror}; check the path and its disk")
    except BrokenExecutor:
        sys.exit("a worker was killed, perhaps for lack of memory; lower --workers")
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def main() -> None:
    settings = Preparation.model_validate_json(sys.argv[1])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a worker is one core
    with as_a_command(settings.output):
        totals = prepare([Path(argument) for argument in sys.argv[2:]], settings)
    sentences = f"{totals.sequences:,} sentences, " * settings.sentences
    print(
        f"{without_extension(settings.output)}.bin and .idx: "
        f"{totals.documents:,} documents, {sentences}{totals.tokens:,} tokens"
    )


if __name__ == "__main__":
    main()
