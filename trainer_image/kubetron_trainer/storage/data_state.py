"""What a checkpoint records of its data: the files, what of them is trained on, and each source's place.

An *arrangement* is one blend of sources, cut into samples in one way. It holds from `first_sample` until an
edit. The places are those at its start, so the record does not change from step to step.
"""

from math import ceil
from typing import NamedTuple

from kubetron.report import Record

type SplitWeights = tuple[float, ...]
"""As in `data.split`."""


class FileStamp(NamedTuple):
    """A file as a run found it. With the same size and time, it is taken to be the same without a read."""

    path: str
    size: int
    time: int
    stride: int
    """The digest is of one piece in so many, and with 1 of the whole."""
    digest: str
    """Of the content, decompressed."""


class SampleCut(Record):
    """What decides the samples of a source, and their order."""

    length: int
    share: float
    """Of the source, from its start."""
    seed: int
    """training.seed."""
    is_packed: bool = False


class SourcePlace(Record):
    """How far a source has been read."""

    epoch: int = 0
    earlier: list[tuple[SampleCut, int]] = []  # noqa: RUF012  # pydantic copies it
    """Of text: the cuts under which this epoch was read before, each with the samples that were read."""
    examples: str = ""
    """Of SFT data: those that this epoch has had, as `sft.places` encodes them."""
    samples: int = 0
    """Those that have been read of what is left of the epoch after that."""


class TrainedSource(Record):
    """A source that a run trains on, or once did."""

    name: str
    kind: str
    """The format, and the text field or the count of examples. Under it, the same files are one source."""
    files: list[FileStamp]
    texts: int
    """How many of the files, from the first, hold its text."""
    digest: str
    """Of its tokens."""
    asked: SplitWeights | None
    """data.split, if that divides it."""
    split: SplitWeights | None
    """What does divide it, where a split is not read."""
    reach: float
    """The largest share of it that training has been given."""
    seed: int
    cut: SampleCut
    place: SourcePlace = SourcePlace()
    samples: int = 0
    """In an epoch."""
    rest: int = 0
    """The samples in the epoch of its place, without those that an earlier cut has read."""
    count: int = 0
    """Its samples in a period of the blend."""
    folder: str = ""
    """Of SFT data: where its examples are."""

    @property
    def has_begun(self) -> bool:
        return self.place != SourcePlace()

    @property
    def progress(self) -> int:
        """Its place, in samples from the start of its first epoch."""
        return (self.place.epoch + 1) * self.samples - self.rest + self.place.samples

    def with_sizes(self, samples: int, rest: int) -> "TrainedSource":
        return self.model_copy(update={"samples": samples, "rest": rest})

    def left_of(self, epochs: float) -> int:
        """The samples from its place to the end of so many epochs."""
        return max(0, samples_in(epochs, self.samples) - self.progress)

    def after(self, samples: int) -> "TrainedSource":
        """The source, once so many more of its samples have been read."""
        read = self.place.samples + samples
        if read < self.rest:
            return self.model_copy(update={"place": self.place.model_copy(update={"samples": read})})
        epochs, read = divmod(read - self.rest, self.samples)
        place = SourcePlace(epoch=self.place.epoch + 1 + epochs, samples=read)
        return self.model_copy(update={"place": place, "rest": self.samples})


class DataState(Record):
    """The arrangement that a run trains on."""

    revision: int | None = None
    """data.revision."""
    first_sample: int = 0
    first_token: int = 0
    epochs: float = 0
    """training.epochs, where the blend is made to end every source's last epoch at once."""
    is_pooled: bool = False
    """Whether the sources are read as one dataset, whose samples each of them then counts."""
    sources: list[TrainedSource] = []  # noqa: RUF012
    """In the order of the blend."""
    former: list[TrainedSource] = []  # noqa: RUF012
    """Those that an edit has removed."""
    other_files: dict[str, list[FileStamp]] = {}  # noqa: RUF012
    """Of the sources that are only evaluated on, the blend file and the chat template, by their names."""

    def last_sample(self, epochs: float) -> int:
        """The sample of the run at which so many epochs end."""
        if self.epochs:
            return self.first_sample + sum(source.left_of(epochs) for source in self.sources)
        counted = self.sources[:1] if self.is_pooled else self.sources
        left = samples_in(epochs, sum(source.samples for source in counted))
        if progress := sum(source.progress for source in counted):
            # What weights have repeated of one source is not taken from one that is new.
            left = max(left - progress, sum(each.left_of(epochs) for each in counted if not each.progress))
        return self.first_sample + left

    @property
    def files(self) -> dict[str, list[FileStamp]]:
        """All that must not change, by the name of each source."""
        return {source.name: source.files for source in self.sources} | self.other_files


def samples_in(epochs: float, samples_per_epoch: int) -> int:
    """How many samples so many epochs come to, rounded up."""
    return max(1, ceil(round(epochs * samples_per_epoch, 6)))  # 1.1 x 100 is a hair above 110
