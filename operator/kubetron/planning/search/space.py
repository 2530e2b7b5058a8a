"""The candidate layouts that are worth scoring. The rules, not this file, decide which of them can run.

An outline is a layout with only its parallel sizes and its micro-batch chosen. Its variants add the virtual
pipeline, the split of the layers into stages, and a level of recomputation.

Besides `auto`, the layers are split by what they cost. `auto` takes the embedding and the loss for a layer
each, but the embedding costs almost nothing, and the loss of a small model as much as several layers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, gcd
from typing import cast

from kubetron.parallelism.grid import Grid
from kubetron.planning.search.layout import NO_RECOMPUTE, Layout
from kubetron.recipe import layout_string
from kubetron.recipe.layers import linear_layers, weights_in
from kubetron.recipe.layout_string import abbreviate
from kubetron.recipe.limits import MAXIMA
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.runtime import NODE, Level
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Recompute, RecomputedModule
from kubetron.rules.base import divisors

MAX_TENSOR = 16
MIN_TOKENS_PER_CONTEXT_RANK = 512
MAX_TOKENS_PER_MICROBATCH = 65_536  # matrix products have long reached their full speed
MAX_PIPELINE = MAXIMA["parallelism.pipeline",]
MAX_CHUNKS = MAXIMA["parallelism.virtualPipeline",]
MAX_STAGES = MAXIMA["parallelism.pipeline", "parallelism.virtualPipeline"]

FULL_RECOMPUTE = Recompute(granularity="full", method="uniform", layers=1)

type RecomputeLevel = Recompute | float
"""A way to recompute. A number is the share of each stage's layers to recompute whole."""
type PodLimits = tuple[tuple[str, int], ...]
"""The most pods that a group of each axis may have. A wider one would wait for ever."""


