"""Checksums, the errors for a damaged checkpoint, and the notes by which a run remembers damage.

Only a reader of a checkpoint's tensors can find that their bytes are wrong. It leaves a note of which bytes
it read and what they summed to. The note holds for as long as they still do, so a repair needs no other step.
"""

from collections.abc import Buffer
from pathlib import Path

from pydantic import Field
from zlib_ng import zlib_ng

from kubetron.report import Record, VersionedRecord

WRONG_CHECKSUM = "does not match its checksum"
_BLOCK_BYTES = 2**20


def checksum_of(content: Buffer, before: int = 0) -> int:
    """The CRC-32 of `content`, going on from that of the bytes `before` it."""
    return zlib_ng.crc32(content, before)


def joined_checksum(first: int, second: int, second_length: int) -> int:
    """The checksum of two stretches of bytes, one after the other, from that of each."""
    return zlib_ng.crc32_combine(first, second, second_length)


def checksum_in_file(path: Path, offset: int, length: int) -> int:
    """The checksum of that part of a file, or of as much of it as there is."""
    checksum, block = 0, memoryview(bytearray(min(length, _BLOCK_BYTES)))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while count := file.readinto(block[:length]):
            checksum, length = checksum_of(block[:count], checksum), length - count
    return checksum


class BytesRead(Record):
    """A part of one of a checkpoint's files, with the checksum that it had when it was read."""

    file: str
    offset: int
    length: int
    checksum: int

    def is_unchanged_in(self, checkpoint: Path) -> bool:
        file = checkpoint / self.file
        return file.is_file() and checksum_in_file(file, self.offset, self.length) == self.checksum


class DamageNote(VersionedRecord):
    """What a reader found to be wrong with a checkpoint."""

    checkpoint: str
    """The name of its folder."""
    reason: str
    evidence: list[BytesRead] = Field(min_length=1)
    """The damaged bytes, and then any others that the finding rests on."""

    def ensure_repaired(self, checkpoint: Path) -> None:
        """Raises DamagedCheckpointError if the note is of this checkpoint, and those bytes are unchanged."""
        if checkpoint.name == self.checkpoint and all(
            read.is_unchanged_in(checkpoint) for read in self.evidence
        ):
            raise DamagedCheckpointError(checkpoint / self.evidence[0].file, self.reason)


class DamagedCheckpointError(Exception):
    """A checkpoint was committed, and one of its files is no longer as it was written."""

    def __init__(self, file: Path, reason: str) -> None:
        super().__init__(f"{file} {reason}")
        self.checkpoint, self.file, self.reason = file.parent, file, reason


class DamagedContentError(DamagedCheckpointError):
    """A file has its size, and the wrong bytes."""

    def __init__(self, checkpoint: Path, reason: str, evidence: list[BytesRead]) -> None:
        super().__init__(checkpoint / evidence[0].file, reason)
        self.note = DamageNote(checkpoint=checkpoint.name, reason=reason, evidence=evidence)


def passed_over(damage: DamagedCheckpointError) -> str:
    """The warning that a reader gives when it takes another checkpoint."""
    return f"a damaged checkpoint is passed over: {damage}"
