"""Megatron's AdamW, its learning-rate schedule and fp16's dynamic loss scale, set up from a recipe."""

import math
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.optimizer import fuse_update
from kubetron_trainer.models.config import DTYPES, decode_passthrough, wrap_config_errors
from kubetron_trainer.storage.train_state import LossScaleState


def optimizer_config(recipe: Recipe) -> OptimizerConfig:
    """The recipe's `optimizer` and precision, as Megatron's OptimizerConfig."""
    adam = recipe.optimizer
    with wrap_config_errors("optimizer"):
        return OptimizerConfig(
            lr=adam.lr,
            min_lr=adam.lr * recipe.schedule.min_lr_ratio,
            adam_beta1=adam.beta1,
            adam_beta2=adam.beta2,
            adam_eps=adam.epsilon,
            weight_decay=adam.weight_decay,
            clip_grad=adam.clip_grad,
            use_distributed_optimizer=adam.distributed,
            overlap_param_gather=recipe.communication.overlap_param_gather,
            **_precision(recipe) | _precision_aware(recipe) | decode_passthrough(recipe.megatron.optimizer),
        )


class SkippingOptimizer(ChainedOptimizer):  # type: ignore[misc]
    """An optimizer that skips the update if the gradients are not finite. Megatron does so only in fp16."""

    def get_grad_norm(self) -> Any:
        self._grad_norm = super().get_grad_norm()
        return self._grad_norm

    def step_with_ready_grads(self) -> bool:
        return math.isfinite(self._grad_norm) and bool(super().step_with_ready_grads())


def build_optimizer(recipe: Recipe, chunks: list[DistributedDataParallel]) -> ChainedOptimizer:
    """Megatron's AdamW over this rank's chunks."""
    built = get_megatron_optimizer(optimizer_config(recipe), chunks, use_gloo_process_groups=False)
    parts = built.chained_optimizers if isinstance(built, ChainedOptimizer) else [built]  # FSDP's is not
    fuse_update(parts)
    # Skipping makes the host wait for the norm before it launches the update. A run that will fail need not.
    fails_instead = recipe.training.check_nan and recipe.training.precision != "fp16"
    return ChainedOptimizer(parts) if fails_instead else SkippingOptimizer(parts)


def build_lr_scheduler(recipe: Recipe, optimizer: ChainedOptimizer) -> OptimizerParamScheduler:
    """Megatron's learning-rate schedule, from the recipe's `schedule`."""
    adam, schedule = recipe.optimizer, recipe.schedule
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=adam.lr,
        min_lr=adam.lr * schedule.min_lr_ratio,
        lr_warmup_steps=schedule.warmup_steps,
        lr_decay_steps=schedule.decay_steps,
        lr_decay_style="WSD" if schedule.type == "wsd" else schedule.type,
        wsd_decay_steps=schedule.cooldown_steps,
        lr_wsd_decay_style="linear",
        start_wd=adam.weight_decay,
        end_wd=adam.weight_decay,
        wd_incr_steps=schedule.decay_steps,
        wd_incr_style="constant",
    )


class LossScaler:
    """fp16's dynamic loss scale, kept the same in all of Megatron's scalers.

    The dense and the expert optimizer have one each, which heeds only its own overflows. But the first
    alone scales the loss, so once they differed the experts' gradients would be divided by the wrong scale.
    """

    def __init__(self, optimizer: ChainedOptimizer) -> None:
        self._scalers = [part.grad_scaler for part in optimizer.chained_optimizers]
        self.state = self._read()

    def update(self, *, overflowed: bool) -> None:
        self._write(self.state)
        self._scalers[0].update(overflowed)
        self.state = self._read()
        self._write(self.state)

    def resume(self, saved: LossScaleState) -> None:
        """Takes a checkpoint's scale, within the recipe's limits, which may have been edited."""
        scaler = self._scalers[0]
        self.state = LossScaleState(
            scale=max(saved.scale, float(scaler.min_scale)),
            good_steps=min(saved.good_steps, scaler.growth_interval - 1),
            overflows_left=min(saved.overflows_left, scaler.hysteresis),
        )
        self._write(self.state)

    @property
    def can_fall(self) -> bool:
        return self.state.scale > float(self._scalers[0].min_scale)

    def _read(self) -> LossScaleState:
        state = self._scalers[0].state_dict()
        return LossScaleState(
            scale=float(state["scale"]),
            good_steps=state["growth_tracker"],
            overflows_left=state["hysteresis_tracker"],
        )

    def _write(self, state: LossScaleState) -> None:
        trackers = {"growth_tracker": state.good_steps, "hysteresis_tracker": state.overflows_left}
        for scaler in self._scalers:
            scaler.load_state_dict({"scale": torch.tensor([state.scale]), **trackers})


def _precision(recipe: Recipe) -> dict[str, Any]:
    training, scale = recipe.training, recipe.training.loss_scale
    dtype = DTYPES[training.precision]
    return {
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "fp8_recipe": training.fp8.scaling if training.precision == "fp8" else None,
        "initial_loss_scale": scale.initial,
        "min_loss_scale": scale.minimum,
        "loss_scale_window": scale.growth_interval,
        "hysteresis": scale.hysteresis,
    }


def _precision_aware(recipe: Recipe) -> dict[str, Any]:
    if not recipe.optimizer.precision_aware:
        return {}
    return {
        "use_precision_aware_optimizer": True,
        "main_grads_dtype": torch.float32 if recipe.communication.grad_reduce_in_fp32 else torch.bfloat16,
        "exp_avg_dtype": torch.bfloat16,
        "exp_avg_sq_dtype": torch.bfloat16,
        # Otherwise it keeps only the 16 bits that a bf16 weight lacks, which no other optimizer could load.
        "store_param_remainders": False,
    }
