"""The bytes that each group of ranks sends in a step, for ring collectives and evenly loaded experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kubetron.parallelism.grid import Grid, microbatches, table_parameters
from kubetron.parallelism.groups import Axis, gradient_groups
from kubetron.parallelism.pipeline import stages
from kubetron.recipe.schema.spec import Recipe

type Pattern = Literal["ring", "all-to-all"]


class Flow(NamedTuple):
    """The traffic of one group of ranks in a step."""

    axis: Axis
    pattern: Pattern
    ranks: Sequence[int]
    bytes_each: float
    """What each rank sends: in a ring all to the next, and otherwise an equal part to every other."""


class DeviceParameters(NamedTuple):
    """The parameters on one device, by the groups that reduce their gradients."""

    dense: float
    routed: float
    """Those of routed experts, which have their own groups."""


class Passes(NamedTuple):
    """The bytes of a collective in the forward pass and in the backward pass."""

    forward: float
    backward: float


def flows(recipe: Recipe, trained: Sequence[DeviceParameters]) -> Iterator[Flow]:
    """Every group's traffic in a step. `trained` is what has gradients, on each pipeline rank."""
    grid, messages, count = Grid.of(recipe), MessageSizes.of(recipe), microbatches(recipe)
    layers, moe_layers = layer_counts(recipe)
    gradients = sum(messages.parameter()) * (count if recipe.parallelism.fsdp else 1)
    recompute = recipe.training.recompute

    def in_a_step(passes: Passes, module: str, by_stage: list[int]) -> list[float]:
        forwards = 1 + (recompute.granularity == "full" or module in (recompute.modules or []))
        return [(forwards * passes.forward + passes.backward) * count * repeats for repeats in by_stage]

    kinds: list[tuple[Axis, Pattern, list[range], list[float]]] = [
        ("tensor", "ring", grid.groups("tensor"), in_a_step(messages.block(), "", [2 * n for n in layers])),
        (
            "tensor",
            "ring",
            grid.groups("expert_tensor"),
            in_a_step(messages.expert_tensor(), "moe", moe_layers),
        ),
        (
            "context",
            messages.context_pattern,
            grid.groups("context"),
            in_a_step(messages.context(), "core_attn", layers),
        ),
        ("expert", "all-to-all", grid.groups("expert"), in_a_step(messages.expert(), "moe", moe_layers)),
        ("data", "ring", gradient_groups(grid), [gradients * weights.dense for weights in trained]),
        ("data", "ring", grid.groups("expert_data"), [gradients * weights.routed for weights in trained]),
    ]
    for axis, pattern, groups, by_stage in kinds:
        for ranks in groups:
            gathered = by_stage[ranks[0] * grid.pipeline // grid.world]
            if len(ranks) > 1 and gathered:  # a rank does not send its own share
                yield Flow(axis, pattern, ranks, gathered * (len(ranks) - 1) / len(ranks))
    if grid.pipeline > 1:
        chunk = messages.hop() * count
        hop, ends = (
            chunk * grid.virtual_pipeline,
            chunk * (grid.virtual_pipeline - 1) + messages.shared_table(),
        )
        for ranks in grid.groups("pipeline"):
            yield from (Flow("pipeline", "ring", ranks[at : at + 2], hop) for at in range(len(ranks) - 1))
            if ends:
                yield Flow("pipeline", "ring", (ranks[0], ranks[-1]), ends)


def layer_counts(recipe: Recipe) -> tuple[list[int], list[int]]:
    """For each pipeline rank: its layers, MTP layers included, and the MoE layers among them."""
    moe, ranks = recipe.model.moe, recipe.parallelism.pipeline
    layers, moe_layers, dense_left = [0] * ranks, [0] * ranks, moe.dense_layers
    for index, stage in enumerate(stages(recipe)):
        count = stage.count("t") + stage.count("m")
        layers[index % ranks] += count
        moe_layers[index % ranks] += max(0, count - dense_left) if dense_left > 0 else count
        dense_left -= count
    return layers, moe_layers if moe.experts else [0] * ranks


@dataclass(frozen=True)
class MessageSizes:
    """The size of what a group's collectives work on, for one micro-batch in one layer, or one parameter."""

    recipe: Recipe
    grid: Grid
    tokens: float
    """The tokens of a micro-batch that one rank sees."""
    width: int
    """Bytes in a number."""

    @classmethod
    def of(cls, recipe: Recipe) -> "MessageSizes":
        grid, training = Grid.of(recipe), recipe.training
        tokens = training.micro_batch_size * training.sequence_length / grid.context
        return cls(recipe, grid, tokens, 4 if training.precision == "fp32" else 2)

    @property
    def activations(self) -> float:
        return self.tokens * self.recipe.model.hidden_size * self.width

    @property
    def gradient_width(self) -> int:
        return 4 if self.recipe.communication.grad_reduce_in_fp32 else self.width

    @property
    def context_pattern(self) -> Pattern:
        return "all-to-all" if self.recipe.megatron.transformer.get("cp_comm_type") == "a2a" else "ring"

    def block(self) -> Passes:
        """Around attention or a feed-forward block: an all-reduce each way, or a gather and a scatter.

        Sequence parallelism gathers once more, for the weights' gradients, and what it gathers may be FP8.
        """
        size = self.activations
        if not self.recipe.parallelism.sequence:
            return Passes(2 * size, 2 * size)
        gathered = size / 2 if self.recipe.training.precision == "fp8" else size
        return Passes(gathered + size, 2 * gathered + size)

    def context(self) -> Passes:
        """Keys and values go round, and again with their gradients. Or else tokens are traded for heads."""
        model, mla = self.recipe.model, self.recipe.model.mla
        heads = max(1, (model.attention_heads if mla.kv_rank else model.kv_heads) / self.grid.tensor)
        head = self.tokens * (model.key_head_dim + model.value_head_dim) * self.width
        if self.context_pattern == "all-to-all":
            traded = (heads + model.attention_heads / self.grid.tensor) * head
            return Passes(traded, traded)
        return Passes(self.grid.context * heads * head, 2 * self.grid.context * heads * head)

    def expert(self) -> Passes:
        """Dispatch and combine, each way."""
        moe = self.recipe.model.moe
        copies = self.grid.expert if moe.dispatcher == "allgather" else moe.top_k
        size = 2 * copies * self.activations / self.grid.tensor
        return Passes(size, size)

    def expert_tensor(self) -> Passes:
        return Passes(*(size * self.grid.expert_tensor for size in self.expert()))

    def parameter(self) -> Passes:
        """Its weight is gathered and its gradient reduced: once a step, or with FSDP for each micro-batch."""
        if self.recipe.parallelism.fsdp:
            return Passes(self.width, self.width + self.gradient_width)
        if self.recipe.optimizer.distributed:
            return Passes(self.width, self.gradient_width)
        return Passes(0, 2 * self.gradient_width)

    def hop(self) -> float:
        """From one pipeline stage to the next, and as much back."""
        return self.activations / (self.grid.tensor if self.recipe.parallelism.sequence else 1)

    def shared_table(self) -> float:
        """Once a step, each way between the first pipeline rank and the last."""
        model = self.recipe.model
        table = table_parameters(self.recipe) * self.gradient_width
        return table * (model.tied_embeddings or model.mtp.layers > 0)
