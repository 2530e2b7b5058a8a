"""Finds each chunk's nearest neighbors among the chunks of other documents, exactly or with Faiss.

The exact search scores every query against every chunk that may be retrieved. The approximate one has a bound
on its cost for each query. It uses Faiss's inverted index with its lists on disk: a list for every few
hundred chunks, and a graph to find the nearest lists. So neither adding a chunk nor searching for one costs
much more in a larger corpus.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.families.retro.index import NUMBER, ChunkedText
from kubetron_trainer.families.retro.indexer.embedding import Vectors
from kubetron_trainer.families.retro.indexer.workspace import blocks, complete_rows, show_progress
from kubetron_trainer.storage import atomic

SCORE_TOLERANCE = 1e-5  # a copy of a true neighbor is as good as that one

SPARE_RESULTS = 32  # results that may be of the query's own document before it needs a second search
WIDENINGS = (1, 4, 16)  # of the probes, while the lists hold too little but the query's own document
LONGEST_SCAN = 4  # in usual lists for each probe: a million copies of one chunk make one list

LIST_CHUNKS = 256
MOST_LISTS = 1 << 20  # their centers are all that is held in memory
KMEANS_ROUNDS, SAMPLES_PER_LIST = 5, 40
GRAPH_LINKS, GRAPH_BREADTH = 16, 24  # a chunk that misses its nearest list is still in a near one
SCALING_SAMPLES = 16_384


class Queries(NamedTuple):
    """The embeddings of some chunks whose neighbors are sought."""

    vectors: Vectors
    firsts: NDArray[np.int64]
    stops: NDArray[np.int64]
    """With `firsts`, the chunks of each query's own document."""

    def is_own(self, chunks: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (self.firsts[:, None] <= chunks) & (chunks < self.stops[:, None])


@dataclass(frozen=True)
class EmbeddedChunks:
    """A corpus's chunks with their embeddings."""

    chunks: ChunkedText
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
    embedded: EmbeddedChunks, queries: Queries, count: int, advance: Callable[[int], None] = lambda _: None
) -> NDArray[np.int64]:
    """The true neighbors, nearest first, and then -1 where the other documents have too few chunks."""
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


def recall(embedded: EmbeddedChunks, queries: Queries, found: NDArray[np.int64]) -> float:
    """The share of the true neighbors that were found."""

    def scores(chunks: NDArray[np.int64]) -> Any:
        return np.einsum("qkw,qw->qk", embedded.read(chunks), queries.vectors)

    with show_progress("measuring", embedded.retrievable) as advance:  # it reads every embedding
        true = exact_neighbors(embedded, queries, found.shape[1], advance)
    least = np.where(true >= 0, scores(true), np.inf).min(axis=1, keepdims=True)
    hits = (found >= 0) & (scores(found) >= least - SCORE_TOLERANCE)
    return float(hits.sum() / max(1, (true >= 0).sum()))


def approximate_neighbors(index: Any, queries: Queries, count: int, probes: int) -> NDArray[np.int64]:
    """The neighbors in the nearest lists, nearest first, and then -1 where too few were found."""
    found = _search(index, queries.vectors, count + SPARE_RESULTS, probes)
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


def inverted_index(embedded: EmbeddedChunks, work: Path) -> Any:
    """Builds and opens the inverted index. Each of its three steps is kept once it is done."""
    graph, index = work / "graph.faiss", work / "index.faiss"
    if not index.exists():
        if not graph.exists():
            _save(_graph_of(_centers(embedded)), graph)
        quantizer = faiss.read_index(str(graph))
        assignments = complete_rows(
            "assigning",
            work / "homes.bin",
            (embedded.retrievable, 1),
            "<i4",
            lambda block: quantizer.assign(embedded.read(block), 1),
        )
        _save(_filled_index(embedded, quantizer, assignments[:, 0], work), index)
    opened: Any = faiss.read_index(str(index), faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY)
    lists: Any = faiss.downcast_InvertedLists(opened.invlists)
    lists.prefetch_nthread = 0  # or it starts 32 threads for each search
    return opened


def _save(index: Any, path: Path) -> None:
    with atomic.drafting(path) as draft:
        draft.write_bytes(faiss.serialize_index(index))


def _spread(count: int, among: int, random: np.random.RandomState) -> NDArray[np.int64]:
    """Random numbers below `among`: one from each of `count` equal stretches."""
    edges = np.linspace(0, among, min(count, among) + 1).astype(np.int64)
    return random.randint(edges[:-1], edges[1:])


def _centers(embedded: EmbeddedChunks) -> Vectors:
    """The centers of the lists, by spherical k-means. Faiss's own holds its whole sample in memory."""
    among, random = embedded.retrievable, np.random.RandomState(0)
    lists = min(MOST_LISTS, -(-among // LIST_CHUNKS))
    centers, samples = embedded.read(_spread(lists, among, random)), min(among, lists * SAMPLES_PER_LIST)
    with show_progress("clustering", KMEANS_ROUNDS * samples) as advance:
        for _ in range(KMEANS_ROUNDS):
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


def _filled_index(embedded: EmbeddedChunks, quantizer: Any, assignments: NDArray[Any], work: Path) -> Any:
    """Fills the lists one by one: adding in the order of the text would move each on disk again and again."""
    kind, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexIVFScalarQuantizer(quantizer, quantizer.d, quantizer.ntotal, kind, metric, False)
    index.train(embedded.read(_spread(SCALING_SAMPLES, len(assignments), np.random.RandomState(0))))
    path = work / "lists.faiss"
    path.unlink(missing_ok=True)
    # Both files are written through a mapping, where a full disk would be a bare SIGBUS.
    if shutil.disk_usage(work).free < (need := len(assignments) * (index.code_size + 2 * NUMBER.itemsize)):
        raise bad_data(f"{work} lacks room for {need:,} bytes of lists; make some, and run the command again")
    lists: Any = faiss.OnDiskInvertedLists(index.nlist, index.code_size, str(path))
    index.replace_invlists(lists, True)
    lists.this.disown()
    with show_progress("indexing", len(assignments)) as advance:
        for number, members in enumerate(_members(assignments, index.nlist, work / "members.bin")):
            for block in blocks(len(members)):
                chunks = np.array(members[block])
                codes = index.sq.compute_codes(embedded.read(chunks))
                lists.add_entries(number, len(chunks), faiss.swig_ptr(chunks), faiss.swig_ptr(codes))
                advance(len(chunks))
    index.ntotal = len(assignments)
    atomic.sync(path)
    return index


def _members(assignments: NDArray[Any], lists: int, scratch: Path) -> Iterator[NDArray[np.int64]]:
    """The chunks of each list, by a counting sort into a file."""
    sizes = np.zeros(lists, np.int64)
    for block in blocks(len(assignments)):
        np.add.at(sizes, assignments[block], 1)
    ends, members = sizes.cumsum() - sizes, np.memmap(scratch, np.int64, "w+", shape=len(assignments))
    for block in blocks(len(assignments)):
        order = assignments[block].argsort(kind="stable")
        ordered = assignments[block][order]
        members[ends[ordered] + np.arange(len(order)) - ordered.searchsorted(ordered)] = block.start + order
        np.add.at(ends, ordered, 1)
    return (members[end - size : end] for end, size in zip(ends, sizes, strict=True))
