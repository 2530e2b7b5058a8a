"""What a stretch of the model costs one micro-batch on one device, and how stretches combine."""

from dataclasses import dataclass, fields
from operator import add, attrgetter

PARTS = ("products", "attention", "memory", "recompute", "tensor", "context", "expert", "host")


@dataclass(slots=True)
class Work:
    """The fields in PARTS are seconds, of both passes, and follow one another."""

    products: float = 0
    attention: float = 0
    memory: float = 0
    recompute: float = 0
    tensor: float = 0
    context: float = 0
    expert: float = 0
    host: float = 0
    forward: float = 0
    """The forward pass's share of those seconds."""
    launches: float = 0
    """Kernels that the host starts."""
    trained: float = 0
    """Parameters, apart from those of routed experts."""
    trained_routed: float = 0
    held: float = 0
    """With the frozen ones."""
    held_routed: float = 0

    @property
    def seconds(self) -> float:
        return sum(_SECONDS(self))

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(add, _VALUES(self), _VALUES(other)))

    def __mul__(self, times: float) -> "Work":
        return Work(*[value * times for value in _VALUES(self)])

    def recomputed(self, is_on: bool = True) -> "Work":
        """The forward pass runs again, with its traffic and its third of the kernels."""
        return self + Work(recompute=self.forward, launches=self.launches / 3) if is_on else self


_SECONDS: "attrgetter[tuple[float, ...]]" = attrgetter(*PARTS)
_VALUES: "attrgetter[tuple[float, ...]]" = attrgetter(*(field.name for field in fields(Work)))
