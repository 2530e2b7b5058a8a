"""Carries what a checkpoint knows of each source over to the sources that a recipe has now.

A source is known by its content, so it keeps its seed, its split and its place when it is moved, or listed
elsewhere in the blend. One with other content is a new source, under whatever name.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from kubetron_trainer.data.tracking.held_out import SplitText
from kubetron_trainer.storage.checkpoint_store import MARKER, CommittedCheckpoint
from kubetron_trainer.storage.data_state import DataState, FileStamp, SampleCut, SourcePlace, TrainedSource

COPIED_AFTER_SECONDS = 60


class SourceIdentity(NamedTuple):
    """The fields of a `TrainedSource` that say what it is."""

    name: str
    kind: str
    files: list[FileStamp]
    texts: int
    digest: str

    def as_text(self, name: str, share: float) -> SplitText:
        return SplitText(name, self.kind, self.files[: self.texts], self.digest, share)


def match_sources(identities: list[SourceIdentity], known: list[TrainedSource]) -> list[int | None]:
    """For each source, the number of a known one with the same files or the same tokens, if any."""

    def marks(source: SourceIdentity | TrainedSource) -> list[object]:
        content = tuple(each.digest for each in source.files[: source.texts])
        return [(source.kind, source.name, content), (source.kind, content), source.digest]

    waiting: dict[object, deque[int]] = defaultdict(deque)
    for number, source in enumerate(known):
        for mark in marks(source):
            waiting[mark].append(number)
    found: list[int | None] = [None] * len(identities)
    taken: set[int] = set()
    for turn in zip(*map(marks, identities), strict=True):  # the surest mark first
        for at, mark in enumerate(turn):
            while found[at] is None and waiting[mark]:
                if (number := waiting[mark].popleft()) not in taken:
                    found[at] = number
                    taken.add(number)
    return found


def carried_over(
    sources: list[TrainedSource], numbers: list[int | None], known: list[TrainedSource]
) -> tuple[list[TrainedSource], list[TrainedSource]]:
    """The sources with the places of the known ones that they match, and the known ones that none matches."""
    placed = [
        source
        if at is None
        else source.model_copy(update={"place": _place_under(source.cut, source.digest, known[at])})
        for source, at in zip(sources, numbers, strict=True)
    ]
    matched = set(numbers)
    return placed, [source for at, source in enumerate(known) if at not in matched]


def _place_under(cut: SampleCut, digest: str, known: TrainedSource) -> SourcePlace:
    """A source's place, now that it has that cut and tokens of that digest."""
    place = known.place
    if not (place.samples or place.earlier):  # which SFT data never has between arrangements
        return place
    if digest != known.digest:  # tokenized otherwise, so that only the count can be kept
        read = known.samples - known.rest + place.samples
        return SourcePlace(epoch=place.epoch, samples=read * known.cut.length // cut.length)
    if cut == known.cut:
        return place
    return SourcePlace(epoch=place.epoch, earlier=[*place.earlier, (known.cut, place.samples)])


def trained_texts(state: DataState) -> Iterator[SplitText]:
    """All that the steps so far may have seen."""
    for source in (*state.sources, *state.former):
        texts = source.files[: source.texts]
        yield SplitText(source.name, source.kind, texts, source.digest, source.reach, is_past=True)


def written_after(checkpoint: CommittedCheckpoint | None) -> int | None:
    """The time after which a file is newer than a checkpoint. None if that was copied, as its data may be."""
    if checkpoint is None:
        return None
    time = (checkpoint.path / MARKER).stat().st_mtime_ns
    return time if abs(time / 1e9 - checkpoint.marker.time.timestamp()) < COPIED_AFTER_SECONDS else None


def without_newer_content(state: DataState, time: int) -> DataState:
    """A state that was derived from the files as they are now, with no content for those written since."""

    def doubted(source: TrainedSource) -> TrainedSource:
        files = [
            each._replace(time=0, digest="unknown") if each.time > time else each for each in source.files
        ]
        return source if files == source.files else source.model_copy(update={"files": files, "digest": ""})

    return state.model_copy(update={"sources": list(map(doubted, state.sources))})
