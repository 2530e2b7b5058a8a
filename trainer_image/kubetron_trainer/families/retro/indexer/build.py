"""The stages of indexing, from input files to neighbors. Each passes over what is already finished.

The stages of indexing, in order. Each passes over what an interrupted command has finished.

From the input files to chunks of tokens.
"""

from collections.abc import Callable, Iterator
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kubetron.recipe.preparation import EXACT_CHUNKS, Indexing
from kubetron_trainer.data.indexed_writer import Encoder, in_batches
from kubetron_trainer.data.prepare import files_of
from kubetron_trainer.data.readers import read_passages
from kubetron_trainer.data.tokenizer import TextTokenizer, load_tokenizer
from kubetron_trainer.data.types import bad_data
from kubetron_trainer.families.retro.index import (
    MANIFEST,
    NUMBER,
    Chunks,
    Contents,
    Manifest,
    Origin,
    Piece,
    open_chunks,
    write_chunks,
)
from kubetron_trainer.families.retro.indexer.search import (
    Embedded,
    Queries,
    SentenceEncoder,
    Vectors,
    approximate_neighbors,
    decoder_of,
    exact_neighbors,
    inverted_index,
    recall,
)
from kubetron_trainer.families.retro.indexer.workspace import (
    Workspace,
    blocks,
    complete_rows,
    locked,
    metered,
    say,
)
from kubetron_trainer.storage import atomic

RECALL_QUERIES = 512

type Search = Callable[[Queries], NDArray[np.int64]]


def build_index(
    inputs: list[Path], settings: Indexing, load_encoder: Callable[[Indexing], SentenceEncoder]
) -> Manifest:
    output = Path(settings.output)
    sizes, tokenizer = input_files(inputs, output), load_tokenizer(settings.tokenizer)
    with locked(output) as space:
        encoder = load_encoder(settings)
        origin = Origin(
            text_digest=text_digest(sizes),
            vocabulary=tokenizer.vocabulary(),
            lowercase=getattr(tokenizer.rules and tokenizer.rules.normalizer, "lowercase", None),
            encoder_digest=encoder.digest,
            **settings.model_dump(include=set(Origin.model_fields)),
        )
        if finished := space.begin(origin, settings.probes, settings.overwrite):
            return finished
        manifest = _work(sizes, tokenizer, encoder, settings, origin, space)
        atomic.write_atomically(space.work / MANIFEST, manifest.model_dump_json())
        return space.publish()


def _work(
    sizes: dict[Path, int],
    tokenizer: TextTokenizer,
    encoder: SentenceEncoder,
    settings: Indexing,
    origin: Origin,
    space: Workspace,
) -> Manifest:
    contents = tokenized(sizes, tokenizer, settings, space.work)
    embedded = _embedded(open_chunks(space.work, contents), tokenizer, encoder, settings, space.work)
    search, measured = _search_for(embedded, settings, space.work)
    probes = None if measured is None else settings.probes
    neighbors = complete_rows(
        "searching",
        space.neighbors(probes),
        (contents.chunks, settings.neighbors),
        NUMBER.str,
        lambda block: search(embedded.queries(np.arange(block.start, block.stop))),
    )
    return Manifest(
        origin=origin,
        contents=contents,
        tokenizer=settings.tokenizer,
        vocab_size=tokenizer.size,
        probes=probes,
        recall=measured,
        missing=sum(int((neighbors[block] < 0).sum()) for block in blocks(contents.chunks)),
    )


def _embedded(
    chunks: Chunks, tokenizer: TextTokenizer, encoder: SentenceEncoder, settings: Indexing, work: Path
) -> Embedded:
    if chunks.documents < 2:
        raise bad_data(
            "the text is one document, and neighbors come only from others; give a file or a JSON Lines "
            "record for each document (`split --lines 200` cuts up a plain file)"
        )
    if (training := chunks.cut(settings.training_share)) < 2:
        raise bad_data(
            f"--split leaves {training} of {chunks.documents:,} documents to retrieve from, and it takes 2; "
            "raise its first number, or add documents"
        )
    decode = decoder_of(tokenizer, settings.tokenizer.type)

    def embed(block: slice) -> Vectors:
        ids = [chunks.starting_at(chunk, chunks.size).tolist() for chunk in range(block.start, block.stop)]
        return encoder.embed(decode(ids))

    vectors = complete_rows("embedding", work / "embeddings.bin", (chunks.count, encoder.width), "<f2", embed)
    return Embedded(chunks, vectors, chunks.first_chunk(training))


def _search_for(embedded: Embedded, settings: Indexing, work: Path) -> tuple[Search, float | None]:
    """With its recall, if it is approximate."""
    count, chunks = settings.neighbors, embedded.chunks.count
    if settings.search == "exact" or (settings.search == "auto" and chunks <= EXACT_CHUNKS):
        return partial(exact_neighbors, embedded, count=count), None
    search = partial(
        approximate_neighbors, inverted_index(embedded, work), count=count, probes=settings.probes
    )
    some = embedded.queries(np.unique(np.random.RandomState(0).randint(chunks, size=RECALL_QUERIES)))
    measured = round(recall(embedded, some, search(some)), 4)
    say(
        f"recall {measured:.2f} with --probes {settings.probes}; "
        "for more, interrupt and raise that, which repeats only the search"
    )
    return search, measured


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


def tokenized(sizes: dict[Path, int], tokenizer: TextTokenizer, settings: Indexing, work: Path) -> Contents:
    marker = work / "contents.json"
    if not marker.exists():
        token_type = Encoder(tokenizer, sentences=False).dtype
        contents = write_chunks(_pieces(sizes, tokenizer, settings), work, token_type, settings.chunk_size)
        atomic.write_atomically(marker, contents.model_dump_json())
    return Contents.model_validate_json(marker.read_bytes())


def _pieces(sizes: dict[Path, int], tokenizer: TextTokenizer, settings: Indexing) -> Iterator[Piece]:
    with metered("tokenizing", sum(sizes.values())) as advance:
        passages = (each for file in sizes for each in read_passages(file, settings.text_field, advance))
        for batch in in_batches(passages):
            for (_, ends), ids in zip(batch, tokenizer.encode([each.text for each in batch]), strict=True):
                yield ids + [tokenizer.end_of_document] * ends, ends
