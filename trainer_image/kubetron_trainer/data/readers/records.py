"""What the reader gives: passages of text for pretraining, and records for SFT."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.errors import TrainingError

PASSAGE_CHARACTERS = 1 << 19
LONGEST_TEXT = 1 << 22  # that is tokenized whole: a tokenizer takes some hundred bytes for each character
TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


class Passage(NamedTuple):
    """A document's text, or a piece of a long one."""

    text: str
    ends_document: bool = True


class DataRecord(NamedTuple):
    """A JSON object or a table's row, with its place in its file."""

    place: str
    fields: dict[str, Any]

    def get[T](self, key: str, kind: type[T]) -> T:
        """The value under `key`, which must be there and of that type."""
        if key not in self.fields:
            raise self.error(lacks(key, self.fields), "repair it, or check data.format")
        value = self.fields[key]
        if not isinstance(value, kind):
            raise self.error(f"{key!r} is {excerpt(value)}, not {TYPE_NAMES[kind]}")
        if isinstance(value, str) and has_surrogate(value):
            raise self.error(f"{key!r} holds half of a surrogate pair")
        return value

    def each(self, key: str) -> Iterator["DataRecord"]:
        """The objects in the list under `key`."""
        items = self.get(key, list)
        return (as_record(item, f"{self.place}, {key}[{index}]") for index, item in enumerate(items))

    def error(self, what: str, fix: str = "repair the record") -> TrainingError:
        return bad_data(f"{self.place}: {what}; {fix}")


def as_record(value: object, place: str) -> DataRecord:
    if not isinstance(value, dict):
        raise bad_data(f"{place}: {excerpt(value)} is not an object; write each record as one, with keys")
    return DataRecord(place, value)


def lacks(key: str, keys: Iterable[str]) -> str:
    """The words for a record without `key`."""
    return f"the record has no {key!r} (its keys: {', '.join(each[:40] for each in [*keys][:10]) or 'none'})"


def has_surrogate(text: str) -> bool:
    """Whether it holds half of a surrogate pair, which JSON can spell and which is no text."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def excerpt(value: object) -> str:
    return json.dumps(value, default=str, skipkeys=True)[:40]


def in_passages(chunks: Iterable[str]) -> Iterator[Passage]:
    """Cuts one document into passages. The cuts do not depend on the chunks that it comes in."""
    text, start = "", 0
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while len(text) - start > 2 * PASSAGE_CHARACTERS:
            end = _passage_end(text, start)
            yield Passage(text[start:end], ends_document=False)
            start = end
    while start < len(text):
        end = _passage_end(text, start)
        yield Passage(text[start:end], ends_document=end == len(text))
        start = end


def _passage_end(text: str, start: int) -> int:
    """After a line if one ends in reach, or else before a space, which tokenizers join to the next word."""
    least, most = start + PASSAGE_CHARACTERS, start + 2 * PASSAGE_CHARACTERS
    if (line_end := text.find("\n", least, most)) >= 0:
        return line_end + 1
    if len(text) <= most:
        return len(text)
    space = text.rfind(" ", least, most)
    return space if space >= 0 else most
