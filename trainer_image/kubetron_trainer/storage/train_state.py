"""What a checkpoint's marker records of its run, beside the weights and Adam's moments."""

from datetime import datetime

from kubetron.recipe.base import Json
from kubetron.recipe.continuation import Change
from kubetron.report import Record
from kubetron_trainer.storage.data_state import DataState


class LossScaleState(Record):
    """The state of fp16's dynamic loss scale."""

    scale: float
    good_steps: int
    """Since the last overflow or doubling."""
    overflows_left: int
    """Until the scale halves."""


class LossTrend(Record):
    """The state of `training.divergence`, which explains the terms."""

    task: str
    """A digest of what decides the loss beside the weights. Losses compare only where it is equal."""
    healthy_step: int
    """The last whose weights gave a usual loss."""
    mean: float
    level: float
    ceiling: float
    last: float
    """The last finite loss."""
    steps: int = 1
    """Those in the mean, which leaves out the suspect ones."""
    spikes: int = 0
    """The suspicions that have passed."""
    peak: float = 0
    """The highest loss that a usual one has followed."""
    suspicion: int = 0
    suspect_step: int = 0
    """Where the suspicion began."""
    excess: float = 1
    has_exploded: bool = False
    """Whether the suspect losses are too many or too high for noise."""


class UpdateCount(Record):
    """A run's own steps, without those that `initFrom.load: all` took over."""

    applied: int = 0
    """At a rate above 0."""
    skipped: int = 0


class HistoryEntry(Record):
    """A recipe that trained the steps from its first up to the next entry's."""

    first_step: int
    name: str
    time: datetime
    changes: list[Change]
    """From the recipe before it."""


class TrainState(Record):
    """How far a run has come. With the weights and Adam's moments, it is all that a resume needs."""

    step: int = 0
    skipped_steps: int = 0
    """Those that made no update, and that Adam has not counted."""
    earlier_updates: int = 0
    """Those that Adam had counted before step 1, with `initFrom.load: optimizer`."""
    samples: int = 0
    tokens: int | None = None
    """In those samples, without the padding of SFT examples. Release 0.1.0 did not count them."""
    trained_seconds: float = 0
    """The time that these steps took."""
    decay_steps: int = 0
    """Of the schedule so far. With `epochs`, no recipe holds it."""
    data_order: str = ""
    data: DataState | None = None
    """None for mock data. Release 0.1.0 recorded none."""
    vocabulary: str = ""
    """A digest of the tokenizer's, or of that which prepared files record."""
    documents: dict[str, str] | None = None
    """The `documentStart` and `documentEnd` that were trained on, where known. Release 0.1.0 wrote none."""
    chat_templates: dict[str, str] | None = None
    """Those that the last step was trained with, for an export, if they are not the tokenizer's own."""
    validation_set: str = ""
    """A digest of the samples that an evaluation reads. Only losses on the same ones compare."""
    recipe: Json = {}  # noqa: RUF012
    """The spec that trained the last step. Read it by `history.trained_spec`."""
    history: list[HistoryEntry] = []  # noqa: RUF012
    origin: Json = {}  # noqa: RUF012
    """The recipe's `initFrom`, as it was when the run began."""
    architecture: Json = {}  # noqa: RUF012  # pydantic copies it
    """What `megatron.transformer` adds to `model`."""
    longest_context: int = 0
    """The longest `training.sequenceLength` of this run and of the runs that its weights came from."""
    adapter: Json = {}  # noqa: RUF012
    """The shape of `peft`, in a checkpoint that holds only an adapter."""
    base_digest: str = ""
    """Of the frozen weights beneath that adapter."""
    base_step: int = 0
    """Of the checkpoint that they came from, with initFrom.checkpoint."""
    loss_scale: LossScaleState | None = None
    loss: float | None = None
    validation_loss: float | None = None
    validated_step: int | None = None
    loss_trend: LossTrend | None = None
    updates: UpdateCount | None = None
    """Read it by `own_updates`."""

    @property
    def healthy_step(self) -> int:
        """The last step whose weights are not in doubt."""
        return self.loss_trend.healthy_step if self.loss_trend else self.step

    @property
    def trained_tokens(self) -> int:
        """Where they were not counted, every sequence is taken as full. It needs `recipe`."""
        if self.tokens is None and self.samples:
            return self.samples * int(self.recipe["training"]["sequenceLength"])
        return self.tokens or 0

    @property
    def adam_steps(self) -> int:
        """The count that Adam corrects its moments' bias by."""
        return self.earlier_updates + self.step - self.skipped_steps

    @property
    def own_updates(self) -> UpdateCount:
        return self.updates or UpdateCount(applied=self.step - self.skipped_steps, skipped=self.skipped_steps)

    @property
    def is_untrained(self) -> bool:
        """Whether every update was skipped, so that the weights are those that the run began with."""
        return self.own_updates.skipped > 0 and self.own_updates.applied == 0

    def score(self, monitor: str) -> float | None:
        """What ranks a checkpoint among the best: only a value that was measured at its own step."""
        if monitor == "trainLoss":
            return self.loss
        return self.validation_loss if self.validated_step == self.step else None

    def validation_key(self, monitor: str) -> str:
        """Scores compare only where this is equal."""
        return "" if monitor == "trainLoss" else self.validation_set
