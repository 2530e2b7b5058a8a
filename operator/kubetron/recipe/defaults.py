"""Derived defaults: the fields that a user leaves out are adjusted to suit the fields that they set.

Each function here proposes values. A proposal is taken only for a field that the user's own spec omits, so
what they wrote is never changed: if it cannot run, a rule says so.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from kubetron.recipe import layout_string
from kubetron.recipe.base import Json
from kubetron.recipe.features import expert_overlap_obstacles
from kubetron.recipe.layers import lora_targets
from kubetron.recipe.parsing import parse_section
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import UNUSED_FP8

type Proposals = Iterator[tuple[str, Any]]
"""Dotted paths of fields, each with a value."""


@dataclass(frozen=True)
class History:
    """What a run has done so far, which its next launch must agree with."""

    launched: Recipe | None = None
    """The recipe of its last launch."""
    decay_steps: int | None = None
    """The end of the decay in the schedule that its checkpoints were trained with."""
    stored: Recipe | None = None
    """With no cluster: the recipe in its folder, whose layout `parallelism.auto` keeps."""
    has_steps: bool = True
    """False if `launched` is known to have made none."""

    @property
    def trained(self) -> Recipe | None:
        """The recipe of the last launch, if the run may have made steps."""
        return self.launched if self.has_steps else None


NO_HISTORY = History()
# Megatron would scale by the one step before, which any spike overflows. These are NVIDIA's.
AMAX_HISTORY = {"fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}


def apply_defaults(recipe: Recipe, spec: Json, *, folder: str, history: History) -> Recipe:
    """Fills in the derived defaults. `spec` is what the user wrote, and `folder` storage.path's default."""
    # In this order, since each reads what those before it have settled.
    fp8 = partial(_fp8, before=history.launched or history.stored)
    for propose in (fp8, _model, _data, _pipeline, _parallelism, _speed_options, _evaluation, _export):
        recipe = _with(
            recipe, ((path, value) for path, value in propose(recipe, spec) if not is_set(spec, path))
        )
    if recipe.training.given_steps is not None:
        recipe = _with(recipe, _schedule(recipe, history))
    return _with(recipe, _empty_fields(recipe, folder, history))


def with_steps(recipe: Recipe, steps: int, history: History) -> Recipe:
    """Sets the steps that `epochs` or `tokens` come to, as the trainer counts them, and the schedule too."""
    recipe = _with(recipe, [("training.steps", steps)])
    return _with(recipe, _schedule(recipe, history))


def is_set(spec: Json, path: str) -> bool:
    """Whether the spec gives a value at that dotted path."""
    section, _, rest = path.partition(".")
    return spec.get(section) is not None and (not rest or is_set(spec[section], rest))


def _with(recipe: Recipe, proposals: Iterable[tuple[str, Any]]) -> Recipe:
    # These may be long, and have been validated, so they are handed on as they are.
    sources = {name: getattr(recipe.data, name) for name in ("sources", *recipe.data.lists)}
    bulk: Any = {"env": True, "volumes": True, "pod_template": True, "data": set(sources)}
    values = recipe.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=bulk)
    values |= {"env": recipe.env, "volumes": recipe.volumes, "podTemplate": recipe.pod_template}
    values["data"] |= sources
    for path, value in proposals:
        *parents, name = path.split(".")
        section = values
        for parent in parents:
            section = section[parent]
        section[name] = value
    return parse_section(Recipe, values)


def _fp8(recipe: Recipe, spec: Json, before: Recipe | None) -> Proposals:
    """A run that began with delayed scaling keeps that, and the history that it had."""
    fp8, passed = recipe.training.fp8, recipe.megatron.transformer
    is_given = "scaling" in fp8.model_fields_set  # by the user or the preset
    if recipe.training.precision != "fp8":
        if not is_given:
            yield "training.fp8.scaling", UNUSED_FP8.scaling
        return
    if before and (before.training.precision, before.training.fp8.scaling) != ("fp8", "delayed"):
        before = None
    is_implied = before or passed.keys() & {*AMAX_HISTORY, "fp8_margin"}
    if fp8.scaling == "delayed" or (is_implied and not is_given):
        yield "training.fp8.scaling", "delayed"
        for name, value in AMAX_HISTORY.items():
            if name not in passed and (before is None or name in before.megatron.transformer):
                yield f"megatron.transformer.{name}", value


def _model(recipe: Recipe, spec: Json) -> Proposals:
    model, moe = recipe.model, recipe.model.moe
    for field, value in model.traits.model_defaults.items():
        yield f"model.{field}", value
    if model.traits.has_retrieval:
        retro = model.retro
        yield (
            "model.retro.encoderCrossAttention",
            _within(retro.encoder_cross_attention, retro.encoder_layers),
        )
        yield "model.retro.decoderCrossAttention", _within(retro.decoder_cross_attention, model.layers)
    if model.mla.kv_rank:
        yield from (("model.qkNorm", True), ("model.kvHeads", model.attention_heads))
    elif model.rope.scaling.type == "yarn":
        yield "model.rope.scaling", {}
    yield "model.moe.groupTopK", min(moe.group_top_k, moe.groups, moe.top_k)
    if not moe.capacity_factor:
        yield "model.moe.padToCapacity", False
    asks_for_other_overlap = (
        is_set(spec, "communication.expertOverlap") and recipe.communication.expert_overlap
    )
    if not moe.shared_ffn_hidden_size or moe.dispatcher == "allgather" or asks_for_other_overlap:
        yield "model.moe.sharedExpertOverlap", False