@dataclass(frozen=True)
class SearchSpace:
    """The layouts of one recipe that keep to its pinned fields and to keepWithin."""

    recipe: Recipe
    """Its values count where they are pinned."""
    pinned: frozenset[str]
    pod_limits: PodLimits = ()
    must_overlap_experts: bool = False
    """Whether the user has set communication.expertOverlap. A preset's gives way to the layout."""

    @cached_property
    def given(self) -> Layout:
        return Layout.of(self.recipe)

    def outlines(self) -> Iterator[Layout]:
        """Each way to size the dimensions and the micro-batch, those with the smallest replicas first."""
        training, resources = self.recipe.training, self.recipe.resources
        plain = Layout().with_values_of(self.given, self.pinned)
        for tensor, context, pipeline in sorted(
            self._replicas(), key=lambda s: (s[0] * s[1] * s[2], s[::-1])
        ):
            batch = training.global_batch_size * tensor * context * pipeline // resources.devices
            splits_tokens = tensor > 1 and training.sequence_length % (tensor * context) == 0
            sequence = self._free("sequence", [splits_tokens])[0]
            sized = replace(plain, tensor=tensor, sequence=sequence, context=context, pipeline=pipeline)
            sizes = list(self._micro_batches(batch, context))
            for expert, expert_tensor in self._expert_sizes(tensor, resources.devices // pipeline):
                grid = Grid(resources.devices, tensor, context, pipeline, 1, expert, expert_tensor)
                if is_within(self.pod_limits, grid, resources.devices_per_node):
                    for size in sizes:
                        yield replace(
                            sized, expert=expert, expert_tensor=expert_tensor, micro_batch_size=size
                        )

    def chunk_counts(self, outline: Layout) -> list[int]:
        """The virtual pipeline sizes to try, in rising order."""
        ranks, training = outline.pipeline, self.recipe.training
        if "virtual_pipeline" in self.pinned:
            return [self.given.virtual_pipeline]
        if self._pinned_stages:
            return [self._pinned_stages // ranks]
        data = self.recipe.resources.devices // (outline.tensor * outline.context * ranks)
        if ranks == 1 or training.global_batch_size // (data * outline.micro_batch_size) % ranks:
            return [1]
        counts = _fewest_chunks(self.recipe.model.layers, ranks)
        return counts[self.must_overlap_experts :] or counts  # it needs more than one

    def splits(self, outline: Layout, chunks: int) -> list[str]:
        """The values of pipelineLayout to try."""
        model, ranks = self.recipe.model, outline.pipeline
        if "pipeline_layout" in self.pinned or ranks == 1 or ranks * chunks > model.layers + 2:
            return [outline.pipeline_layout]
        return ["auto", split_by_cost(model.layers, model.mtp.layers, self._tail, ranks, chunks)]

    @cached_property
    def recompute_levels(self) -> list[list[RecomputeLevel]]:
        """The selective levels, then the full ones, each from the fastest to the one with least memory."""
        if "recompute" in self.pinned:
            return [[self.given.recompute]]
        cheap, block = self._cheap_modules(), "moe" if self.recipe.model.moe.experts else "mlp"
        with_block = [*(name for name in cheap if name != "moe_act"), block]
        lists = [cheap, with_block] if cheap else [with_block]
        selective = [
            Recompute(granularity="selective", modules=cast(list[RecomputedModule], m)) for m in lists
        ]
        if self.must_overlap_experts:
            return [[NO_RECOMPUTE, *(level for level in selective if not level.repeats_experts)]]
        return [[NO_RECOMPUTE, *selective], [0.125, 0.25, 0.5, 0.75, FULL_RECOMPUTE]]

    def completed(self, outline: Layout, level: RecomputeLevel, chunks: int, split: str) -> Layout:
        """The variant of an outline with these choices."""
        if isinstance(level, float):
            layers = ceil(level * ceil(self.recipe.model.layers / (outline.pipeline * chunks)))
            is_all = layers * outline.pipeline * chunks >= self.recipe.model.layers
            level = FULL_RECOMPUTE if is_all else Recompute(granularity="full", method="block", layers=layers)
        return replace(outline, virtual_pipeline=chunks, pipeline_layout=split, recompute=level)

    def variants(self, outline: Layout, level: RecomputeLevel) -> Iterator[Layout]:
        for chunks in self.chunk_counts(outline):
            yield from (
                self.completed(outline, level, chunks, split) for split in self.splits(outline, chunks)
            )

    def _free[T](self, name: str, choices: Iterable[T]) -> list[T]:
        return [getattr(self.given, name)] if name in self.pinned else list(choices)

    @cached_property
    def _tail(self) -> float:
        return _tail_cost(self.recipe.model, self.recipe.training.sequence_length)

    @cached_property
    def _pinned_stages(self) -> int:
        if "pipeline_layout" in self.pinned:
            with suppress(ValueError):  # it is auto, or a rule explains it
                return len(layout_string.expand(self.given.pipeline_layout))
        return 0

    def _replicas(self) -> Iterator[tuple[int, int, int]]:
        model, training, resources = self.recipe.model, self.recipe.training, self.recipe.resources
        world, length = resources.devices, training.sequence_length
        contexts = [n for n in divisors(world) if n == 1 or length % (2 * n) == 0]
        most_ranks = 1 if self.recipe.parallelism.fsdp else min(MAX_PIPELINE, model.layers)
        for tensor, context, pipeline in product(
            self._free("tensor", (n for n in divisors(model.attention_heads) if n <= MAX_TENSOR)),
            self._free("context", (n for n in contexts if n <= max(2, length / MIN_TOKENS_PER_CONTEXT_RANK))),
            self._free("pipeline", (n for n in divisors(world) if n <= most_ranks)),
        ):
            data, spare = divmod(world, tensor * context * pipeline)
            if not (spare or training.global_batch_size % data or self._pinned_stages % pipeline):
                yield tensor, context, pipeline

    def _expert_sizes(self, tensor: int, stage: int) -> Iterator[tuple[int, int]]:
        experts = self.recipe.model.moe.experts
        for expert, expert_tensor in product(
            self._free("expert", divisors(experts or 1)),
            self._free("expert_tensor", divisors(tensor) if experts else [tensor]),
        ):
            # Ranks that could each hold whole experts gain nothing by splitting them.
            is_needless = experts and gcd(experts // expert, expert_tensor) > 1
            is_chosen = self.pinned & {"expert", "expert_tensor"} or "expert" in dict(self.pod_limits)
            if stage % (expert * expert_tensor) == 0 and (is_chosen or not is_needless):
                yield expert, expert_tensor

    def _micro_batches(self, batch: int, context: int) -> Iterator[int]:
        most = MAX_TOKENS_PER_MICROBATCH * context // self.recipe.training.sequence_length
        # Ranks that could each hold whole sequences gain nothing by splitting them.
        useful = (n for n in divisors(batch) if "context" in self.pinned or gcd(n, context) == 1)
        sizes = self._free("micro_batch_size", (n for n in useful if n <= max(1, most)))
        return (size for size in sizes if batch % size == 0)

    def _cheap_modules(self) -> list[str]:
        """The modules with little arithmetic for what they keep. Only Transformer Engine recomputes them."""
        model, training = self.recipe.model, self.recipe.training
        is_delayed = training.precision == "fp8" and training.fp8.scaling == "delayed"
        has = {
            "layernorm": (model.moe.experts or model.mla.kv_rank) and not is_delayed,
            "moe_act": model.moe.experts and model.moe.grouped_gemm and not is_delayed,
            "mla_up_proj": model.mla.kv_rank,
        }
        return [name for name, is_there in has.items() if is_there and not self.recipe.has_torch_kernels]


def pod_limits_of(
    recipe: Recipe, levels: Sequence[Level], node_labels: Sequence[Mapping[str, str]]
) -> PodLimits:
    """scheduling.keepWithin as numbers of pods. A level whose size no label tells sets no limit."""
    most = {NODE: 1}
    for level in levels:
        domains = Counter(labels[level.node_label] for labels in node_labels if level.node_label in labels)
        if domains:
            most[level.name] = max(domains.values())
    limits = recipe.scheduling.keep_within.limits
    if recipe.scheduling.grouping == "none":
        limits = dict.fromkeys(limits, NODE)
    return tuple((axis, most[level]) for axis, level in limits.items() if level in most and axis != "all")


def is_within(pod_limits: PodLimits, grid: Grid, devices_per_node: int) -> bool:
    """Whether every group of the grid keeps to its most pods."""
    stage = grid.world // grid.pipeline
    # The ranks of a group, and the consecutive ranks that they lie among.
    groups = {
        "tensor": (max(grid.tensor, grid.expert_tensor),) * 2,
        "context": (grid.context, grid.tensor * grid.context),
        "expert": (grid.expert, grid.expert_tensor * grid.expert),
        "data": (max(grid.data * grid.context, grid.expert_data), stage),
        "pipeline": (grid.pipeline, grid.world),
    }
    for axis, most in pod_limits:
        ranks, span = groups[axis]
        straddles = bool(devices_per_node % span and span % devices_per_node)
        if min(ranks, ceil(span / devices_per_node) + straddles) > most:
            return False
    return True


def _tail_cost(model: Model, sequence_length: int) -> float:
    """The cost of the loss and the MTP layers, in layers. Only matrix products are counted."""
    linears, moe = linear_layers(model), model.moe
    experts = moe.top_k * weights_in(linears.routed_experts) + weights_in(linears.shared_experts)
    weights = (experts if moe.experts else weights_in(linears.mlp)) + weights_in(linears.attention)
    scores = sequence_length / 2 * model.attention_heads * (model.key_head_dim + model.value_head_dim)
    loss = model.vocab_size * model.hidden_size / (weights + scores)
    return loss + model.mtp.layers * (1 + loss)


@lru_cache(maxsize=512)
def split_by_cost(layers: int, mtp_layers: int, tail: float, ranks: int, chunks: int) -> str:
    """A layout string that gives each layer to the rank with the least work, and to its lightest chunk.

    Later ranks go first, since they hold fewer activations. Only the ends may be left with no layer.
    """
    stages = ranks * chunks
    counts = [int(0 < stage < stages - 1) for stage in range(stages)]
    costs = [*map(float, counts[:-1]), tail]
    loads = [sum(costs[rank::ranks]) for rank in range(ranks)]
    for _ in range(layers - sum(counts)):
        rank = min(reversed(range(ranks)), key=loads.__getitem__)
        stage = min(reversed(range(rank, stages, ranks)), key=costs.__getitem__)
        counts[stage] += 1
        costs[stage] += 1
        loads[rank] += 1
    layouts = ["t" * count for count in counts]
    layouts[0] = f"E{layouts[0]}"
    layouts[-1] += "m" * mtp_layers + "L"
    return abbreviate(layouts)


@lru_cache(maxsize=256)
def _fewest_chunks(layers: int, ranks: int) -> list[int]:
    """Of the counts that give the longest stage the same length, only the least."""
    counts = range(min(MAX_CHUNKS, min(MAX_STAGES, layers + 2) // ranks), 0, -1)
    least = [{ceil(n / (ranks * count)): count for count in counts} for n in (layers, layers + 2)]
    return sorted({1, *least[0].values(), *least[1].values()})
