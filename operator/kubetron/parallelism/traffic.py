"""The bytes that each group of ranks sends in a step, for ring collectives and evenly loaded experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kubetron.parallelism.grid import Grid, microbatches, padded_vocab_size
from kubetron.parallelism.groups import Axis, gradient_groups
from kubetron.parallelism.pipeline import stages
from kubetron.recipe.spec import Recipe

type Pattern = Literal["ring", "all-to-all"]


class Flow(NamedTuple):
    axis: Axis
    pattern: Pattern
    ranks: Sequence[int]
    bytes_each: float
    """What each rank sends: in a ring all to the next, and otherwise an equal part to every other."""


class Weights(NamedTuple):
    """Parameters on one device."""

    dense: float
    routed: float
    """Those of routed experts, which have their own groups."""


def flows(recipe: Recipe, trained: Sequence[Weights]) -> Iterator[Flow]:
    """`trained` is what has gradients, on each pipeline rank."""
    grid, volumes = Grid.of(recipe), _Volumes.of(recipe)
    layers, sparse = layer_counts(recipe)
    gradients = volumes.gradients()
    kinds: list[tuple[Axis, Pattern, list[range], list[float]]] = [
        ("tensor", "ring", grid.groups("tensor"), [volumes.tensor() * n for n in layers]),
        ("tensor", "ring", grid.groups("expert_tensor"), [volumes.expert_tensor() * n for n in sparse]),
        ("context", "ring", grid.groups("context"), [volumes.context() * n for n in layers]),
        ("expert", "all-to-all", grid.groups("expert"), [volumes.expert() * n for n in sparse]),
        ("data", "ring", gradient_groups(grid), [gradients * weights.dense for weights in trained]),
        ("data", "ring", grid.groups("expert_data"), [gradients * weights.routed for weights in trained]),
    ]
    for axis, pattern, groups, by_stage in kinds:
        for ranks in groups:
            gathered = by_stage[ranks[0] * grid.pipeline // grid.world]
            if len(ranks) > 1 and gathered:  # a rank does not send its own share
                yield Flow(axis, pattern, ranks, gathered * (len(ranks) - 1) / len(ranks))
    if grid.pipeline > 1:
        hop, ends = volumes.pipeline()
        for ranks in grid.groups("pipeline"):
            yield from (Flow("pipeline", "ring", ranks[at : at + 2], hop) for at in range(len(ranks) - 1))
            if ends:
                yield Flow("pipeline", "ring", (ranks[0], ranks[-1]), ends)


def layer_counts(recipe: Recipe) -> tuple[list[int], list[int]]:
    """For each pipeline rank: its layers, and those of them that have experts."""
    moe, ranks = recipe.model.moe, recipe.parallelism.pipeline
    layers, sparse, before = [0] * ranks, [0] * ranks, 0
    for index, parts in enumerate(stages(recipe)):
        count = parts.count("t") + parts.count("m")
        layers[index % ranks] += count
        sparse[index % ranks] += min(count, max(0, before + count - moe.dense_layers)) * (moe.experts > 0)
        before += count
    return layers, sparse


@dataclass(frozen=True)
class _Volumes:
    """The size of what a group's collectives work on in a step, for one layer or one parameter."""

    recipe: Recipe
    grid: Grid
    tokens: float
    """That one rank sees in a step."""
    width: int
    """Bytes in a number."""

    @classmethod
    def of(cls, recipe: Recipe) -> "_Volumes":
        grid, training = Grid.of(recipe), recipe.training
        tokens = microbatches(recipe) * training.micro_batch_size * training.sequence_length / grid.context
        return cls(recipe, grid, tokens, 4 if training.precision == "fp32" else 2)

    @property
    def activations(self) -> float:
        return self.tokens * self.recipe.model.hidden_size * self.width

    @property
    def gradient_width(self) -> int:
        return 4 if self.recipe.communication.grad_reduce_in_fp32 else self.width

    def forwards(self, module: str) -> int:
        """How often a module's forward pass runs."""
        recompute = self.recipe.training.recompute
        return 1 + (recompute.granularity == "full" or module in (recompute.modules or []))

    def tensor(self) -> float:
        """Two all-reduces each way. Sequence parallelism gathers twice more, for the weights' gradients."""
        return (4 * (self.forwards("layer") + 1) + 2 * self.recipe.parallelism.sequence) * self.activations

    def context(self) -> float:
        """Keys and values go round in the forward pass, and again with their gradients."""
        model, mla = self.recipe.model, self.recipe.model.mla
        per_head = 2 * model.head_dim
        if mla.kv_rank:
            per_head = model.head_dim + mla.rope_head_dim + mla.value_head_dim
        heads = max(1, (model.attention_heads if mla.kv_rank else model.kv_heads) / self.grid.tensor)
        return (
            (self.forwards("core_attn") + 2) * self.grid.context * self.tokens * heads * per_head * self.width
        )

    def expert(self) -> float:
        """Dispatch and combine, each way."""
        moe = self.recipe.model.moe
        copies = self.grid.expert if moe.dispatcher == "allgather" else moe.top_k
        return 2 * (self.forwards("moe") + 1) * copies * self.activations / self.grid.tensor

    def expert_tensor(self) -> float:
        return self.expert() * self.grid.expert_tensor

    def gradients(self) -> float:
        if self.recipe.parallelism.fsdp:
            return (2 * self.width + self.gradient_width) * microbatches(self.recipe)
        return self.gradient_width + (
            self.width if self.recipe.optimizer.distributed else self.gradient_width
        )

    def pipeline(self) -> tuple[float, float]:
        """Each way: between neighbors, and between the last rank and the first."""
        model, grid = self.recipe.model, self.grid
        chunk = self.activations / (grid.tensor if self.recipe.parallelism.sequence else 1)
        table = padded_vocab_size(self.recipe) * model.hidden_size / grid.tensor * self.gradient_width
        is_shared = model.tied_embeddings or model.mtp.layers > 0
        return chunk * grid.virtual_pipeline, chunk * (grid.virtual_pipeline - 1) + table * is_shared
