"""Arranges a recipe's sources for a run that may have trained on some of them already.

Without an edit, a run gets the arrangement that its checkpoint records. After one, it gets a new arrangement,
in which each source starts from its own place.
"""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self, cast

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Evaluation
from kubetron_trainer import hub, seeds
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import Blend, BlendPattern
from kubetron_trainer.data.parts.digests import READING_THREADS
from kubetron_trainer.data.parts.tokens import TokenCache
from kubetron_trainer.data.readers.remote import RemoteFiles, naming
from kubetron_trainer.data.sources import (
    SourceEntry,
    SplitEntries,
    entries_by_split,
    open_source,
)
from kubetron_trainer.data.tracking import files, held_out, matching
from kubetron_trainer.data.tracking.files import TrackedFiles
from kubetron_trainer.data.tracking.matching import SourceIdentity
from kubetron_trainer.data.tracking.places import CutDataset, ResumedDataset, UnreadSamples
from kubetron_trainer.data.types import EpochDataset
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.data_state import DataState, FileStamp, SampleCut, SourcePlace, TrainedSource
from kubetron_trainer.storage.train_state import TrainState


class Arrangement[D: EpochDataset](NamedTuple):
    """The dataset of each source in each split, and those of training as one."""

    datasets: dict[SplitName, list[D]]
    train: EpochDataset
    """From the state's first sample on."""
    order: str
    state: DataState


