"""Embeds chunks, and finds their nearest neighbors, exactly or with Faiss.

The sentence encoder, and the text that it reads for each chunk.

The true nearest neighbors: every query against every chunk that may be retrieved.

Near neighbors from other documents, at a cost for each query that has a bound.

Faiss's inverted index, with its lists on disk.

There is a list for every few hundred chunks, and a graph to find the nearest lists. So neither adding a
chunk nor searching for one costs much more in a larger corpus.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders

from kubetron.huggingface.hub import is_local
from kubetron.recipe.preparation import Indexing
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.types import bad_data
from kubetron_trainer.families.retro.index import NUMBER, Chunks
from kubetron_trainer.families.retro.indexer.workspace import blocks, complete_rows, metered
from kubetron_trainer.storage import atomic

# Training never decodes, so these two types are loaded without one.
DECODERS = {"gpt2": decoders.ByteLevel, "wordpiece": decoders.WordPiece}

SCORE_TOLERANCE = 1e-5  # a copy of a true neighbor is as good as that one

SPARE = 32  # results that may be of the query's own document before it needs a second search
WIDENINGS = (1, 4, 16)  # of the probes, while the lists hold too little but the query's own document
LONGEST_SCAN = 4  # in usual lists for each probe: a million copies of one chunk make one list

LIST_CHUNKS = 256
MOST_LISTS = 1 << 20  # their centers are all that is held in memory
ROUNDS, SAMPLES_PER_LIST = 5, 40
GRAPH_LINKS, GRAPH_BREADTH = 16, 24  # a chunk that misses its nearest list is still in a near one
SCALING_SAMPLES = 16_384

type Vectors = NDArray[np.float32]
"""Each of length 1, so that the inner product is the cosine."""


@dataclass(frozen=True)
class SentenceEncoder:
    embed: Callable[[list[str]], Vectors]
    width: int
    digest: str
    """Of its weights, since what a name stands for can change."""


def load_encoder(settings: Indexing) -> SentenceEncoder:
    name = settings.encoder
    if is_local(name) and not Path(name).is_dir():
        raise bad_data(f"--encoder: {name} is not a folder; give a hub id, or the folder of a saved model")
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        model = SentenceTransformer(name, device="cpu")
    except Exception as error:  # of the hub, of transformers, or of any of the model's files
        raise bad_data(
            f"--encoder: cannot load {name} ({_brief(error)}); "
            "give the hub id or the folder of a model for sentence-transformers"
        ) from error
    digest = sha256()
    for _, weights in sorted(model.state_dict().items()):
        digest.update(weights.flatten().view(torch.uint8).numpy())
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")

    def embed(texts: list[str]) -> Vectors:
        try:
            vectors: Vectors = model.encode(
                texts, batch_size=settings.batch_size, device=device, normalize_embeddings=True
            )
        except (RuntimeError, AssertionError) as error:  # the second, from a torch without CUDA
            raise bad_data(
                f"{name} fails on {device} ({_brief(error)}); check --device, or lower --batch-size"
            ) from error
        if not np.isfinite(vectors).all():
            raise bad_data(f"--encoder: {name} gives numbers that are not finite; use another")
        return vectors

    return SentenceEncoder(embed, embed(["a"]).shape[1], digest.hexdigest()[:16])


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def decoder_of(tokenizer: TextTokenizer, kind: str) -> Callable[[list[list[int]]], list[str]]:
    """A chunk's text comes from its own tokens alone, so its neighbors can tell nothing of later ones."""
    rules = tokenizer.rules and tokenizers.Tokenizer.from_str(tokenizer.rules.to_str())
    if rules and kind in DECODERS:
        rules.decoder = DECODERS[kind]()

    def decode(chunks: list[list[int]]) -> list[str]:
        chunks = [[token for token in ids if token != tokenizer.end_of_document] for ids in chunks]
        return rules.decode_batch(chunks) if rules else [bytes(ids).decode(errors="ignore") for ids in chunks]

    return decode


