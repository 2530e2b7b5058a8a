"""The safetensors of a whole model. Each writer plans all of the files alike, and writes its share."""

import json
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from kubetron.huggingface.architectures.decoder import copies_of, tensors_of
from kubetron_trainer.export.job import Job, refusal
from kubetron_trainer.export.sources import Merged, Trained, dtype_of, split
from kubetron_trainer.export.stored import StoredTensors
from kubetron_trainer.huggingface.weights import INDEX, SINGLE_FILE
from kubetron_trainer.models.sharding import adapted_weight, is_adapter
from kubetron_trainer.storage import atomic


@dataclass(frozen=True)
class Share:
    """What one writer has done."""

    sizes: dict[str, int]
    base_digest: int = 0


class TensorFiles:
    def __init__(self, job: Job) -> None:
        self._job, self._tensors, self._copies = job, tensors_of(job.model), copies_of(job.model)
        self.keys_by_file = self._plan(job.recipe.export.shard_size_mib * 2**20)

    def write(self, writer: int, writers: int) -> Share:
        mine = list(self.keys_by_file.items())[writer::writers]
        if not mine:
            return Share({})
        source = Merged(self._job) if self._job.base else Trained(self._job)
        sizes = {name: save(self._contents(keys, source), self._job.draft / name) for name, keys in mine}
        return Share(sizes, source.base_digest)

    def complete(self, shares: list[Share]) -> None:
        """Writes the index, once every file is here as its writer left it."""
        sizes = {name: size for share in shares for name, size in share.sizes.items()}
        for name in self.keys_by_file:
            if (self._job.draft / name).stat().st_size != sizes[name]:
                raise OSError(f"{name} is not the size that was written")
        if SINGLE_FILE in self.keys_by_file:
            return
        places = {
            name: file
            for file, keys in self.keys_by_file.items()
            for key in keys
            for name in self._names(key)
        }
        index = {"metadata": {"total_size": sum(map(self._bytes, self._tensors))}, "weight_map": places}
        atomic.write_atomically(self._job.draft / INDEX, json.dumps(index, indent=2))

    def ensure_nothing_is_left_out(self) -> None:
        names = StoredTensors(self._job.checkpoint.path).names()
        stored = {adapted_weight(name) if is_adapter(name) else name for name in names}
        if left_out := sorted(key for key in stored - self._tensors.keys() if not key.startswith("mtp.")):
            raise refusal(
                f"{self._job.checkpoint.path} has {left_out[0]}, which has no place in transformers"
            )

    def _plan(self, limit: int) -> dict[str, list[str]]:
        groups: list[list[str]] = []
        room = 0
        for key in self._tensors:
            if (size := self._bytes(key)) > room:
                groups.append([])
                room = limit
            groups[-1].append(key)
            room -= size
        if len(groups) == 1:
            return {SINGLE_FILE: groups[0]}
        return {
            f"model-{number:05}-of-{len(groups):05}.safetensors": keys
            for number, keys in enumerate(groups, 1)
        }

    def _contents(self, keys: list[str], source: Merged | Trained) -> dict[str, Tensor]:
        contents: dict[str, Tensor] = {}
        for key in keys:
            contents |= split(self._tensors[key], source.read(key, self._tensors[key]))
        return contents | {
            copy: contents[name].clone() for copy, name in self._copies.items() if name in contents
        }

    def _names(self, key: str) -> list[str]:
        parts = self._tensors[key].parts
        return [*parts, *(copy for copy, name in self._copies.items() if name in parts)]

    def _bytes(self, key: str) -> int:
        tensor = self._tensors[key]
        times = 1 + len(self._names(key)) - len(tensor.parts)
        return times * prod(tensor.shape) * dtype_of(key, self._job.dtype).itemsize


def save(tensors: dict[str, Tensor], path: Path) -> int:
    """Returns the file's size."""
    save_file(tensors, path, metadata={"format": "pt"})
    with suppress(OSError):  # some file systems have no modes
        path.chmod(path.parent.stat().st_mode & 0o666)  # the library's 0600 would keep a server out
    atomic.sync(path)
    return path.stat().st_size
