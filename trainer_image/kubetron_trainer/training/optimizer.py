"""Megatron's AdamW and its learning-rate schedule, set up from a recipe."""

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from kubetron.recipe.spec import Recipe
from kubetron_trainer.models.config import DTYPES


def optimizer_config(recipe: Recipe) -> OptimizerConfig:
    adam = recipe.optimizer
    return OptimizerConfig(
        lr=adam.lr,
        min_lr=adam.lr * recipe.schedule.min_lr_ratio,
        adam_beta1=adam.beta1,
        adam_beta2=adam.beta2,
        adam_eps=adam.epsilon,
        weight_decay=adam.weight_decay,
        clip_grad=adam.clip_grad,
        bf16=recipe.training.precision == "bf16",
        params_dtype=DTYPES[recipe.training.precision],
        use_distributed_optimizer=adam.distributed,
        overlap_param_gather=recipe.communication.overlap_param_gather,
    )


def build_optimizer(recipe: Recipe, chunks: list[DistributedDataParallel]) -> ChainedOptimizer:
    return get_megatron_optimizer(optimizer_config(recipe), chunks, use_gloo_process_groups=False)


def build_scheduler(recipe: Recipe, optimizer: ChainedOptimizer) -> OptimizerParamScheduler:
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