class SourceArranger[D: EpochDataset](ABC):
    """The part of a `SplitBuilder` that knows the run's past. `D` is the dataset of one source in one split.

    Its constructor refuses files that have changed, before a subclass spends hours on tokenizing them.
    """

    def __init__(
        self, ctx: WorkerContext, entries: SplitEntries, index_cache: Path, remote: RemoteFiles
    ) -> None:
        self.ctx, self.recipe, self.index_cache = ctx, ctx.recipe, index_cache
        self.entries = self._listed = entries
        named = {entry.name(self.recipe): entry for entry in self.all_entries}
        with ThreadPoolExecutor(READING_THREADS) as threads:  # each may wait for a store
            self._paths = dict(zip(named, threads.map(self._files_of, named.values()), strict=True))
        self._name_of = remote.name_of
        # A download's stamp has its URL, and the stage of an edit may replace the file.
        mapped = (str(path) for some in self._paths.values() if some.is_mapped for path in some.paths)
        self._places = {remote.name_of(Path(path)): path for path in mapped}
        self.stamps = _checked_stamps(ctx, self._paths | _other_files(self.recipe, remote), remote)

    @abstractmethod
    def for_context(self, ctx: WorkerContext) -> Self:
        """One of the same format, for another recipe."""

    @abstractmethod
    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> D:
        """The dataset of one source in one split. It refuses a source that is too small for a sample."""

    @abstractmethod
    def order_inputs(self, split: SplitName, datasets: list[D]) -> tuple[object, ...]:
        """All that decides which sample an index of the split means, in a run with no edit.

        Checkpoints record a digest of its `repr`, so the same data must give the same one in every release.
        """

    @abstractmethod
    def digest_of(self, entry: SourceEntry) -> str:
        """A digest of a source's tokens."""

    @staticmethod
    def mapped_files(entry: SourceEntry) -> list[Path]:
        """The files of a source that training reads where they lie, with that of the tokens first."""
        return []

    def kind_of(self, entry: SourceEntry) -> str:
        """How a source's files are read. Read in another way, they have other places and other splits."""
        data = self.recipe.data
        return f"{data.format} {data.text_field}" if data.traits.is_text else data.format

    def divide(self, entries: SplitEntries) -> None:
        """Takes the entries with the shares that the run gives each split."""
        self.entries = entries

    def shares_of(self, entry: SourceEntry, dataset: D) -> tuple[float, float]:
        """Where in its source a dataset starts and ends."""
        return entry.shares

    def folder_of(self, entry: SourceEntry) -> str:
        """Where `advanced` will find a source's tokens, if it needs them."""
        return ""

    def advanced(self, before: DataState, samples: int) -> list[TrainedSource]:
        """The sources of an arrangement, with their places once so many of its samples have been read."""
        if before.is_pooled or not before.sources:
            return before.sources
        read = BlendPattern([each.count for each in before.sources], self.index_cache).read_in(samples)
        return [source.after(count) for source, count in zip(before.sources, read, strict=True)]

    def unread(self, entry: SourceEntry, dataset: D, source: TrainedSource) -> EpochDataset | None:
        """What is left of a source's epoch, if its place is more than a number of samples."""

        def under(cut: SampleCut) -> tuple[CutDataset, SampleCut]:
            then = self.dataset("train", entry._replace(shares=(0, cut.share)), source.seed)
            return cast(CutDataset, then).with_length(cut.length), cut

        if not source.place.earlier:
            return None
        cuts = [*(under(cut) for cut, _ in source.place.earlier), (cast(CutDataset, dataset), source.cut)]
        return UnreadSamples(cuts, source.place, source.digest, self.index_cache)

    def blend(self, split: SplitName, datasets: list[D]) -> EpochDataset:
        """The split's datasets as one, each from its start."""
        return self._blend(split, datasets, BlendPattern.of(self.weights(split, datasets), self.index_cache))

    def watched(self, entries: list[SourceEntry], dataset: EpochDataset) -> EpochDataset:
        """The dataset of those sources, which stops the run if a file that it maps changes."""
        names = [entry.name(self.recipe) for entry in entries]
        stamps = [
            each._replace(path=self._places[each.path])
            for name in names
            if self._paths[name].is_mapped
            for each in self.stamps[name]
        ]
        return files.WatchedDataset(dataset, stamps) if stamps else dataset

    def weights(self, split: SplitName, datasets: list[D]) -> list[float]:
        """The weight of each source. With none given, sources count by their size."""
        pairs = zip(self.entries[split], datasets, strict=True)
        return [entry.source.weight or dataset.samples_per_epoch for entry, dataset in pairs]

    @property
    def has_weights(self) -> bool:
        """Whether the recipe says how much training takes of each source."""
        return len(entries := self.entries["train"]) > 1 and any(entry.source.weight for entry in entries)

    @property
    def all_entries(self) -> list[SourceEntry]:
        """Those of every split. A source that `data.split` divides is in each."""
        return [entry for listed in self.entries.values() for entry in listed]

    def order_of(self, split: SplitName, datasets: list[D]) -> str:
        return sha256(repr(self.order_inputs(split, datasets)).encode()).hexdigest()[:16]

    @classmethod
    def check_files(cls, ctx: WorkerContext) -> bool:
        """Refuses changed files in a run that makes no step, which can do without those that are gone.

        Returns False if the checkpoint has no record of them, and only their tokens can tell.
        """
        remote, listed = RemoteFiles.of_run(ctx.run_dir, ctx.recipe), {}
        with hub.waiting(0), suppress(TrainingError):
            listed = _other_files(ctx.recipe, remote)
            splits = entries_by_split(ctx.recipe.data, remote).values()
            for name, entry in {each.name(ctx.recipe): each for some in splits for each in some}.items():
                with suppress(TrainingError):
                    listed[name] = cls._files_of(entry)
        if before := ctx.done.data:
            _checked_stamps(ctx, {name: listed[name] for name in before.files if name in listed}, remote)
            return True
        return not ((time := _saved_at(ctx)) and files.has_newer(listed.values(), time))

    def arrange(self) -> Arrangement[D]:
        """The sources as the run goes on with them. It refuses to hold out what has been trained on."""
        done = self.ctx.done
        before, order = (done.data, done.data_order) if done.data else self._derived_state()
        datasets, sources, numbers = self._match(before, list(self._listed))
        self._ensure_held_out(datasets, before)
        is_same = self.order_of("train", datasets["train"]) == order
        is_same &= numbers == list(range(len(before.sources))) and before.epochs == self._aligned(sources)
        if not is_same:
            known = [*self.advanced(before, done.samples - before.first_sample), *before.former]
            sources, former = matching.carried_over(sources, numbers, known)
            before = DataState(first_sample=done.samples, first_token=done.trained_tokens, former=former)
        return self._arrangement(datasets, sources, before)

    def as_released(self) -> Arrangement[D]:
        """The sources as release 0.1.0 had them: it held back the share of every split, read or not."""
        datasets, sources, _ = self._match(DataState(), list(SPLITS))
        return self._arrangement(datasets, sources, DataState())

    @classmethod
    def _files_of(cls, entry: SourceEntry) -> TrackedFiles:
        if mapped := cls.mapped_files(entry):
            return TrackedFiles(mapped, is_mapped=True)
        return TrackedFiles(open_source(entry).files if entry.source.path else [], is_mapped=False)

    def _identity(self, entry: SourceEntry) -> SourceIdentity:
        name = entry.name(self.recipe)
        texts = 1 if self._paths[name].is_mapped else len(self.stamps[name])
        return SourceIdentity(name, self.kind_of(entry), self.stamps[name], texts, self.digest_of(entry))

    def _match(
        self, before: DataState, read: list[SplitName]
    ) -> tuple[dict[SplitName, list[D]], list[TrainedSource], list[int | None]]:
        """Each split's datasets, the records of training's, and their numbers among those of `before`."""
        training, known = self.recipe.training, [*before.sources, *before.former]
        identities = list(map(self._identity, self._listed["train"]))
        numbers = matching.match_sources(identities, known)
        matched = [None if number is None else known[number] for number in numbers]
        self._recheck_files(identities, matched, before)
        self.divide(held_out.divided(self._listed, read, matched))

        def seed_of(split: SplitName, at: int) -> int:
            old = matched[at] if split == "train" else None
            return old.seed if old else seeds.derive(training.seed, split, at)

        datasets = {
            split: [self.dataset(split, entry, seed_of(split, at)) for at, entry in enumerate(entries)]
            for split, entries in self.entries.items()
        }
        sources, length, packs = [], training.sequence_length, self.recipe.data.packing
        for at, (entry, old) in enumerate(zip(self.entries["train"], matched, strict=True)):
            _, share = self.shares_of(entry, datasets["train"][at])
            source = TrainedSource(
                **identities[at]._asdict(),
                asked=self._listed["train"][at].split,
                split=entry.split,
                reach=max(share, old.reach if old else 0),
                seed=seed_of("train", at),
                cut=SampleCut(length=length, share=share, seed=training.seed, is_packed=packs),
                place=old.place if old else SourcePlace(),
                folder=self.folder_of(entry),
            )
            sources.append(source)
        return datasets, sources, numbers

    def _arrangement(
        self, datasets: dict[SplitName, list[D]], sources: list[TrainedSource], start: DataState
    ) -> Arrangement[D]:
        """Blends the sources, each from its place. `start` says at which sample of the run that is."""
        epochs = self._aligned(sources)
        if any(source.has_begun for source in sources):
            train, sources = self._resumed_blend(datasets["train"], sources, epochs)
        else:
            train = self.blend("train", datasets["train"])
            parts = train.datasets if isinstance(train, Blend) else [train] * len(sources)
            sizes = (part.samples_per_epoch for part in parts)
            sources = [source.with_sizes(size, size) for source, size in zip(sources, sizes, strict=True)]
        if isinstance(train, Blend):
            counts = zip(sources, train.pattern.counts, strict=True)
            sources = [source.model_copy(update={"count": count}) for source, count in counts]
        names = {source.name for source in sources}
        fields = {
            "revision": self.recipe.data.revision,
            "epochs": epochs,
            "is_pooled": not isinstance(train, Blend),
            "sources": sources,
            "other_files": {name: stamps for name, stamps in self.stamps.items() if name not in names},
        }
        order = self.order_of("train", datasets["train"])
        return Arrangement(datasets, train, order, start.model_copy(update=fields))

    def _resumed_blend(
        self, datasets: list[D], sources: list[TrainedSource], epochs: float
    ) -> tuple[EpochDataset, list[TrainedSource]]:
        resumed, sized = [], []
        for entry, dataset, source in zip(self.entries["train"], datasets, sources, strict=True):
            resumed.append(each := ResumedDataset(dataset, source.place, self.unread(entry, dataset, source)))
            sized.append(source.with_sizes(each.samples_per_epoch, each.rest))
        left = [source.left_of(epochs) for source in sized] if epochs else []
        if self.has_weights:
            pattern = BlendPattern.of(self.weights("train", datasets), self.index_cache)
        else:
            sizes = left if any(left) else [source.samples for source in sized]
            pattern = BlendPattern.of_samples(sizes, self.index_cache)
        return self._blend("train", resumed, pattern), sized

    def _blend(
        self, split: SplitName, datasets: list[D] | list[ResumedDataset], pattern: BlendPattern
    ) -> Blend:
        entries = self.entries[split]
        return Blend([self.watched([entry], datasets[at]) for at, entry in enumerate(entries)], pattern)

    def _aligned(self, sources: list[TrainedSource]) -> float:
        """The epochs that the blend brings every source to, however far each had come before an edit."""
        is_uneven = any(source.has_begun for source in sources)
        return self.recipe.training.epochs if is_uneven and not self.has_weights else 0

    def _recheck_files(
        self, now: list[SourceIdentity], known: list[TrainedSource | None], before: DataState
    ) -> None:
        """Reads the files of a source that has other tokens: an edit can keep a file's size and time."""
        doubted = {
            new.name: self._paths[new.name]
            for new, old in zip(now, known, strict=True)
            if old and old.files == new.files and old.digest != new.digest
        }
        stamps = files.stamp_files(doubted, before, self._name_of, cache=None)
        files.ensure_unchanged(before, stamps, self.ctx.done.step, "give it a new time, as with `touch`")

    def _ensure_held_out(self, datasets: dict[SplitName, list[D]], before: DataState) -> None:
        trained, held = [], []
        for split, some in datasets.items():
            for entry, dataset in zip(self.entries[split], some, strict=True):
                identity, (start, end) = self._identity(entry), self.shares_of(entry, dataset)
                if split == "train":
                    trained.append(identity.as_text(entry.field, end))
                else:
                    held.append((split, entry, identity.as_text(entry.field, start)))
        held_out.ensure_held_out([*trained, *matching.trained_texts(before)], held)

    def _derived_state(self) -> tuple[DataState, str]:
        """What a checkpoint of release 0.1.0 would have recorded, with the digest of its order."""
        done, data = self.ctx.done, self.recipe.data
        if not done.samples or (trained := Recipe.model_validate(done.recipe)).data.format != data.format:
            return DataState(), ""
        found = self.as_released()
        if found.order != done.data_order:
            then = {
                "data": trained.data.model_copy(update={"tokenizer": data.tokenizer}),
                "training": trained.training,
                "megatron": trained.megatron,
                "evaluation": Evaluation(),
            }
            ctx = replace(self.ctx, recipe=self.recipe.model_copy(update=then), done=TrainState())
            with suppress(TrainingError):  # its files are gone, so all that is known is the number of samples
                found = self.for_context(ctx).as_released()
        state = found.state.model_copy(update={"revision": None})
        if found.order != done.data_order and (time := _saved_at(self.ctx)):  # or its tokens are only mended
            state = matching.without_newer_content(state, time)
            if not data.revision:
                files.ensure_unchanged(state, self.stamps, done.step)
        return state, found.order


def _other_files(recipe: Recipe, remote: RemoteFiles) -> dict[str, TrackedFiles]:
    """The files beside the sources that decide what is trained on, each by a name of its own."""
    names = filter(None, (recipe.data.blend_file, recipe.data.chat_template))
    with naming("data"):
        paths = {name: Path(remote.file(name)) for name in names}
    return {name: TrackedFiles([path], is_mapped=False) for name, path in paths.items() if path.is_file()}


def _checked_stamps(
    ctx: WorkerContext, listed: dict[str, TrackedFiles], remote: RemoteFiles
) -> dict[str, list[FileStamp]]:
    before = ctx.done.data or DataState()
    stamps = files.stamp_files(listed, before, remote.name_of, TokenCache.of(ctx))
    if (ctx.recipe.data.revision or 0) <= (before.revision or 0):
        files.ensure_unchanged(before, stamps, ctx.done.step)
    return stamps


def _saved_at(ctx: WorkerContext) -> int | None:
    return matching.written_after(ctx.run_dir.checkpoints.at_step(ctx.done.step))
