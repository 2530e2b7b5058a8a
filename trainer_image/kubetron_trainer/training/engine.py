"""One rank's model and optimizer, and the passes that Megatron's pipeline schedules run through them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.checkpoints.state_dict import allocate_optimizer_state
from kubetron_trainer.data.loader import MicroBatch
from kubetron_trainer.data.sft.collator import learned_share
from kubetron_trainer.families.registry import family_of
from kubetron_trainer.kernels import transformer_engine
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.models.aux_losses import take_auxiliary_sums
from kubetron_trainer.models.build import build_model
from kubetron_trainer.models.config import transformer_config
from kubetron_trainer.training.optimizer import LossScaler, build_lr_scheduler, build_optimizer


class LossSum(NamedTuple):
    """This rank's loss, summed over its tokens. Each token is counted on exactly one rank."""

    total: Tensor
    tokens: Tensor


class StepResult(NamedTuple):
    """What one step gave on this rank. Its tensors are scalars on the device, not yet waited for."""

    loss: LossSum
    auxiliary_sums: list[Tensor]
    grad_norm: Tensor
    lr: float
    is_skipped: bool
    loss_scale: float | None
    """The one that the step used, in fp16."""
    scale_could_fall: bool
    """Whether that scale was above its minimum."""


class Engine:
    """One rank's model chunks, optimizer and schedule, which train or evaluate on a given batch."""

    def __init__(
        self,
        recipe: Recipe,
        kernels: Kernels,
        device: torch.device,
        on_pass: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_pass` is called between each forward or backward pass of a micro-batch and the next."""
        self._recipe, self._device, self._on_pass = recipe, device, on_pass
        self._config = config = transformer_config(recipe, kernels)
        self._seed_dropout(step=0)  # the layers look for Megatron's RNG tracker as they are built
        if config.tp_comm_overlap:
            transformer_engine.allocate_buffers(recipe, config)
        self.chunks = build_model(recipe, family_of(recipe).chunk, config, kernels, device)
        self.optimizer = build_optimizer(recipe, self.chunks)
        allocate_optimizer_state(self.optimizer, steps_taken=0)
        self.scaler = LossScaler(self.optimizer) if config.fp16 else None
        self._scheduler = build_lr_scheduler(recipe, self.optimizer)
        config.grad_scale_func = self.optimizer.scale_loss
        config.finalize_model_grads_func = finalize_model_grads
        communication, has_fsdp = recipe.communication, recipe.parallelism.fsdp
        if communication.overlap_grad_reduce and not has_fsdp:  # FSDP overlaps by itself
            config.no_sync_func = _one_or_list([chunk.no_sync for chunk in self.chunks])
            config.grad_sync_func = _one_or_list([chunk.start_grad_sync for chunk in self.chunks])
        if communication.align_param_gather:
            config.param_sync_func = [chunk.start_param_sync for chunk in self.chunks]
        self._overlaps_gather = communication.overlap_param_gather and not has_fsdp

    def train(self, step: int, batch: list[MicroBatch]) -> StepResult:
        """Runs the forward and backward passes of one step, and updates the weights.

        Only the weights, Adam's state and the scales of fp16 and FP8 carry from one step to the next.
        """
        self._seed_dropout(step)
        self._scheduler.step(step - 1 - self._scheduler.num_steps)
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        if self._recipe.data.is_sft and self._recipe.model.moe.experts:
            # Routers weigh their losses by all tokens, and the sum is then divided by the learned ones alone.
            share = learned_share(batch)
            self._config.moe_grad_scale_func = partial(self.optimizer.scale_loss, share)
        losses = self._run_schedule(batch, forward_only=False)
        is_applied, grad_norm, _ = self.optimizer.step()
        result = StepResult(
            loss=self._total(losses),
            auxiliary_sums=take_auxiliary_sums(self._recipe),
            grad_norm=self._scalar(math.inf if grad_norm is None else grad_norm),  # None after an overflow
            lr=self._scheduler.get_lr({}),
            is_skipped=not is_applied,
            loss_scale=self.scaler.state.scale if self.scaler else None,
            scale_could_fall=bool(self.scaler and self.scaler.can_fall),
        )
        if self.scaler:
            self.scaler.update(overflowed=not math.isfinite(result.grad_norm))
        return result

    def evaluate(self, batches: Iterator[list[MicroBatch]]) -> LossSum:
        with self._evaluating(), torch.no_grad():
            filled = takewhile(bool, batches)  # held-out examples may end before the batches do
            losses = [loss for batch in filled for loss in self._run_schedule(batch, forward_only=True)]
        take_auxiliary_sums(self._recipe)  # or the next step would report them
        return self._total(losses)

    def gather_weights(self) -> None:
        """Brings every replica's weights up to date.

        With an overlapped gather, an update would reach the other replicas only in the next forward pass.
        """
        if self._recipe.parallelism.fsdp:  # it gathers ahead, and none may be in flight at a save or the end
            for chunk in self.chunks:
                chunk.synchronize_param_gather()
        if self._overlaps_gather:
            self.optimizer.prepare_model_params_for_param_sync()
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.gather_weights()
        for chunk in self.chunks:
            chunk.eval()
            if self._overlaps_gather:
                chunk.disable_forward_pre_hook(param_sync=False)
        yield
        for chunk in self.chunks:
            chunk.train()
            if self._overlaps_gather:
                chunk.enable_forward_pre_hook()

    def _seed_dropout(self, step: int) -> None:
        """Seeds afresh in each step, so that a checkpoint needs no RNG state and resumes at any layout."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        seed = seeds.derive(self._recipe.training.seed, "dropout", step, stage, replica)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)  # which gives each tensor rank a stream too

    def _run_schedule(self, batch: list[MicroBatch], *, forward_only: bool) -> list[Tensor]:
        rows, length = self._shape_of(batch[0])
        losses: list[Tensor] = get_forward_backward_func()(
            forward_step_func=self._forward_step,
            data_iterator=_one_or_list([iter(batch) for _ in self.chunks]),
            model=self.chunks,
            num_microbatches=len(batch),
            seq_length=length,
            micro_batch_size=rows,
            forward_only=forward_only,
        )
        return losses

    def _forward_step(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._on_pass()  # first too, since a stage may have waited long for this input
        output, loss_function = family_of(self._recipe).forward_step(*args, **kwargs)
        self._on_pass()
        if isinstance(output, Tensor) and output.requires_grad:  # a pipeline ends in backward passes alone
            output.register_hook(lambda _: self._on_pass())
        return output, loss_function

    def _shape_of(self, micro_batch: MicroBatch) -> tuple[int, int]:
        """The rows and the length that a pipeline sends, before they are split over context ranks."""
        if not self._recipe.data.is_sft:
            return self._recipe.training.micro_batch_size, self._recipe.training.sequence_length
        rows, length = micro_batch["tokens"].shape
        return rows, length * self._recipe.parallelism.context

    def _total(self, losses: list[Tensor]) -> LossSum:
        if not losses or parallel_state.get_tensor_model_parallel_rank() > 0:
            return LossSum(self._scalar(0), self._scalar(0))
        return LossSum(*torch.stack(losses).double().sum(0))

    def _scalar(self, value: float | Tensor) -> Tensor:
        """Megatron gives the norm as a tensor where it has a kernel to clip by one."""
        if isinstance(value, Tensor):
            return value.reshape(())
        return torch.full((), value, dtype=torch.float64, device=self._device)


def _one_or_list[T](for_each_chunk: list[T]) -> T | list[T]:
    """Only the interleaved schedule takes lists."""
    return for_each_chunk if len(for_each_chunk) > 1 else for_each_chunk[0]
