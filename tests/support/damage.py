"""Ways to damage a checkpoint, and to forge one whose checksums are right."""

import os
import pickle
import zlib

from kubetron_trainer.checkpoints.index import CheckpointIndex
from kubetron_trainer.storage.checkpoint_store import MARKER, read_checkpoint, read_marker


def flip(file, offset, bit=0):
    """A second call repairs it."""
    with file.open("r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1 << bit]))


def place_of_values(checkpoint, key="", file=""):
    """The file and offset of the first value of a chunk whose key starts with `key`."""
    index = CheckpointIndex(read_checkpoint(checkpoint))
    chunk = next(
        chunk for chunk in index.chunks() if chunk.key.startswith(key) and chunk.archive.file.startswith(file)
    )
    content = (checkpoint / chunk.archive.file).read_bytes()
    name = content.index(b"/data/0", chunk.archive.offset) - len(b"archive")
    padding = int.from_bytes(content[name - 2 : name], "little")
    return checkpoint / chunk.archive.file, name + len(b"archive/data/0") + padding


class MakesFolder:
    """Its pickle makes a folder, if it is ever run."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def pickle_that_makes(folder):
    return pickle.dumps(MakesFolder(folder), 2)


def forge_marker(checkpoint):
    """Gives the marker the sizes and checksums that the files have."""
    marker = read_marker(checkpoint)
    contents = {name: (checkpoint / name).read_bytes() for name in marker.files}
    forged = {
        "files": {name: len(content) for name, content in contents.items()},
        "file_checksums": {name: zlib.crc32(contents[name]) for name in marker.file_checksums},
    }
    (checkpoint / MARKER).write_text(marker.model_copy(update=forged).to_file())
