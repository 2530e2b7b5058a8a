"""The stages of indexing: reading, tokenizing, embedding and searching.

Each passes over what an interrupted command has finished.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kubetron.recipe.tool_requests import EXACT_CHUNKS, RetroIndexRequest
from kubetron_trainer.data.errors import COMMAND_OPTIONS, bad_data
from kubetron_trainer.data.indexed_writer import PassageEncoder, in_batches, token_type
from kubetron_trainer.data.prepare import print_left_out, tokenizer_here
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.readers.listing import format_by_name
from kubetron_trainer.data.readers.remote import DataFile, RemoteFiles
from kubetron_trainer.data.readers.streams import open_bytes, size_of
from kubetron_trainer.data.tokenizer import TextTokenizer, load_tokenizer
from kubetron_trainer.families.retro.index import (
    MANIFEST,
    NUMBER,
    ChunkedText,
    IndexContents,
    IndexManifest,
    IndexOrigin,
    TokenizedPassage,
    open_chunks,
    write_chunks,
)
from kubetron_trainer.families.retro.indexer.embedding import SentenceEncoder, Vectors, decoder_of
from kubetron_trainer.families.retro.indexer.search import (
    EmbeddedChunks,
    Queries,
    approximate_neighbors,
    exact_neighbors,
    inverted_index,
    recall,
)
from kubetron_trainer.families.retro.indexer.workspace import (
    IndexWorkspace,
    blocks,
    complete_rows,
    lock_workspace,
    print_progress,
    show_progress,
)
from kubetron_trainer.storage import atomic

RECALL_QUERIES = 512

type Search = Callable[[Queries], NDArray[np.int64]]


def build_index(
    inputs: Sequence[Path | str],
    settings: RetroIndexRequest,
    load_encoder: Callable[[RetroIndexRequest], SentenceEncoder],
    remote: RemoteFiles | None = None,
) -> IndexManifest:
    """Builds the index of the inputs, or finishes one that was begun."""
    output = Path(settings.output)
    sources = _open_inputs(inputs, output, remote)
    tokenizer = load_tokenizer(tokenizer_here(settings.tokenizer, remote), COMMAND_OPTIONS)
    return index_sources(sources, tokenizer, settings, load_encoder)


def index_sources(
    sources: list[SourceReader],
    tokenizer: TextTokenizer,
    settings: RetroIndexRequest,
    load_encoder: Callable[[RetroIndexRequest], SentenceEncoder],
) -> IndexManifest:
    """The same, for sources that are listed already."""
    with lock_workspace(Path(settings.output)) as workspace:
        encoder = load_encoder(settings)
        origin = IndexOrigin(
            text_digest=_text_digest(sources),
            vocabulary=tokenizer.vocabulary(),
            lowercase=getattr(tokenizer.backend and tokenizer.backend.normalizer, "lowercase", None),
            encoder_digest=encoder.digest,
            **settings.model_dump(include=set(IndexOrigin.model_fields)),
        )
        if finished := workspace.begin(origin, settings.probes, settings.overwrite):
            return finished
        manifest = _run_stages(sources, tokenizer, encoder, settings, origin, workspace)
        atomic.write_atomically(workspace.work / MANIFEST, manifest.model_dump_json(by_alias=True))
        return workspace.publish()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Gives the encoder and the search so many cores, in a process that otherwise keeps to one."""
    import faiss
    import torch

    before = torch.get_num_threads(), faiss.omp_get_max_threads()
    torch.set_num_threads(count)
    faiss.omp_set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        faiss.omp_set_num_threads(before[1])


def _run_stages(
    sources: list[SourceReader],
    tokenizer: TextTokenizer,
    encoder: SentenceEncoder,
    settings: RetroIndexRequest,
    origin: IndexOrigin,
    workspace: IndexWorkspace,
) -> IndexManifest:
    contents = _tokenize(sources, tokenizer, settings, workspace.work)
    embedded = _embed(open_chunks(workspace.work, contents), tokenizer, encoder, settings, workspace.work)
    search, measured = _search_for(embedded, settings, workspace.work)
    probes = None if measured is None else settings.probes
    neighbors = complete_rows(
        "searching",
        workspace.neighbors(probes),
        (contents.chunks, settings.neighbors),
        NUMBER.str,
        lambda block: search(embedded.queries(np.arange(block.start, block.stop))),
    )
    return IndexManifest(
        origin=origin,
        contents=contents,
        tokenizer=settings.tokenizer,
        vocab_size=tokenizer.size,
        probes=probes,
        recall=measured,
        missing=sum(int((neighbors[block] < 0).sum()) for block in blocks(contents.chunks)),
    )


