"""The stages of indexing, in order. Each passes over what an interrupted command has finished."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kubetron.recipe.preparation import EXACT_CHUNKS, Indexing
from kubetron_trainer.data.retro.chunks import Chunks
from kubetron_trainer.data.retro.index import MANIFEST, NUMBER, Manifest, Origin, open_chunks
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.tokenizers import Tokenizer, load_tokenizer
from kubetron_trainer.retrieval.approximate import approximate_neighbors
from kubetron_trainer.retrieval.clusters import inverted_index
from kubetron_trainer.retrieval.encoder import SentenceEncoder, Vectors, decoder_of
from kubetron_trainer.retrieval.exact import Embedded, Queries, exact_neighbors, recall
from kubetron_trainer.retrieval.meter import say
from kubetron_trainer.retrieval.rows import blocks, complete_rows
from kubetron_trainer.retrieval.text import input_files, text_digest, tokenized
from kubetron_trainer.retrieval.workspace import Workspace, locked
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
    tokenizer: Tokenizer,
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
    chunks: Chunks, tokenizer: Tokenizer, encoder: SentenceEncoder, settings: Indexing, work: Path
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
