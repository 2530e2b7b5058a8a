"""What a stretch of the model costs one micro-batch, and how stretches combine."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Cost:
    """In bytes. The first three are kept from the forward pass until the backward pass."""

    activations: float = 0
    experts: float = 0
    logits: float = 0
    scratch: float = 0
    """The most that it needs beyond those, while it is computed."""

    @property
    def kept(self) -> float:
        return self.activations + self.experts + self.logits

    def __add__(self, later: "Cost") -> "Cost":
        """By the time that the backward pass reaches this stretch, it has freed the later one."""
        return Cost(
            self.activations + later.activations,
            self.experts + later.experts,
            self.logits + later.logits,
            max(self.scratch - later.kept, later.scratch),
        )

    def recomputed(self, inputs: float) -> "Cost":
        """Keeps only its inputs, and makes the rest again just before its backward pass."""
        return Cost(inputs, scratch=max(0, self.kept - inputs) + self.scratch)

    def without(self, activations: float) -> "Cost":
        """Gives up some activations, and makes them again."""
        return replace(self, activations=self.activations - activations, scratch=self.scratch + activations)
