"""The files of NeMo 1's RETRO scripts."""

import struct
from pathlib import Path

import numpy as np


def write_set(prefix, documents, size, padding, is_retrieval_set=False, stride=None):
    """Without a stride, as the releases before 1.16 wrote it."""
    tokens, lengths, offsets, firsts, addresses = [], [], [], [], []
    for ids in documents:
        lengths.append((len(ids) // size + 1) * size)
        offsets.append(2 * len(tokens))
        firsts.append(len(addresses))
        addresses += [offsets[-1] + 2 * start for start in range(0, lengths[-1] - size + 1, stride or size)]
        tokens += [*ids, *[padding] * (lengths[-1] - len(ids) + size * is_retrieval_set)]
    header = struct.pack("<IIBQQQB", 1, stride or 0, 8, len(lengths), size, len(addresses), is_retrieval_set)
    table = np.int32(lengths).tobytes() + np.int64(offsets + firsts + addresses).tobytes()
    Path(f"{prefix}.idx").write_bytes(b"MMIDRET\0\0" + header + table)
    Path(f"{prefix}.bin").write_bytes(np.uint16(tokens).tobytes())
    return str(prefix)


def write_map(path, rows, first=0):
    """With `first` None, as the releases before 1.12 wrote it."""
    header = [1, len(rows[0]), len(rows)] + [first] * (first is not None)
    path.write_bytes(b"KNNRETM\0\0" + np.int64(header).tobytes() + np.int64(rows).tobytes())
    return str(path)
