"""The true nearest neighbors: every query against every chunk that may be retrieved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.retro.chunks import Chunks
from kubetron_trainer.retrieval.encoder import Vectors
from kubetron_trainer.retrieval.meter import metered
from kubetron_trainer.retrieval.rows import blocks

SCORE_TOLERANCE = 1e-5  # a copy of a true neighbor is as good as that one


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