def _within(indices: list[int], layers: int) -> list[int]:
    return sorted({min(index, layers - 1) for index in indices})


def _data(recipe: Recipe, spec: Json) -> Proposals:
    if not recipe.data.is_sft:
        yield "data.packing", False
    if origin := recipe.init_from.huggingface:
        yield "data.tokenizer.type", recipe.model.traits.tokenizer_type
        if recipe.data.tokenizer.has_files or not is_set(spec, "data.tokenizer.type"):
            yield "data.tokenizer.path", origin


def _pipeline(recipe: Recipe, spec: Json) -> Proposals:
    if recipe.parallelism.fsdp:
        yield "parallelism.pipeline", 1
    deciding = ("parallelism.pipeline", "parallelism.virtualPipeline", "model.layers", "model.mtp.layers")
    if recipe.parallelism.fsdp or any(is_set(spec, path) for path in deciding):
        yield "parallelism.pipelineLayout", "auto"


def _parallelism(recipe: Recipe, spec: Json) -> Proposals:
    sizes, has_experts = recipe.parallelism, recipe.model.moe.experts > 0
    if sizes.tensor == 1 or has_experts or recipe.model.mla.kv_rank:
        yield "parallelism.sequence", sizes.tensor > 1
    if not has_experts:
        yield "parallelism.expert", 1
    if sizes.pipeline == 1:
        yield "parallelism.virtualPipeline", 1
    elif sizes.pipeline_layout != "auto":
        with suppress(ValueError):  # a rule explains it
            stages = len(layout_string.expand(sizes.pipeline_layout))
            yield "parallelism.virtualPipeline", max(1, stages // sizes.pipeline)


def _speed_options(recipe: Recipe, spec: Json) -> Proposals:
    communication, is_distributed = recipe.communication, recipe.optimizer.distributed
    gathers = communication.overlap_param_gather
    if not (is_distributed and communication.overlap_grad_reduce):
        gathers = False
        yield "communication.overlapParamGather", False
    if not gathers or recipe.parallelism.virtual_pipeline == 1:
        yield "communication.alignParamGather", False
    if not recipe.parallelism.sequence:
        yield "communication.tensorOverlap", False
    if communication.expert_overlap and any(expert_overlap_obstacles(recipe)):
        yield "communication.expertOverlap", False
    cannot_defer = recipe.model.mtp.layers or communication.overlap_grad_reduce or recipe.peft.is_on
    if recipe.parallelism.pipeline == 1 or cannot_defer:
        yield "communication.deferEmbeddingGrad", False
    if not is_distributed or recipe.has_torch_kernels or recipe.training.precision in ("fp16", "fp32"):
        yield "optimizer.precisionAware", False
    if recipe.optimizer.precision_aware and is_set(spec, "optimizer.precisionAware"):
        yield "communication.gradReduceInFp32", False


def _evaluation(recipe: Recipe, spec: Json) -> Proposals:
    if not recipe.data.has_split("validation"):
        yield "evaluation.everySteps", 0
    if not recipe.data.has_split("test"):
        yield "evaluation.testBatches", 0


def _export(recipe: Recipe, spec: Json) -> Proposals:
    if is_set(spec, "export"):
        yield "export.format", "huggingface"


def _schedule(recipe: Recipe, history: History) -> Proposals:
    """Here 0 is how a user says "unset". A run that is extended keeps the decay that it began."""
    schedule = recipe.schedule
    decay_steps = schedule.decay_steps
    if not decay_steps:
        end = recipe.training.steps - schedule.constant_steps
        decay_steps = max(min(end, history.decay_steps or end), schedule.warmup_steps + 1)
        if recipe.training.given_steps is None:  # no rule could check that the cooldown fits
            decay_steps = max(decay_steps, schedule.warmup_steps + schedule.cooldown_steps)
        yield "schedule.decaySteps", decay_steps
    if schedule.type == "wsd" and not schedule.cooldown_steps:
        yield "schedule.cooldownSteps", max(1, min(decay_steps // 10, decay_steps - schedule.warmup_steps))


def _empty_fields(recipe: Recipe, folder: str, history: History) -> Proposals:
    """Fields whose default depends on another field, and that no preset, profile or user has filled."""
    recompute, storage = recipe.training.recompute, recipe.storage
    if recompute.granularity == "selective":
        yield "training.recompute.modules", recompute.modules or ["core_attn"]
    if recompute.granularity == "full":
        yield "training.recompute.method", recompute.method or "uniform"
        yield "training.recompute.layers", recompute.layers or 1
    if (moe := recipe.model.moe).experts:
        yield "model.moe.ffnHiddenSize", moe.ffn_hidden_size or recipe.model.ffn_hidden_size
    if recipe.model.mla.kv_rank:
        yield "model.mla.valueHeadDim", recipe.model.value_head_dim
    if recipe.peft.is_on:
        yield "peft.targets", recipe.peft.targets or list(lora_targets(recipe.model))
    if recipe.resources.on_gpu:
        yield "resources.resourceName", recipe.resources.resource_name or "nvidia.com/gpu"
    yield "storage.path", storage.path or folder
    if not storage.claim_name and not storage.access_mode:
        # Most default storage classes have no ReadWriteMany, and one node does not need it.
        mode = (history.trained and history.trained.storage.access_mode) or "ReadWriteOnce"
        yield "storage.accessMode", "ReadWriteMany" if recipe.resources.nodes > 1 else mode