def _embed(
    chunks: ChunkedText,
    tokenizer: TextTokenizer,
    encoder: SentenceEncoder,
    settings: RetroIndexRequest,
    work: Path,
) -> EmbeddedChunks:
    if chunks.documents < 2:
        raise bad_data(
            "the text is one document, and neighbors come only from others; give a file or a JSON Lines "
            "record for each document (`split --lines 200` cuts up a plain file)"
        )
    if (training := chunks.document_at_share(settings.training_share)) < 2:
        raise bad_data(
            f"--split leaves {training} of {chunks.documents:,} documents to retrieve from, and it takes 2; "
            "raise its first number, or add documents"
        )
    decode = decoder_of(tokenizer, settings.tokenizer.type)

    def embed(block: slice) -> Vectors:
        ids = [chunks.starting_at(chunk, chunks.size).tolist() for chunk in range(block.start, block.stop)]
        return encoder.embed(decode(ids))

    vectors = complete_rows("embedding", work / "embeddings.bin", (chunks.count, encoder.width), "<f2", embed)
    return EmbeddedChunks(chunks, vectors, chunks.first_chunk(training))


def _search_for(
    embedded: EmbeddedChunks, settings: RetroIndexRequest, work: Path
) -> tuple[Search, float | None]:
    """The search that the settings choose, and its recall if it is approximate."""
    count, chunks = settings.neighbors, embedded.chunks.count
    if settings.search == "exact" or (settings.search == "auto" and chunks <= EXACT_CHUNKS):
        return partial(exact_neighbors, embedded, count=count), None
    search = partial(
        approximate_neighbors, inverted_index(embedded, work), count=count, probes=settings.probes
    )
    some = embedded.queries(np.unique(np.random.RandomState(0).randint(chunks, size=RECALL_QUERIES)))
    measured = round(recall(embedded, some, search(some)), 4)
    print_progress(
        f"recall {measured:.2f} with --probes {settings.probes}; "
        "for more, interrupt and raise that, which repeats only the search"
    )
    return search, measured


def _open_inputs(
    inputs: Sequence[Path | str], output: Path, remote: RemoteFiles | None
) -> list[SourceReader]:
    """Lists the inputs. A file that is named twice would retrieve itself, as another document."""
    found: dict[DataFile, DataFile] = {}
    sources = []
    for path in inputs:
        if output.resolve().is_relative_to(Path(path).resolve()):
            raise bad_data(f"--output {output} lies in the input {path}; choose a folder outside it")
        sources.append(SourceReader(path, names=COMMAND_OPTIONS, remote=remote))
        for file in sources[-1].files:
            if (real := file.resolve(strict=True) if isinstance(file, Path) else file) in found:
                raise bad_data(f"{file} is among the inputs twice (also as {found[real]}); name it once")
            if isinstance(file, Path) and not file.is_file():
                raise bad_data(f"{file} is not a regular file, so it cannot be read again; save it as one")
            found[real] = file
    return sources


def _text_digest(sources: list[SourceReader]) -> str:
    """A digest of the content alone, so that work goes on after the files were copied to another machine."""
    digest = sha256()
    with show_progress("reading", sum(each.size for each in sources)) as advance:
        for file in (file for source in sources for file in source.files):
            with open_bytes(file) as stream:
                digest.update(file_digest(stream, sha256).digest())
            if format_by_name(file) == "csv":  # the same bytes under another name may be one document
                digest.update(b"csv")
            advance(size_of(file))
    return digest.hexdigest()


def _tokenize(
    sources: list[SourceReader], tokenizer: TextTokenizer, settings: RetroIndexRequest, work: Path
) -> IndexContents:
    marker = work / "contents.json"
    if not marker.exists():
        passages = _tokenized_passages(sources, tokenizer, settings)
        contents = write_chunks(passages, work, token_type(tokenizer), settings.chunk_size)
        atomic.write_atomically(marker, contents.model_dump_json())
        print_left_out(sources)
    return IndexContents.model_validate_json(marker.read_bytes())


def _tokenized_passages(
    sources: list[SourceReader], tokenizer: TextTokenizer, settings: RetroIndexRequest
) -> Iterator[TokenizedPassage]:
    with show_progress("tokenizing", sum(each.size for each in sources)) as advance:
        passages = (each for source in sources for each in source.passages(settings.text_field, advance))
        encoder = PassageEncoder(tokenizer, sentences=False)
        encoder.bulk.distrust()  # embedding takes far longer, so fastokens is not worth a second pass
        for batch in in_batches(passages):
            ids, lengths = encoder.by_passage(batch)
            for passage, own in zip(batch.passages, np.split(ids, lengths.cumsum()[:-1]), strict=True):
                yield own.tolist(), passage.ends_document
