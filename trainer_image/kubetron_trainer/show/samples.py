"""A sample's tensors as text, in stretches that are learned or not.

A decoder predicts each token from those before it, so its text runs from the first token to the last label,
and a token is learned if the loss counts its prediction. BERT predicts what stood in a token's own place.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders

from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.types import Sample

type Decode = Callable[[list[int]], str]

# These types are built for encoding alone.
_DECODERS = {"gpt2": decoders.ByteLevel(), "wordpiece": decoders.WordPiece(cleanup=False)}


class Stretch(NamedTuple):
    """The text of neighboring tokens that are all learned, or all not."""

    text: str
    is_learned: bool
    original: str | None = None
    """For BERT, what is to be predicted in the place of `text`."""


@dataclass(frozen=True)
class ShownSample:
    """A sample as text, beside the tensors that the model gets."""

    number: int
    tensors: dict[str, Any]
    """As lists."""
    parts: list[list[Stretch]]
    """Its packed examples, or the documents that `documentMask` or RETRO's padding keeps apart."""
    neighbors: list[list[str]]
    """For RETRO, those of each chunk."""

    @property
    def text(self) -> str:
        return "".join(stretch.text for part in self.parts for stretch in part)

    @property
    def learned(self) -> list[str]:
        return [each.original or each.text for part in self.parts for each in part if each.is_learned]


def show_sample(number: int, sample: Sample, decode: Decode) -> ShownSample:
    tensors = {name: values.tolist() for name, values in sample.items()}
    if "is_text" in tensors:
        parts = [list(_masked_stretches(tensors, decode))]
    else:
        parts = [list(_stretches(*part, decode)) for part in _decoder_parts(tensors)]
    chunks = zip(sample.get("neighbors", ()), sample.get("neighbor_mask", ()), strict=True)
    neighbors = [
        [decode(ids[is_real].tolist()) for ids, is_real in zip(*chunk, strict=True) if is_real.any()]
        for chunk in chunks
    ]
    return ShownSample(number, tensors, parts, neighbors)


def as_ids(ids: list[int]) -> str:
    """For tokens that have no spelling."""
    return "".join(f"{each} " for each in ids)


def decoder_of(tokenizer: TextTokenizer, kind: str) -> Decode:
    """Spells every token, special ones too. Part of a character is U+FFFD, and an unknown token `<id N>`."""
    backend = tokenizer.backend
    if backend and kind in _DECODERS:
        backend = Tokenizer.from_str(backend.to_str())
        backend.decoder = _DECODERS[kind]

    def is_known(token: int) -> bool:
        return backend.id_to_token(token) is not None if backend else token < tokenizer.end_of_sequence

    def spell(ids: list[int]) -> str:
        if not is_known(ids[0]):
            return "".join("<eos>" if each == tokenizer.end_of_sequence else f"<id {each}>" for each in ids)
        if backend is None:
            return bytes(ids).decode(errors="replace")
        return str(backend.decode(ids, skip_special_tokens=False))

    return lambda ids: "".join(spell(list(some)) for _, some in groupby(ids, is_known))


def _decoder_parts(tensors: dict[str, Any]) -> Iterator[tuple[list[int], list[bool]]]:
    """The tokens of each part, and which of them are learned."""
    tokens, labels, mask = tensors["tokens"], tensors["labels"], list(map(bool, tensors["loss_mask"]))
    if "lengths" in tensors:
        spans = list(pairwise(accumulate(tensors["lengths"], initial=0)))
    elif "neighbors" in tensors:  # where a document ends, the rest of its chunk is padding
        spans = [(start, end) for start, end in _runs(mask) if mask[start]]
    else:
        spans = [(0, len(tokens))]
    for start, end in spans:
        ids, learned = [tokens[start], *labels[start:end]], [False, *mask[start:end]]
        starts = [at for at, place in enumerate(tensors.get("position_ids", ())) if at and not place]
        for first, stop in pairwise([0, *starts, len(ids)]):
            yield ids[first:stop], learned[first:stop]


def _stretches(ids: list[int], learned: list[bool], decode: Decode) -> Iterator[Stretch]:
    """A token's spelling may depend on those around it, so each stretch is decoded between its neighbors.

    A character that is split between two stretches goes to the second.
    """
    runs = _runs(learned)
    for at, (start, end) in enumerate(runs):
        first, stop = runs[max(0, at - 1)][0], runs[min(at + 1, len(runs) - 1)][1]
        text = decode(ids[first:stop])
        before, through = (commonprefix([decode(ids[first:edge]), text]) for edge in (start, end))  # noqa: RUF071
        yield Stretch(through[len(before) :], learned[start])


def _masked_stretches(tensors: dict[str, Any], decode: Decode) -> Iterator[Stretch]:
    length = sum(tensors["is_text"])
    mask = list(map(bool, tensors["loss_mask"][:length]))
    stretches = _stretches(tensors["tokens"][:length], mask, decode)
    for (start, end), stretch in zip(_runs(mask), stretches, strict=True):
        original = decode(tensors["labels"][start:end]).strip() if stretch.is_learned else None
        yield stretch._replace(original=original)


def _runs(flags: list[bool]) -> list[tuple[int, int]]:
    """Where each run of equal values starts and ends."""
    return list(pairwise(accumulate((len(list(run)) for _, run in groupby(flags)), initial=0)))