class Queries(NamedTuple):
    vectors: Vectors
    firsts: NDArray[np.int64]
    stops: NDArray[np.int64]
    """With `firsts`, the chunks of each query's own document."""

    def is_own(self, chunks: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (self.firsts[:, None] <= chunks) & (chunks < self.stops[:, None])


@dataclass(frozen=True)
class Embedded:
    chunks: Chunks
    vectors: NDArray[Any]
    """Mapped from a file, and never read whole."""
    retrievable: int
    """The chunks before this one."""

    def read(self, rows: slice | NDArray[np.int64]) -> Vectors:
        return self.vectors[rows].astype(np.float32)

    def queries(self, rows: NDArray[np.int64]) -> Queries:
        firsts = self.chunks.first_chunks.read()
        following = firsts.searchsorted(rows, "right")
        stops = np.where(following < len(firsts), firsts.take(following, mode="clip"), self.chunks.count)
        return Queries(self.read(rows), firsts[following - 1], stops)


def exact_neighbors(
    embedded: Embedded, queries: Queries, count: int, advance: Callable[[int], None] = lambda _: None
) -> NDArray[np.int64]:
    """Nearest first, and then -1 where the other documents have too few chunks."""
    every = np.arange(len(queries.vectors))
    best = faiss.ResultHeap(len(every), count, keep_max=True)
    for block in blocks(embedded.retrievable):
        chunks = np.arange(block.start, block.stop)
        # A flat index takes one filter for all its queries, and with it no longer multiplies matrices.
        scores = queries.vectors @ embedded.read(block).T
        scores[queries.is_own(chunks)] = -np.inf
        best.add_result_subset(every, scores, chunks)
        advance(len(chunks))
    best.finalize()
    found: NDArray[np.int64] = best.I
    return found


def recall(embedded: Embedded, queries: Queries, found: NDArray[np.int64]) -> float:
    """The share of the true neighbors that were found."""

    def scores(chunks: NDArray[np.int64]) -> Any:
        return np.einsum("qkw,qw->qk", embedded.read(chunks), queries.vectors)

    with metered("measuring", embedded.retrievable) as advance:  # it reads every embedding
        true = exact_neighbors(embedded, queries, found.shape[1], advance)
    least = np.where(true >= 0, scores(true), np.inf).min(axis=1, keepdims=True)
    hits = (found >= 0) & (scores(found) >= least - SCORE_TOLERANCE)
    return float(hits.sum() / max(1, (true >= 0).sum()))


def approximate_neighbors(index: Any, queries: Queries, count: int, probes: int) -> NDArray[np.int64]:
    """Nearest first, and then -1 where too few were found."""
    found = _search(index, queries.vectors, count + SPARE, probes)
    found[queries.is_own(found)] = -1
    found = np.take_along_axis(found, (found < 0).argsort(axis=1, kind="stable"), axis=1)[:, :count]
    for widening in WIDENINGS:
        is_short = found[:, -1] < 0
        for first in np.unique(queries.firsts[is_short]).tolist():  # a search takes only one filter
            rows = np.flatnonzero(is_short & (queries.firsts == first))
            own = faiss.IDSelectorRange(first, int(queries.stops[rows[0]]))
            others = faiss.IDSelectorNot(own)
            found[rows] = _search(index, queries.vectors[rows], count, probes * widening, others)
    return found


def _search(index: Any, vectors: Vectors, count: int, probes: int, among: Any = None) -> NDArray[np.int64]:
    graph, choices = faiss.SearchParametersHNSW(), faiss.SearchParametersIVF()
    graph.efSearch = max(GRAPH_BREADTH, 2 * probes)
    choices.nprobe, choices.max_codes = probes, LONGEST_SCAN * LIST_CHUNKS * probes
    choices.quantizer_params, choices.sel = graph, among
    found: NDArray[np.int64] = index.search(vectors, count, params=choices)[1]
    return found


def inverted_index(embedded: Embedded, work: Path) -> Any:
    """Each of its three steps is kept once it is done."""
    graph, index = work / "graph.faiss", work / "index.faiss"
    if not index.exists():
        if not graph.exists():
            _save(_graph_of(_centers(embedded)), graph)
        quantizer = faiss.read_index(str(graph))
        homes = complete_rows(
            "assigning",
            work / "homes.bin",
            (embedded.retrievable, 1),
            "<i4",
            lambda block: quantizer.assign(embedded.read(block), 1),
        )
        _save(_filled(embedded, quantizer, homes[:, 0], work), index)
    opened: Any = faiss.read_index(str(index), faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY)
    lists: Any = faiss.downcast_InvertedLists(opened.invlists)
    lists.prefetch_nthread = 0  # or it starts 32 threads for each search
    return opened


def _save(index: Any, path: Path) -> None:
    with atomic.drafting(path) as draft:
        draft.write_bytes(faiss.serialize_index(index))


def _spread(count: int, among: int, random: np.random.RandomState) -> NDArray[np.int64]:
    """One from each of so many equal stretches."""
    edges = np.linspace(0, among, min(count, among) + 1).astype(np.int64)
    return random.randint(edges[:-1], edges[1:])


def _centers(embedded: Embedded) -> Vectors:
    """Spherical k-means over a stream. Faiss's own holds its whole sample in memory."""
    among, random = embedded.retrievable, np.random.RandomState(0)
    lists = min(MOST_LISTS, -(-among // LIST_CHUNKS))
    centers, samples = embedded.read(_spread(lists, among, random)), min(among, lists * SAMPLES_PER_LIST)
    with metered("clustering", ROUNDS * samples) as advance:
        for _ in range(ROUNDS):
            graph = _graph_of(centers)
            for block in blocks(samples):
                first, stop = block.start * among // samples, block.stop * among // samples
                vectors = embedded.read(first + _spread(block.stop - block.start, stop - first, random))
                np.add.at(centers, graph.assign(vectors, 1)[:, 0], vectors)  # one that gets none stays
                advance(len(vectors))
            faiss.normalize_L2(centers)
    return centers


def _graph_of(centers: Vectors) -> Any:
    graph = faiss.IndexHNSWFlat(centers.shape[1], GRAPH_LINKS, faiss.METRIC_INNER_PRODUCT)
    graph.hnsw.efSearch = GRAPH_BREADTH
    with _one_thread():  # or the links, and so the neighbors, could depend on timing
        graph.add(centers)
    return graph


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(threads)


def _filled(embedded: Embedded, quantizer: Any, homes: NDArray[Any], work: Path) -> Any:
    """A list at a time: adding in the order of the text would move each list on disk again and again."""
    kind, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexIVFScalarQuantizer(quantizer, quantizer.d, quantizer.ntotal, kind, metric, False)
    index.train(embedded.read(_spread(SCALING_SAMPLES, len(homes), np.random.RandomState(0))))
    path = work / "lists.faiss"
    path.unlink(missing_ok=True)
    # Both files are written through a mapping, where a full disk would be a bare SIGBUS.
    if shutil.disk_usage(work).free < (need := len(homes) * (index.code_size + 2 * NUMBER.itemsize)):
        raise bad_data(f"{work} lacks room for {need:,} bytes of lists; make some, and run the command again")
    lists: Any = faiss.OnDiskInvertedLists(index.nlist, index.code_size, str(path))
    index.replace_invlists(lists, True)
    lists.this.disown()
    with metered("indexing", len(homes)) as advance:
        for home, members in enumerate(_members(homes, index.nlist, work / "members.bin")):
            for block in blocks(len(members)):
                chunks = np.array(members[block])
                codes = index.sq.compute_codes(embedded.read(chunks))
                lists.add_entries(home, len(chunks), faiss.swig_ptr(chunks), faiss.swig_ptr(codes))
                advance(len(chunks))
    index.ntotal = len(homes)
    atomic.sync(path)
    return index


def _members(homes: NDArray[Any], lists: int, scratch: Path) -> Iterator[NDArray[np.int64]]:
    """The chunks of each list, by a counting sort into a file."""
    sizes = np.zeros(lists, np.int64)
    for block in blocks(len(homes)):
        np.add.at(sizes, homes[block], 1)
    ends, members = sizes.cumsum() - sizes, np.memmap(scratch, np.int64, "w+", shape=len(homes))
    for block in blocks(len(homes)):
        order = homes[block].argsort(kind="stable")
        ordered = homes[block][order]
        members[ends[ordered] + np.arange(len(order)) - ordered.searchsorted(ordered)] = block.start + order
        np.add.at(ends, ordered, 1)
    return (members[end - size : end] for end, size in zip(ends, sizes, strict=True))
