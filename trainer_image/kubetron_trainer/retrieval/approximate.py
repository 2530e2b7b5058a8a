"""Near neighbors from other documents, at a cost for each query that has a bound."""

from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.retrieval.clusters import GRAPH_BREADTH, LIST_CHUNKS
from kubetron_trainer.retrieval.encoder import Vectors
from kubetron_trainer.retrieval.exact import Queries

SPARE = 32  # results that may be of the query's own document before it needs a second search
WIDENINGS = (1, 4, 16)  # of the probes, while the lists hold too little but the query's own document
LONGEST_SCAN = 4  # in usual lists for each probe: a million copies of one chunk make one list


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
