"""From the input files to chunks of tokens."""

from collections.abc import Iterator
from hashlib import file_digest, sha256
from pathlib import Path

from kubetron.recipe.preparation import Indexing
from kubetron_trainer.data.prepare import files_of
from kubetron_trainer.data.readers import read_passages
from kubetron_trainer.data.retro.index import Contents, Piece, write_chunks
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.tokenizers import Tokenizer
from kubetron_trainer.data.tokenizing import Encoder, in_batches
from kubetron_trainer.retrieval.meter import metered
from kubetron_trainer.storage import atomic


def input_files(inputs: list[Path], output: Path) -> dict[Path, int]:
    """With their sizes. A file that is named twice would retrieve itself, as another document."""
    found: dict[Path, Path] = {}
    for path in inputs:
        if output.resolve().is_relative_to(path.resolve()):
            raise bad_data(f"--output {output} lies in the input {path}; choose a folder outside it")
        for file in files_of(path):
            if (real := file.resolve(strict=True)) in found:
                raise bad_data(f"{file} is among the inputs twice (also as {found[real]}); name it once")
            if not file.is_file():
                raise bad_data(f"{file} is not a regular file, so it cannot be read again; save it as one")
            found[real] = file
    return {file: file.stat().st_size for file in found.values()}


def text_digest(sizes: dict[Path, int]) -> str:
    """Of the content alone, so that work goes on after the files were copied to another machine."""
    digest = sha256()
    with metered("reading", sum(sizes.values())) as advance:
        for file, size in sizes.items():
            with file.open("rb") as stream:
                digest.update(file_digest(stream, sha256).digest())
            advance(size)
    return digest.hexdigest()


def tokenized(sizes: dict[Path, int], tokenizer: Tokenizer, settings: Indexing, work: Path) -> Contents:
    marker = work / "contents.json"
    if not marker.exists():
        token_type = Encoder(tokenizer, sentences=False).dtype
        contents = write_chunks(_pieces(sizes, tokenizer, settings), work, token_type, settings.chunk_size)
        atomic.write_atomically(marker, contents.model_dump_json())
    return Contents.model_validate_json(marker.read_bytes())


def _pieces(sizes: dict[Path, int], tokenizer: Tokenizer, settings: Indexing) -> Iterator[Piece]:
    with metered("tokenizing", sum(sizes.values())) as advance:
        passages = (each for file in sizes for each in read_passages(file, settings.text_field, advance))
        for batch in in_batches(passages):
            for (_, ends), ids in zip(batch, tokenizer.encode([each.text for each in batch]), strict=True):
                yield ids + [tokenizer.end_of_document] * ends, ends
