"""Rules for the training options, the schedule and the kernels.

Options must agree with each other. A run needs one length, and the phases of its schedule must fit in it.
Without Transformer Engine, an option that needs it for speed is dropped, and any other is refused.
"""

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.recipe.base import INT32_MAX
from kubetron.recipe.features import droppable_options, essential_options
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import UNUSED_FP8, LossScale
from kubetron.rules.base import Problems, rule
from kubetron.rules.transformer_engine import fp8_unit, local_tokens


@rule
def recompute_options_suit_its_granularity(recipe: Recipe) -> Problems:
    recompute = recipe.training.recompute
    for option, granularity in (("modules", "selective"), ("method", "full"), ("layers", "full")):
        if getattr(recompute, option) is not None and recompute.granularity != granularity:
            yield Problem(
                f"training.recompute.{option}",
                f"it has no effect with granularity {recompute.granularity}",
                f"remove it, or set granularity to {granularity}",
            )


@rule
def recomputed_modules_exist(recipe: Recipe) -> Problems:
    moe, training = recipe.model.moe, recipe.training
    is_delayed_fp8 = training.precision == "fp8" and training.fp8.scaling == "delayed"
    obstacles = [
        ("moe", not moe.experts, "the model has no experts"),
        ("moe_act", not moe.grouped_gemm, "that needs model.moe.groupedGemm"),
        ("shared_experts", not moe.shared_ffn_hidden_size, "the model has no shared experts"),
        ("shared_experts", moe.shared_expert_overlap, "model.moe.sharedExpertOverlap is on"),
        ("mla_up_proj", not recipe.model.mla.kv_rank, "the model has no latent attention"),
        *((module, is_delayed_fp8, "FP8's scaling is delayed") for module in ("moe_act", "layernorm")),
    ]
    for module, applies, obstacle in obstacles:
        if applies and module in (training.recompute.modules or ()):
            yield Problem(
                "training.recompute.modules", f"{module} cannot be recomputed: {obstacle}", "remove it"
            )


@rule
def options_suit_the_precision(recipe: Recipe) -> Problems:
    training = recipe.training
    for field, is_set, precision in (
        ("fp8", training.fp8 != UNUSED_FP8, "fp8"),
        ("lossScale", training.loss_scale != LossScale(), "fp16"),
    ):
        if is_set and training.precision != precision:
            yield Problem(
                f"training.{field}",
                f"it has no effect with precision {training.precision}",
                f"remove it, or set precision to {precision}",
            )
    if training.loss_scale.initial < training.loss_scale.minimum:
        yield Problem(
            "training.lossScale.initial",
            f"{training.loss_scale.initial:g} is less than the minimum, {training.loss_scale.minimum:g}",
            "raise it, or lower the minimum",
        )


@rule
def options_have_what_they_need(recipe: Recipe) -> Problems:
    communication, sizes, adam = recipe.communication, recipe.parallelism, recipe.optimizer
    distributed = ("optimizer.distributed", adam.distributed)
    needs = [
        ("communication.overlapParamGather", communication.overlap_param_gather, *distributed),
        (
            "communication.overlapParamGather",
            communication.overlap_param_gather,
            "communication.overlapGradReduce",
            communication.overlap_grad_reduce,
        ),
        (
            "communication.alignParamGather",
            communication.align_param_gather,
            "communication.overlapParamGather",
            communication.overlap_param_gather,
        ),
        (
            "communication.alignParamGather",
            communication.align_param_gather,
            "parallelism.virtualPipeline above 1",
            sizes.virtual_pipeline > 1,
        ),
        ("communication.tensorOverlap", communication.tensor_overlap, "parallelism.sequence", sizes.sequence),
        (
            "communication.deferEmbeddingGrad",
            communication.defer_embedding_grad,
            "parallelism.pipeline",
            sizes.pipeline > 1,
        ),
        ("parallelism.fsdp", sizes.fsdp, *distributed),
        ("optimizer.precisionAware", adam.precision_aware, *distributed),
        (
            "optimizer.precisionAware",
            adam.precision_aware,
            "training.precision bf16 or fp8",
            recipe.training.precision in ("bf16", "fp8"),
        ),
    ]
    for field, is_on, needed, is_met in needs:
        if is_on and not is_met:
            yield Problem(field, f"it needs {needed}", "turn it off, or set that")


@rule
def options_are_not_in_conflict(recipe: Recipe) -> Problems:
    model, sizes, defers = recipe.model, recipe.parallelism, recipe.communication.defer_embedding_grad
    fsdp, deferral = ("parallelism.fsdp", sizes.fsdp), ("communication.deferEmbeddingGrad", defers)
    conflicts = [
        (*fsdp, sizes.pipeline > 1, "parallelism.pipeline", "its mesh of devices has no place for stages"),
        (*fsdp, recipe.training.precision == "fp16", "fp16", "it cannot unscale sharded gradients"),
        (*deferral, model.mtp.layers, "model.mtp", "it expects one pass through the output layer"),
        (
            *deferral,
            recipe.communication.overlap_grad_reduce,
            "communication.overlapGradReduce",
            "it would reduce the gradient before the deferred part is added",
        ),
        (*deferral, not model.traits.is_causal, "BERT", "only decoders keep the activations for it"),
    ]
    for field, is_on, is_present, other, reason in conflicts:
        if is_on and is_present:
            yield Problem(
                field, f"Megatron cannot combine it with {other}: {reason}", "do without one of them"
            )


