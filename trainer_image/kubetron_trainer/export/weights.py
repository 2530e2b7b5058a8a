"""From a checkpoint's tensors to safetensors files.

One layer's tensor is read at a time, whatever the layout that saved it. Every writer assigns the tensors to
files in the same way, and writes its own share of the files.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from kubetron.huggingface.tensors import Fused, layer_key, stacked_axes
from kubetron_trainer.checkpoints.base_digest import partial_digest
from kubetron_trainer.checkpoints.index import StoredChunk
from kubetron_trainer.checkpoints.reader import Destination, TensorReader
from kubetron_trainer.contract import StageListener
from kubetron_trainer.export.plan import ExportPlan, refusal
from kubetron_trainer.huggingface.pretrained import Pretrained
from kubetron_trainer.huggingface.weights import INDEX, MAIN_PARAM_PREFIX, SINGLE_FILE, SafetensorsReader
from kubetron_trainer.models.config import DTYPES
from kubetron_trainer.models.sharding import LORA_A, LORA_B, adapted_weight, is_adapter
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class WriterResult:
    """What one writer reports to the process that completes the export."""

    sizes: dict[str, int]
    """Of each file that it wrote."""
    base_digest: int = 0
    """The part of the base's digest that it read."""


class SafetensorsWriter:
    """Writes a whole model's safetensors and their index, alone or as one of several writers."""

    def __init__(self, plan: ExportPlan) -> None:
        self._plan = plan
        self._tensors = plan.architecture.tensors(plan.model)
        self._copies = plan.architecture.copies(plan.model)
        self._keys_by_file = self._assign_files(plan.recipe.export.shard_size_mib * 2**20)

    def write(self, writer: int, writers: int, stage: StageListener | None = None) -> WriterResult:
        """Writes every `writers`-th file, from the one numbered `writer` on."""
        mine = list(self._keys_by_file.items())[writer::writers]
        if not mine:
            return WriterResult({})
        source = MergedWeights(self._plan) if self._plan.base else TrainedWeights(self._plan)
        sizes, done, total = {}, 0, sum(self._bytes(key) for _, keys in mine for key in keys)
        for name, keys in mine:
            if stage:
                stage.on_progress(done, total)
            sizes[name] = save_safetensors(self._contents(keys, source), self._plan.draft / name)
            done += sum(map(self._bytes, keys))
        return WriterResult(sizes, source.base_digest)

    def complete(self, results: list[WriterResult]) -> None:
        """Writes the index, once every file is here as its writer left it."""
        sizes = {name: size for result in results for name, size in result.sizes.items()}
        for name in self._keys_by_file:
            if (self._plan.draft / name).stat().st_size != sizes[name]:
                raise OSError(f"{name} is not the size that was written")
        if SINGLE_FILE in self._keys_by_file:
            return
        weight_map = {
            name: file
            for file, keys in self._keys_by_file.items()
            for key in keys
            for name in self._names(key)
        }
        index = {"metadata": {"total_size": sum(map(self._bytes, self._tensors))}, "weight_map": weight_map}
        atomic.write_atomically(self._plan.draft / INDEX, json.dumps(index, indent=2))

    def ensure_nothing_is_left_out(self) -> None:
        """Refuses a checkpoint with a weight that no file would hold, other than those of MTP layers."""
        keys = CheckpointReader(self._plan.checkpoint).weight_keys()
        stored = {adapted_weight(key) if is_adapter(key) else key for key in keys}
        if left_out := sorted(key for key in stored - self._tensors.keys() if not key.startswith("mtp.")):
            raise refusal(
                f"{self._plan.checkpoint.path} has {left_out[0]}, which has no place in transformers"
            )

    def _assign_files(self, limit: int) -> dict[str, list[str]]:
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

    def _contents(self, keys: list[str], source: "MergedWeights | TrainedWeights") -> dict[str, Tensor]:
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
        return times * prod(tensor.shape) * _dtype_of(key, self._plan.dtype).itemsize


class TrainedWeights:
    """Reads the weights of a run that trained all of them, in the export's precision."""

    base_digest = 0

    def __init__(self, plan: ExportPlan) -> None:
        self._checkpoint, self._dtype = CheckpointReader(plan.checkpoint), plan.dtype

    def read(self, key: str, tensor: Fused) -> Tensor:
        is_rounded_already = self._checkpoint.dtype(key) == self._dtype != torch.float32
        read = self._checkpoint.read if is_rounded_already else self._checkpoint.read_main_param
        return cast(key, read(key, tensor.shape), self._dtype)


class AdapterWeights:
    """Reads LoRA's matrices from a run's checkpoint."""

    def __init__(self, plan: ExportPlan) -> None:
        self._checkpoint, self._rank = CheckpointReader(plan.checkpoint), plan.recipe.peft.rank
        self._keys = self._checkpoint.weight_keys()

    def read(self, key: str, tensor: Fused) -> tuple[Tensor, Tensor] | None:
        """A and B in fp32, if that weight has them."""
        down, up = (key.removesuffix(".weight") + suffix for suffix in (LORA_A, LORA_B))
        if down not in self._keys:
            return None
        rows, columns = tensor.shape
        return (
            self._checkpoint.read_main_param(down, (self._rank, columns)).float(),
            self._checkpoint.read_main_param(up, (rows, self._rank)).float(),
        )


