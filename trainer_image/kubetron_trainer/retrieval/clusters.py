"""Faiss's inverted index, with its lists on disk.

There is a list for every few hundred chunks, and a graph to find the nearest lists. So neither adding a
chunk nor searching for one costs much more in a larger corpus.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.retro.index import NUMBER
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.retrieval.encoder import Vectors
from kubetron_trainer.retrieval.exact import Embedded
from kubetron_trainer.retrieval.meter import metered
from kubetron_trainer.retrieval.rows import blocks, complete_rows
from kubetron_trainer.storage import atomic

LIST_CHUNKS = 256
MOST_LISTS = 1 << 20  # their centers are all that is held in memory
ROUNDS, SAMPLES_PER_LIST = 5, 40
GRAPH_LINKS, GRAPH_BREADTH = 16, 24  # a chunk that misses its nearest list is still in a near one
SCALING_SAMPLES = 16_384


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
    draft = path.with_suffix(".draft")
    draft.write_bytes(faiss.serialize_index(index))
    atomic.sync(draft)
    draft.replace(path)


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