@rule
def each_product_is_tuned_once(recipe: Recipe) -> Problems:
    entries = recipe.communication.tensor_overlap_tuning or []
    for index, entry in enumerate(entries):
        field = f"communication.tensorOverlapTuning[{index}]"
        if any(earlier.product == entry.product for earlier in entries[:index]):
            yield Problem(f"{field}.product", f"{entry.product} is listed twice", "keep one")
        if not entry.multiprocessors and not entry.is_forward:
            message = f"the traffic of {entry.product} cannot go by the copy engines"
            yield Problem(f"{field}.multiprocessors", message, "use 2 or more")


@rule
def more_than_one_microbatch_is_deferred(recipe: Recipe) -> Problems:
    communication = recipe.communication
    if (
        communication.defer_embedding_grad
        and Grid.of(recipe).data
        and 1 in (communication.defer_limit, microbatches(recipe))
    ):
        yield Problem(
            "communication.deferEmbeddingGrad",
            "Megatron cannot defer just one microbatch",
            "turn it off, or raise deferLimit and the batch",
        )


@rule
def mtp_layers_are_recomputed_singly(recipe: Recipe) -> Problems:
    recompute = recipe.training.recompute
    if recipe.model.mtp.layers and recompute.method == "uniform" and (recompute.layers or 1) > 1:
        yield Problem(
            "training.recompute.layers",
            f"with model.mtp, layers cannot be recomputed in groups of {recompute.layers}",
            "use 1",
        )


@rule
def length_is_given_once(recipe: Recipe) -> Problems:
    training = recipe.training
    given = [name for name in ("steps", "epochs", "tokens") if getattr(training, name)]
    if not given:
        fix = "set it, training.epochs or training.tokens, or name a preset"
        yield Problem("training.steps", "it is required", fix)
    elif len(given) > 1:
        message = f"training.{given[0]} gives the run's length too"
        yield Problem(f"training.{given[1]}", message, "keep one of them")
    elif training.planned_steps > INT32_MAX:
        message = f"it comes to {training.planned_steps:,} steps, and the most are {INT32_MAX:,}"
        yield Problem("training.tokens", message, "lower it, or raise training.globalBatchSize")
    elif training.epochs and not recipe.data.traits.has_sources:
        yield Problem("training.epochs", "mock data has no end", "use training.steps")


@rule
def schedule_phases_fit(recipe: Recipe) -> Problems:
    schedule, steps = recipe.schedule, recipe.training.steps
    after_warmup = schedule.decay_steps - schedule.warmup_steps
    is_known = schedule.decay_steps > 0  # or it follows from the steps, and the trainer makes it long enough
    if is_known and after_warmup <= 0:
        yield Problem(
            "schedule.decaySteps",
            f"step {schedule.decay_steps} is within the {schedule.warmup_steps} warm-up steps",
            f"raise it above {schedule.warmup_steps}, or lower schedule.warmupSteps",
        )
    elif is_known and schedule.cooldown_steps > after_warmup:
        yield Problem(
            "schedule.cooldownSteps",
            f"{schedule.cooldown_steps} is more than decaySteps - warmupSteps"
            f" = {schedule.decay_steps} - {schedule.warmup_steps} = {after_warmup}",
            f"use at most {after_warmup}",
        )
    if schedule.cooldown_steps and schedule.type != "wsd":
        yield Problem(
            "schedule.cooldownSteps",
            f"a {schedule.type} schedule has no cooldown",
            "remove it, or use type wsd",
        )
    if schedule.warmup_steps > steps > 0:
        yield Problem(
            "schedule.warmupSteps",
            f"the run ends at step {steps} of a {schedule.warmup_steps}-step warm-up, below the peak rate",
            "lower it, unless this is a trial",
            is_warning=True,
        )


@rule
def kernels_suit_the_device(recipe: Recipe) -> Problems:
    if recipe.training.kernels == "transformerEngine" and not recipe.resources.on_gpu:
        yield Problem(
            "training.kernels",
            "Transformer Engine needs a GPU, and resources.device is cpu",
            "use torch or auto",
        )


@rule
def transformer_engine_splits_only_16_bit_attention(recipe: Recipe) -> Problems:
    """Its only attention in fp32 is the unfused one, which has no context parallelism."""
    if (
        recipe.training.precision == "fp32"
        and recipe.parallelism.context > 1
        and not recipe.has_torch_kernels
    ):
        yield Problem(
            "training.precision",
            "Transformer Engine has no context-parallel attention in fp32",
            "use bf16, or set training.kernels: torch",
        )


@rule
def torch_kernels_support_the_options(recipe: Recipe) -> Problems:
    if not recipe.has_torch_kernels:
        return
    for field, value in essential_options(recipe):
        yield Problem(
            field, f"the torch kernels do not have {value}", "remove it, or use Transformer Engine on a GPU"
        )
    for field, value in droppable_options(recipe):
        message = f"the torch kernels do not have {value}, so it is dropped"
        yield Problem(field, message, "results do not change", is_warning=True)


@rule
def fp8_suits_the_gpu_and_the_shapes(recipe: Recipe) -> Problems:
    training, device = recipe.training, recipe.resources.device
    if training.precision != "fp8":
        return
    is_mx = training.fp8.scaling == "mxfp8"
    if device == "A100":
        yield Problem("training.precision", "an A100 has no FP8", "use bf16")
    elif is_mx and device in ("H100", "H200"):
        yield Problem("training.fp8.scaling", f"mxfp8 needs Blackwell, and not an {device}", "use tensorwise")
    unit, (tokens, ranks) = fp8_unit(recipe), local_tokens(recipe)
    if tokens % unit:
        yield Problem(
            "training.sequenceLength",
            f"a rank gets {training.micro_batch_size} x {training.sequence_length} / {ranks} = {tokens}"
            f" tokens at a time, and FP8 needs a multiple of {unit}",
            f"use a multiple of {unit * ranks}",
        )