class MergedWeights:
    """Reads the frozen weights plus their adapters, summed in fp32 and rounded once."""

    def __init__(self, plan: ExportPlan) -> None:
        assert plan.base is not None
        self._plan, self._adapters = plan, AdapterWeights(plan)
        self._base = (
            SafetensorsReader(plan.base.path, plan.architecture)
            if isinstance(plan.base, Pretrained)
            else CheckpointReader(plan.base)
        )
        self.base_digest = 0
        """The part of the base's digest that the tensors read so far make."""

    def read(self, key: str, tensor: Fused) -> Tensor:
        recipe = self._plan.recipe
        frozen, adapter = self._frozen(key, tensor), self._adapters.read(key, tensor)
        trained_in = _dtype_of(key, DTYPES[recipe.training.precision])
        merged = torch.empty(tensor.shape, dtype=_dtype_of(key, self._plan.dtype))
        for top in range(0, len(frozen), _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            values = frozen[rows]
            self.base_digest += partial_digest(key, values.to(trained_in), (top, 0)[: values.ndim])
            if adapter:
                down, up = adapter
                values = torch.addmm(values.float(), up[rows], down, alpha=recipe.peft.scale)
            merged[rows] = values
        return cast(key, merged, self._plan.dtype)

    def _frozen(self, key: str, tensor: Fused) -> Tensor:
        base = self._base
        if isinstance(base, CheckpointReader):
            return base.read(key, tensor.shape)
        pieces = [base.read(span.name, span.hf_rows) for span in tensor.spans()]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


class CheckpointReader:
    """Reads one layer's tensor at a time from a checkpoint, by its `numbered` key, with no process group."""

    def __init__(self, checkpoint: CommittedCheckpoint) -> None:
        self._path, self._reader = checkpoint.path, TensorReader(checkpoint)
        self._entries = {  # any chunk of each layer
            layer_key(key, chunk.corner): chunk
            for key, tensor in self._reader.tensors.items()
            if key.startswith(MAIN_PARAM_PREFIX) or not key.startswith("optimizer.")
            for chunk in tensor.chunks
        }

    def weight_keys(self) -> set[str]:
        return {name for name in self._entries if not name.startswith(MAIN_PARAM_PREFIX)}

    def dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._entry(name).dtype)
        return dtype

    def read_main_param(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Adam's fp32 copy of a weight, or the weight itself if it has none."""
        weight = self.read(name, shape)  # even so: a checkpoint with a damaged weight cannot be resumed
        main_param = MAIN_PARAM_PREFIX + name
        return self.read(main_param, shape) if main_param in self._entries else weight

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """One whole tensor. `shape` leaves out the vocabulary's padding."""
        chunk = self._entry(name)
        layer = chunk.corner[: stacked_axes(chunk.key)]
        tensor = torch.empty(shape, dtype=self.dtype(name))
        destination = Destination(chunk.key, (*layer, *(0,) * len(shape)), tensor[(None,) * len(layer)])
        if self._reader.fill([destination]) != prod(shape):
            raise refusal(f"{self._path} does not hold all of {name}; check `model` in the run's recipe.yaml")
        return tensor

    def _entry(self, name: str) -> StoredChunk:
        if name not in self._entries:
            raise refusal(f"{self._path} has no {name}; check `model` and `peft` in the run's recipe.yaml")
        return self._entries[name]


def cast(key: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` in the precision to export them in. Any that is not finite there is refused."""
    values = values.to(_dtype_of(key, dtype))
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise refusal(f"{key} is not finite in {values.dtype}; use another precision, or an earlier step")
    return values


def split(tensor: Fused, values: Tensor) -> dict[str, Tensor]:
    """The rows of `values` under Hugging Face's names."""
    if len(tensor.parts) == 1:
        return dict.fromkeys(tensor.parts, values)
    spans = list(tensor.spans())
    return {
        name: torch.cat([values[span.megatron_rows] for span in spans if span.name == name])
        for name in tensor.parts
    }


def save_safetensors(tensors: dict[str, Tensor], path: Path) -> int:
    """Writes and syncs one file, and returns its size."""
    save_file(tensors, path, metadata={"format": "pt"})
    with suppress(OSError):  # some file systems have no modes
        path.chmod(path.parent.stat().st_mode & 0o666)  # the library's 0600 would keep a server out
    atomic.sync(path)
    return path.stat().st_size


def _dtype_of(key: str, asked: torch.dtype) -> torch.dtype:
    """The router's bias is never rounded: it decides between experts by small differences."""
    return torch.float32 if key.endswith("expert_bias") else asked
