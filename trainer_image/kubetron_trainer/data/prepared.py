"""The record that `kubetron data prepare` leaves beside its files, and the check of what such records say.

Megatron's format has no room for it, so it is a file of its own, PREFIX.kubetron.json.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from kubetron.huggingface.hub import is_local
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import VersionedRecord
from kubetron_trainer.data.cache import Stamp
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.storage.records import RecordError, read_record

RECORD_SUFFIX = ".kubetron.json"


class PreparedRecord(VersionedRecord):
    """How a .bin and .idx pair was tokenized."""

    tokenizer: data.Tokenizer
    vocabulary: str
    documents: dict[str, str]
    """As `TextTokenizer.documents` gives them."""
    digest: str
    """Of the pair. Another tool may write over it, and would leave the record."""


def write_prepared(prefix: str, chosen: data.Tokenizer, tokenizer: TextTokenizer) -> None:
    """Writes the record of a finished pair."""
    record = PreparedRecord(
        tokenizer=chosen,
        vocabulary=tokenizer.vocabulary(),
        documents=tokenizer.documents(),
        digest=Stamp.of(prefix).digest,
    )
    Path(prefix + RECORD_SUFFIX).write_text(
        record.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8"
    )


def read_prepared(prefix: str) -> PreparedRecord | None:
    """The pair's record. None for files of other tools, and for those that cannot be read."""
    path = Path(prefix + RECORD_SUFFIX)
    try:
        record = read_record(PreparedRecord, path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, RecordError) as error:
        raise bad_data(
            f"{error}; restore it, or delete it to train without a check of the vocabulary"
        ) from None
    try:
        return record if record.digest == Stamp.of(prefix).digest else None
    except OSError:  # which opening the pair will report
        return None


class TokenizedSource(NamedTuple):
    """A source that was tokenized before the run, with what it records of that."""

    name: str
    tokenizer: data.Tokenizer
    vocabulary: str


def shared_vocabulary(sources: Sequence[TokenizedSource], recipe: Recipe) -> str:
    """The vocabulary that the recipe's tokenizer and all the sources have. Empty if there is no source."""
    if not sources:
        return ""
    first, chosen = sources[0], recipe.data.tokenizer
    by_vocabulary = {source.vocabulary: source for source in reversed(sources)}
    # The same name on the hub is taken on trust, so that a cluster with no way there can train.
    is_trusted = _named(chosen) == _named(first.tokenizer) and not is_local(chosen.path or "")
    if chosen.type == "none" or (is_trusted and len(by_vocabulary) == 1):
        vocabulary, owner = first.vocabulary, f"{first.name} with {_named(first.tokenizer)}"
        others = [source for source in by_vocabulary.values() if source.vocabulary != vocabulary]
    else:
        tokenizer = tokenizer_for(recipe)
        vocabulary, owner = tokenizer.vocabulary(), f"data.tokenizer is {_named(chosen)}"
        others = [source for source in by_vocabulary.values() if not tokenizer.covers(source.vocabulary)]
    if others:
        raise bad_data(
            f"{others[0].name} was tokenized with {_named(others[0].tokenizer)}, and {owner}, "
            "which has another vocabulary; use one tokenizer for both"
        )
    return vocabulary


def ensure_chosen_documents(records: dict[str, PreparedRecord], recipe: Recipe) -> None:
    """Refuses files that have other tokens around a document than the recipe asks for."""
    chosen = recipe.data.tokenizer.documents
    asked = tokenizer_for(recipe).documents() if chosen and records else {}
    for (name, record), field in product(records.items(), chosen):
        if (found := record.documents.get(field)) != asked[field]:
            raise bad_data(
                f"{name} was prepared with {field} {found}, and data.tokenizer.{field} is {asked[field]}; "
                "remove that, or prepare the text again"
            )


def recorded_end(records: dict[str, PreparedRecord]) -> str | None:
    """The token that ends a document in all of these files, for `eod_mask_loss`. None if there are none."""
    ends = {record.documents["documentEnd"]: name for name, record in records.items()}
    if len(ends) > 1 or "none" in ends:
        listed = " and ".join(f"{name} with {end}" for end, name in ends.items())
        raise bad_data(
            f"megatron.dataset.eod_mask_loss needs one token that ends every document, and there is "
            f"{listed}; turn it off, or prepare all with one `kubetron data prepare --document-end`"
        )
    return next(iter(ends), None)


def _named(tokenizer: data.Tokenizer) -> str:
    return f"{tokenizer.type} ({tokenizer.path})" if tokenizer.path else tokenizer.type
