"""Rank 0's work on RETRO's data: it checks the sources, then splits and blends them."""

from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from kubetron.recipe.data import SplitName
from kubetron.recipe.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.blend import PATTERN_VERSION, Blend
from kubetron_trainer.data.blend_file import Entry, way_out
from kubetron_trainer.data.retro.chunks import Corpus
from kubetron_trainer.data.retro.epochs import RetroEpochs
from kubetron_trainer.data.retro.sources import open_source, shared_vocabulary
from kubetron_trainer.data.samples import Splits, bad_data

USUAL_EMPTY_SHARE = 0.05


def retro_splits(
    recipe: Recipe, entries: dict[SplitName, list[Entry]], batches: dict[SplitName, int], cache: Path
) -> Splits:
    by_source = {entry.source: entry for listed in entries.values() for entry in listed}
    opened = {source: open_source(entry, recipe) for source, entry in by_source.items()}
    vocabulary = shared_vocabulary(opened.values(), recipe)
    blends, orders, warnings = {}, {}, []
    for split, listed in entries.items():
        streams = [
            _stream(recipe, split, index, entry, opened[entry.source].corpus, cache)
            for index, entry in enumerate(listed)
        ]
        pairs = list(zip(listed, streams, strict=True))
        weights = [entry.source.weight or stream.samples_per_epoch for entry, stream in pairs]
        blends[split], orders[split] = Blend(streams, weights, cache), _order(streams, weights)
        blends[split].build_indices((batches[split] + 1) * recipe.training.global_batch_size)  # one ahead
        warnings += _scarcity(split, pairs)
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


def _stream(
    recipe: Recipe, split: SplitName, index: int, entry: Entry, corpus: Corpus, cache: Path
) -> RetroEpochs:
    retro, shares, is_divided = recipe.model.retro, recipe.data.split, entry.shares != (0, 1)
    retrievable = corpus.database.count
    if is_divided and corpus.retrieves_itself:  # so that no held-out text is seen in training, as a neighbor
        retrievable = corpus.database.first_chunk(corpus.text.cut(shares[0] / sum(shares)))
    stream = RetroEpochs(
        corpus,
        range(*map(corpus.text.cut, entry.shares)),
        retrievable,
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


def _scarcity(split: SplitName, pairs: list[tuple[Entry, RetroEpochs]]) -> Iterator[str]:
    """Of the worst source only."""
    share, path = max((stream.share_of_empty_places(), entry.source.path) for entry, stream in pairs)
    if share > USUAL_EMPTY_SHARE:
        yield (
            f"about {share:.0%} of the neighbors of the {split} chunks of {path} are missing, held out or "
            "from their own document, and are masked; index the text with data.split as its --split, "
            "or with more --neighbors"
        )
