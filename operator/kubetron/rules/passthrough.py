"""What `megatron` passes through must be Megatron's, and must suit the rest of the recipe."""

import reprlib
from typing import Any

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.recipe import megatron
from kubetron.recipe.megatron import expectation
from kubetron.recipe.problems import Problem, suggest
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, rule


@rule
def passed_values_are_known_and_have_an_effect(recipe: Recipe) -> Problems:
    for section, name, value in recipe.megatron.entries():
        if objection := _objection(recipe, megatron.policy_for(section), name, value):
            yield Problem(f"megatron.{section}.{name}", *objection)


def _objection(
    recipe: Recipe, config: megatron.PassthroughPolicy, name: str, value: Any
) -> tuple[str, str] | None:
    if name not in config.kinds:
        return "Megatron has no such field", _suggestion(config, name)
    if name not in config.open:
        if field := config.controlling_field(name):
            return f"{field} decides it", "set that in its place"
        return f"it cannot be set: {config.refusal(name)}", "remove it"
    if expected := expectation(name, config.kinds[name], value):
        return f"{reprlib.repr(value)} is not allowed", f"it should be {expected}"
    conditions = _conditions(recipe)
    if unmet := [conditions[need][1] for need in config.open[name] if not conditions[need][0]]:
        return f"it needs {' and '.join(unmet)}", "remove it, or see to that"
    return None


def _suggestion(config: megatron.PassthroughPolicy, name: str) -> str:
    guess = suggest(name, config.kinds)
    if guess.startswith("did you mean"):
        return guess
    homes = [section for section in megatron.SECTIONS if name in megatron.policy_for(section).kinds]
    return f"move it to megatron.{homes[0]}" if homes else "docs/megatron.md lists those that may be set"


def _conditions(recipe: Recipe) -> dict[str, tuple[bool, str]]:
    """The needs in policy.yaml: whether each is met, and what it is in words."""
    model, sizes, training, communication = (
        recipe.model,
        recipe.parallelism,
        recipe.training,
        recipe.communication,
    )
    passed, recompute = recipe.megatron, training.recompute.granularity
    layers, is_delayed = passed.transformer, training.fp8.scaling == "delayed"
    is_deterministic = any(
        variable.name == "NVTE_ALLOW_NONDETERMINISTIC_ALGO" and (variable.value == "0" or variable.value_from)
        for variable in recipe.env
    )
    return {
        "transformerEngine": (True, ""),  # rules/training.py sees to it, as does the trainer
        "gpu": (recipe.resources.on_gpu, "a GPU"),
        "deterministicKernels": (is_deterministic, "NVTE_ALLOW_NONDETERMINISTIC_ALGO=0 in env"),
        "gpt": (model.family == "gpt", "model.family gpt"),
        "swiglu": (model.activation == "swiglu", "model.activation swiglu"),
        "plainAttention": (not model.mla.kv_rank, "a model without latent attention"),
        "qkNorm": (model.qk_norm, "model.qkNorm"),
        "experts": (model.moe.experts > 0, "model.moe.experts"),
        "capacity": (model.moe.capacity_factor > 0, "model.moe.capacityFactor"),
        "noSharedOverlap": (not model.moe.shared_expert_overlap, "model.moe.sharedExpertOverlap off"),
        "flex": (model.moe.dispatcher == "flex", "model.moe.dispatcher flex"),
        "tensor": (sizes.tensor > 1, "parallelism.tensor above 1"),
        "sequence": (sizes.sequence, "parallelism.sequence"),
        "noSequence": (not sizes.sequence, "parallelism.sequence off"),
        "context": (sizes.context > 1, "parallelism.context above 1"),
        "noPipeline": (sizes.pipeline == 1, "parallelism.pipeline 1"),
        "plainPipeline": (sizes.pipeline > 1 == sizes.virtual_pipeline, "a pipeline that is not interleaved"),
        "interleaving": (sizes.virtual_pipeline > 1, "parallelism.virtualPipeline above 1"),
        "fsdp": (sizes.fsdp, "parallelism.fsdp"),
        "noFsdp": (not sizes.fsdp, "parallelism.fsdp off"),
        "fp8": (training.precision == "fp8", "training.precision fp8"),
        "delayedScaling": (is_delayed, "training.fp8.scaling delayed"),
        "undelayedScaling": (not is_delayed, "another training.fp8.scaling than delayed"),
        "noRecompute": (recompute == "none", "training.recompute.granularity none"),
        "fullRecompute": (recompute == "full", "training.recompute.granularity full"),
        "tensorOverlap": (communication.tensor_overlap, "communication.tensorOverlap"),
        "buckets": (communication.overlap_grad_reduce or sizes.fsdp, "communication.overlapGradReduce"),
        "halfGradients": (not communication.grad_reduce_in_fp32, "communication.gradReduceInFp32 off"),
        "distributedOptimizer": (recipe.optimizer.distributed, "optimizer.distributed"),
        "precisionAware": (recipe.optimizer.precision_aware, "optimizer.precisionAware"),
        "offloading": (layers.get("cpu_offloading") is True, "cpu_offloading"),
        "bf16Ends": (layers.get("first_last_layers_bf16") is True, "first_last_layers_bf16"),
        "window": ("window_size" in layers, "window_size"),
        "unfusedActivation": (layers.get("bias_activation_fusion") is False, "bias_activation_fusion: false"),
        "registeredBuffers": (passed.ddp.get("nccl_ub") is True, "nccl_ub"),
        "decoupledLr": ("decoupled_lr" in passed.optimizer, "decoupled_lr"),
    }


@rule
def passed_values_suit_the_layers(recipe: Recipe) -> Problems:
    passed, layers = recipe.megatron.transformer, recipe.model.layers
    offloaded = passed.get("cpu_offloading_num_layers", 0)
    if passed.get("cpu_offloading") is True and type(offloaded) is int and not 0 < offloaded < layers:
        yield Problem(
            "megatron.transformer.cpu_offloading_num_layers",
            f"{offloaded} of the {layers} layers cannot be offloaded",
            "use at least 1, and fewer than all",
        )
    for name in ("no_rope_freq", "window_attn_skip_freq"):
        if type(marks := passed.get(name)) is list and len(marks) != layers:
            message = f"it has {len(marks)} entries for {layers} layers"
            yield Problem(f"megatron.transformer.{name}", message, "give a 0 or a 1 for each layer")
    if passed.get("gradient_accumulation_fusion") is False and recipe.communication.defer_embedding_grad:
        yield Problem(
            "megatron.transformer.gradient_accumulation_fusion",
            "communication.deferEmbeddingGrad needs it",
            "remove it, or turn that off",
        )


@rule
def microbatch_groups_fill_the_pipeline(recipe: Recipe) -> Problems:
    group = recipe.megatron.transformer.get("microbatch_group_size_per_vp_stage")
    grid = Grid.of(recipe)
    if type(group) is not int or group < 1 or grid.virtual_pipeline == 1 or not grid.data:
        return
    count, stages = microbatches(recipe), grid.pipeline
    if not stages <= group <= count or 0 < count % group < stages:
        yield Problem(
            "megatron.transformer.microbatch_group_size_per_vp_stage",
            f"{count} microbatches in groups of {group} do not give each group at least {stages}, "
            "one for each pipeline rank",
            f"use a divisor of {count} that is at least {stages}",
        )
