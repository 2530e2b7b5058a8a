"""Tells one .bin and .idx pair from another by a few pages of each, however large they are."""

from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

OPEN_FILES = 4096  # of each kind, which keeps any blend within Linux's 65,530 mappings
PROBES, PROBE_BYTES = 16, 1 << 14


class Stamp(NamedTuple):
    written: tuple[tuple[int, int], ...]
    """The time and the size of each file."""
    digest: str

    @classmethod
    def of(cls, prefix: str) -> Self:
        written, data = _written(prefix), Path(f"{prefix}.bin")
        content = b"%d %b %b" % (data.stat().st_size, probe(data), probe(Path(f"{prefix}.idx")))
        return cls(written, sha256(content).hexdigest()[:16])

    def fits(self, prefix: str) -> bool:
        """Other times alone are no change: each node may have a copy of its own."""
        return _written(prefix) == self.written or self.of(prefix).digest == self.digest


def _written(prefix: str) -> tuple[tuple[int, int], ...]:
    found = (Path(f"{prefix}.{end}").stat() for end in ("idx", "bin"))
    return tuple((status.st_mtime_ns, status.st_size) for status in found)


def probe(path: Path) -> bytes:
    pages = max(1, -(-path.stat().st_size // PROBE_BYTES))
    found = b""
    with path.open("rb") as stream:
        for page in sorted({(pages - 1) * each // (PROBES - 1) for each in range(PROBES)}):
            stream.seek(page * PROBE_BYTES)
            found += stream.read(PROBE_BYTES)
    return found
