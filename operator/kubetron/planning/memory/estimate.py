"""The peak memory of each pipeline rank: in a backward pass, in the update, or while the model is built."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import sumprod

from kubetron.planning.memory import state
from kubetron.planning.memory.shapes import ActivationMemory, Shapes
from kubetron.planning.memory.stage import in_flight, stage_activation_memory
from kubetron.recipe.schema.spec import Recipe


@dataclass(frozen=True)
class Memory:
    """The bytes that torch has allocated on one device, by their use."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    experts: float = 0
    """What routers and routed experts keep for the backward pass."""
    logits: float = 0
    communication: float = 0
    scratch: float = 0
    """Workspaces, what is being recomputed, and gradients on their way back."""

    @property
    def state(self) -> float:
        """The bytes that no batch changes."""
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))


def memory_by_rank(recipe: Recipe) -> list[Memory]:
    """Each pipeline rank's peak, for a recipe that has passed the rules."""
    return list(memory_of_ranks(recipe, range(recipe.parallelism.pipeline)))


def memory_of_ranks(recipe: Recipe, ranks: Iterable[int]) -> Iterator[Memory]:
    """The peaks of these ranks, one at a time, so that a search can stop at the first that does not fit."""
    shapes = Shapes(recipe)
    costs = stage_activation_memory(shapes)
    return (_peak(shapes, rank, costs[rank :: recipe.parallelism.pipeline]) for rank in ranks)


def peak_bytes(recipe: Recipe) -> float:
    """The highest peak of any rank."""
    return max(memory.total for memory in memory_by_rank(recipe))


def _peak(shapes: Shapes, rank: int, chunks: list[ActivationMemory]) -> Memory:
    held = state.rank_contents(shapes, rank)
    resting = Memory(
        weights=state.weight_bytes(shapes, held) + state.fp8_weight_bytes(shapes, held),
        gradients=state.gradient_bytes(shapes, held),
        optimizer=state.optimizer_bytes(shapes, held),
        scratch=state.workspace_bytes(shapes, held),
    )
    passing = _fullest(chunks, in_flight(shapes.recipe, rank))
    moments = [
        replace(
            resting,
            activations=passing.activations,
            experts=passing.experts,
            logits=passing.logits,
            communication=state.communication_bytes(shapes, held, passing),
            scratch=resting.scratch + passing.scratch + shapes.stream,  # the residual's gradient
        ),
        replace(resting, gradients=resting.gradients + state.widened_gradient_bytes(shapes, held)),
        _while_building(shapes, held),
    ]
    return max(moments, key=lambda memory: memory.total)


def _fullest(chunks: list[ActivationMemory], moments: Iterable[tuple[list[int], int]]) -> ActivationMemory:
    kept = [cost.kept for cost in chunks]
    counts, running = max(moments, key=lambda moment: sumprod(moment[0], kept) + chunks[moment[1]].scratch)
    pairs = list(zip(counts, chunks, strict=True))
    return ActivationMemory(
        sum(count * cost.activations for count, cost in pairs),
        sum(count * cost.experts for count, cost in pairs),
        sum(count * cost.logits for count, cost in pairs),
        chunks[running].scratch,
    )


def _while_building(shapes: Shapes, held: state.RankContents) -> Memory:
    """Chunk by chunk, the weights are copied into one buffer. FSDP never holds them whole."""
    if shapes.sizes.fsdp:
        return Memory()
    whole = held.parameters * shapes.width
    buffer = max(held.trained - held.routed, min(held.trained, held.routed)) / shapes.sizes.virtual_pipeline
    copy = buffer * shapes.width * shapes.recipe.optimizer.distributed
    return Memory(weights=whole, gradients=state.gradient_bytes(shapes, held), scratch=copy)
