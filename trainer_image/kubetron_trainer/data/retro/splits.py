"""Rank 0's work on RETRO's data: it checks the sources, then splits and blends them."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from kubetron.recipe.schema.data import SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.blend import PATTERN_VERSION, Blend
from kubetron_trainer.data.blend_file import Entry, way_out
from kubetron_trainer.data.retro.chunks import Corpus
from kubetron_trainer.data.retro.epochs import RetroEpochs
from kubetron_trainer.data.retro.sources import Opened, open_source, shared_vocabulary
from kubetron_trainer.data.samples import Splits, bad_data

USUAL_EMPTY_SHARE, USUAL_COPIED_SHARE = 0.05, 0.1
SURVEYED_SOURCES = 32


def retro_splits(
    recipe: Recipe, entries: dict[SplitName, list[Entry]], batches: dict[SplitName, int], cache: Path
) -> Splits:
    by_source = {entry.source: entry for listed in entries.values() for entry in listed}
    opened = {source: open_source(entry, recipe) for source, entry in by_source.items()}
    vocabulary = shared_vocabulary(opened.values(), recipe)
    held_out = _held_out(recipe, opened.values())
    blends, orders = {}, {}
    warnings: list[str] = []
    for split, listed in entries.items():
        streams = [
            _stream(recipe, split, index, entry, opened[entry.source].corpus, held_out, cache)
            for index, entry in enumerate(listed)
        ]
        pairs = list(zip(listed, streams, strict=True))
        weights = [entry.source.weight or stream.samples_per_epoch for entry, stream in pairs]
        blends[split], orders[split] = Blend(streams, weights, cache), _order(streams, weights)
        blends[split].build_indices((batches[split] + 1) * recipe.training.global_batch_size)  # one ahead
        warnings += _warnings(split, pairs)
    return Splits(
        blends["train"],
        blends.get("validation"),
        orders["train"],
        blends.get("test"),
        validation_order=orders.get("validation", ""),
        vocabulary=vocabulary,
        warnings=tuple(warnings),
        samples_per_epoch=blends["train"].samples_per_epoch,
    )


def _held_out(recipe: Recipe, sources: Iterable[Opened]) -> dict[tuple[str, str], int]:
    """The first held-out chunk of each database. No source may retrieve it, or training would see it."""
    share = recipe.data.split[0] / sum(recipe.data.split)
    return {
        corpus.database.digests: corpus.database.first_chunk(corpus.text.cut(share))
        for entry, corpus, _ in sources
        if corpus.retrieves_itself and entry.shares != (0, 1)
    }


def _stream(
    recipe: Recipe,
    split: SplitName,
    index: int,
    entry: Entry,
    corpus: Corpus,
    held_out: dict[tuple[str, str], int],
    cache: Path,
) -> RetroEpochs:
    retro, is_divided = recipe.model.retro, entry.shares != (0, 1)
    stream = RetroEpochs(
        corpus,
        range(*map(corpus.text.cut, entry.shares)),
        held_out.get(corpus.database.digests, corpus.database.count),
        retro,
        recipe.training.sequence_length // retro.chunk_size,
        recipe.model.vocab_size,
        cache,
        seeds.derive(recipe.training.seed, split, index),
    )
    if not stream.samples_per_epoch:
        giver, share = ("data.split", " or raise that share") if is_divided else ("its list", "")
        raise bad_data(
            f"{giver} gives {split} {len(stream.documents)} of the {corpus.text.documents:,} documents of "
            f"{entry.field} ({entry.source.path}), with {stream.chunks} chunks, and one sample needs "
            f"{stream.chunks_per_sample}; add text{share}{way_out(split)}"
        )
    return stream


def _order(streams: list[RetroEpochs], weights: list[float]) -> str:
    mix = [
        (each.corpus.digests, each.documents, each.retrievable, each.chunks_per_sample, each.seed)
        for each in streams
    ]
    return sha256(repr((mix, weights, PATTERN_VERSION)).encode()).hexdigest()[:16]


def _warnings(split: SplitName, pairs: list[tuple[Entry, RetroEpochs]]) -> Iterator[str]:
    """Each is of the worst source only."""
    some = pairs[:: -(-len(pairs) // SURVEYED_SOURCES)]
    share, path = max((stream.share_of_empty_places(), entry.source.path) for entry, stream in some)
    if share > USUAL_EMPTY_SHARE:
        yield (
            f"about {share:.0%} of the neighbors of the {split} chunks of {path} are missing, held out or "
            "from their own document, and are masked; index the text with data.split as its --split, "
            "or with more --neighbors"
        )
    share, path = max((stream.share_of_copies(), entry.source.path) for entry, stream in some)
    if share > USUAL_COPIED_SHARE:
        yield (
            f"about {share:.0%} of the {split} chunks of {path} retrieve a copy of themselves and of what "
            f"follows, so the {split} loss will be too low; remove duplicate documents, and keep a chunk's "
            "own document out of NeMo's map"
        )
