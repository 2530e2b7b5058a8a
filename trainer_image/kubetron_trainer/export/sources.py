"""A run's final weights, one whole tensor at a time."""

import torch
from torch import Tensor

from kubetron.huggingface.tensors import Fused
from kubetron_trainer.checkpoints.base_digest import part_of
from kubetron_trainer.export.job import Job, refusal
from kubetron_trainer.export.stored import StoredTensors
from kubetron_trainer.huggingface.pretrained import Pretrained
from kubetron_trainer.huggingface.weights import Weights
from kubetron_trainer.models.config import DTYPES
from kubetron_trainer.models.sharding import DOWN, UP

ROWS_AT_ONCE = 1024


def dtype_of(key: str, asked: torch.dtype) -> torch.dtype:
    """The router's bias is never rounded: it decides between experts by small differences."""
    return torch.float32 if key.endswith("expert_bias") else asked


def cast(key: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.to(dtype_of(key, dtype))
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise refusal(f"{key} is not finite in {values.dtype}; use another precision, or an earlier step")
    return values


def split(tensor: Fused, values: Tensor) -> dict[str, Tensor]:
    """The rows of `values` under Hugging Face's names."""
    if len(tensor.parts) == 1:
        return dict.fromkeys(tensor.parts, values)
    spans = list(tensor.spans())
    return {
        name: torch.cat([values[span.ours] for span in spans if span.name == name]) for name in tensor.parts
    }


class Trained:
    """Of a run that trained every weight."""

    base_digest = 0

    def __init__(self, job: Job) -> None:
        self._stored, self._dtype = StoredTensors(job.checkpoint.path), job.dtype

    def read(self, key: str, tensor: Fused) -> Tensor:
        is_enough = self._stored.dtype(key) == self._dtype != torch.float32
        values = (self._stored.read if is_enough else self._stored.read_exact)(key, tensor.shape)
        return cast(key, values, self._dtype)


class Adapters:
    def __init__(self, job: Job) -> None:
        self._stored, self._rank = StoredTensors(job.checkpoint.path), job.recipe.peft.rank
        self._names = self._stored.names()

    def read(self, key: str, tensor: Fused) -> tuple[Tensor, Tensor] | None:
        """A and B in fp32, if that weight has them."""
        down, up = (key.removesuffix(".weight") + suffix for suffix in (DOWN, UP))
        if down not in self._names:
            return None
        rows, columns = tensor.shape
        return (
            self._stored.read_exact(down, (self._rank, columns)).float(),
            self._stored.read_exact(up, (rows, self._rank)).float(),
        )


class Merged:
    """The frozen weights plus their adapters, summed in fp32 and rounded once."""

    def __init__(self, job: Job) -> None:
        assert job.base is not None
        self._job, self._adapters = job, Adapters(job)
        self._base = (Weights if isinstance(job.base, Pretrained) else StoredTensors)(job.base.path)
        self.base_digest = 0
        """The part of it that the tensors read so far make."""

    def read(self, key: str, tensor: Fused) -> Tensor:
        recipe, frozen, adapter = (
            self._job.recipe,
            self._frozen(key, tensor),
            self._adapters.read(key, tensor),
        )
        trained_in = dtype_of(key, DTYPES[recipe.training.precision])
        merged = torch.empty(tensor.shape, dtype=dtype_of(key, self._job.dtype))
        for top in range(0, len(frozen), ROWS_AT_ONCE):
            rows = slice(top, top + ROWS_AT_ONCE)
            values = frozen[rows]
            self.base_digest += part_of(key, values.to(trained_in), (top, 0)[: values.ndim])
            if adapter:
                down, up = adapter
                values = torch.addmm(values.float(), up[rows], down, alpha=recipe.peft.scale)
            merged[rows] = values
        return cast(key, merged, self._job.dtype)

    def _frozen(self, key: str, tensor: Fused) -> Tensor:
        base = self._base
        if isinstance(base, StoredTensors):
            return base.read(key, tensor.shape)
        pieces = [base.read(span.name, span.theirs) for span in tensor.spans()]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
