"""How `data.split` divides a source, and the check that a run evaluates on nothing that it has trained on.

Files are compared by their content, so a link or a copy is the file itself, under any name or compression.
Training always has the start of a source, so one share says what it may have seen.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.parts.digests import EMPTY_DIGEST
from kubetron_trainer.data.sources import SourceEntry, SplitEntries, disable_hint
from kubetron_trainer.data.tracking.files import first_few
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.data_state import FileStamp, SplitWeights, TrainedSource

ROUNDING = 1e-12  # of a share


class SplitText(NamedTuple):
    """What a split has of a source."""

    name: str
    """For a message."""
    kind: str
    texts: list[FileStamp]
    digest: str
    """Of the tokens."""
    share: float
    """Where training ends, or where what is held out begins."""
    is_past: bool = False
    """Whether it is a checkpoint's record of earlier steps."""

    @property
    def content(self) -> tuple[str, ...]:
        return tuple(each.digest for each in self.texts)


def divided(
    listed: SplitEntries, read: Collection[SplitName], known: list[TrainedSource | None]
) -> SplitEntries:
    """The entries with the shares that they are read by. `known` has a record for each of training's."""
    if (asked := listed["train"][0].split) is None:
        return listed
    found: SplitEntries = {name: [] for name in listed}
    for entry, old in zip(listed["train"], known, strict=True):
        split = _split_in_effect(asked, read, old)
        is_kept = old and old.split and old.asked == asked and old.split[0] == split[0]
        for name, entries in found.items():
            entries.append(
                entry.divided(name, split)._replace(trained_share=old.cut.share if old and is_kept else None)
            )
    return found


def _split_in_effect(
    asked: SplitWeights, read: Collection[SplitName], known: TrainedSource | None
) -> SplitWeights:
    """Training has the share of a split that is not read. Once it has begun, its part stays as it is."""
    wanted = [weight if name in read else 0 for name, weight in zip(SPLITS, asked, strict=True)][1:]
    # If nothing was held back, nothing can be: `ensure_held_out` then refuses an evaluation.
    if not (known and known.split and known.asked == asked and sum(known.split[1:])):
        return asked[0] + (sum(asked[1:]) - sum(wanted)), *wanted
    train, *held = known.split
    if all(has or not wants for has, wants in zip(held, wanted, strict=True)):
        return known.split
    return train, *(sum(held) * weight / sum(wanted) for weight in wanted)


def ensure_held_out(
    trained: Iterable[SplitText], held: Iterable[tuple[SplitName, SourceEntry, SplitText]]
) -> None:
    """Refuses held-out data that training has, or has had."""
    by_mark: dict[str, list[SplitText]] = {}
    for part in trained:
        for mark in _marks(part):
            by_mark.setdefault(mark, []).append(part)
    for split, entry, part in held:
        if not entry.is_whole:
            _ensure_no_file_twice(split, part)
        others = {
            id(other): (other, file) for mark, file in _marks(part).items() for other in by_mark.get(mark, [])
        }
        for other, file in others.values():
            # data.split cuts the same text at the same place, but not a folder and a file in it.
            is_same = other.digest == part.digest or (other.kind, other.content) == (part.kind, part.content)
            if not is_same or other.share > part.share + ROUNDING:
                raise _leak(split, entry, file, other)


def _marks(part: SplitText) -> dict[str, str]:
    """What another source shares with this one if their text overlaps, each with a file to name.

    A path counts too: a file that was edited may still have any of its earlier text, in any place.
    """
    texts = [each for each in part.texts if each.digest != EMPTY_DIGEST]
    tokens = {f"tokens {part.digest}": texts[0].path if texts else "its text"}
    return tokens | {
        mark: each.path for each in texts for mark in (f"content {each.digest}", f"path {each.path}")
    }


def _ensure_no_file_twice(split: SplitName, part: SplitText) -> None:
    first: dict[str, str] = {}
    copies = [
        f"{each.path} is a copy of {first[each.digest]}"
        for each in part.texts
        if each.digest != EMPTY_DIGEST and first.setdefault(each.digest, each.path) != each.path
    ]
    if copies:
        raise bad_data(
            f"{part.name}: {first_few(copies)}, so data.split may give the same text to training and to "
            f"{split}; remove the copies, or list the sources in data.train and other text in "
            f"data.{split}{disable_hint(split)}"
        )


def _leak(split: SplitName, entry: SourceEntry, file: str, other: SplitText) -> TrainingError:
    if other.is_past:
        why = ", since nothing of it was held back" if other.share == 1 else ""
        return bad_data(
            f"{entry.field}: the run has trained on text of {file} that may now be {split} data{why}; the "
            f"{split} loss would be too low, so undo the edit, or list the sources in data.train and other "
            f"text in data.{split}{disable_hint(split)}"
        )
    return bad_data(
        f"{entry.field}: {file} is {split} data, and {other.name} trains on it or on a copy, "
        f"so the {split} loss would be too low; keep it in only one of them"
    )
