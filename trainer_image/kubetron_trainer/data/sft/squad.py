"""The format `squad`: SQuAD 1.1 and 2.0, nested as their authors published them or flat as on the hub."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from kubetron.huggingface.hub import wrap_hub_errors
from kubetron.recipe.schema.data import Source, SplitName
from kubetron_trainer.data.counts import LeftOut
from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.sft.builder import SftSplitBuilder
from kubetron_trainer.data.sft.example import SftExample, TokenizedExample, locate
from kubetron_trainer.data.sources import SourceEntry, SplitEntries
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.hub import patiently, wrap_errors

HUB_ID = "rajpurkar/squad"
NO_ANSWER = "unanswerable"
BEFORE_CONTEXT = "Context: "
EXAMPLES_AT_ONCE = 1024


@dataclass(frozen=True)
class SquadEncoder:
    """Turns SQuAD's records into examples."""

    tokenizer: TextTokenizer

    @property
    def settings(self) -> str:
        return f"squad {self.tokenizer.opening} {self.tokenizer.closing}"

    def __call__(
        self, records: Iterable[DataRecord], left_out: Counter[LeftOut]
    ) -> Iterator[TokenizedExample]:
        opening, closing = self.tokenizer.opening, self.tokenizer.closing
        for some in batched(
            (each for record in records for each in squad_examples(record)), EXAMPLES_AT_ONCE
        ):
            encoded = self.tokenizer.encode_with_spans([example.text for example in some])
            for example, (ids, spans) in zip(some, encoded, strict=True):
                last = len(example.text) - 1, len(example.text)  # so that the closing is part of the answer
                yield locate(example, [*opening, *ids, closing], [*[(-1, -1)] * len(opening), *spans, last])


class SquadSplitBuilder(SftSplitBuilder):
    """Reads `format: squad`, from the hub if the recipe names no source."""

    def list_sources(self, splits: list[SplitName]) -> SplitEntries:
        if self.recipe.data.is_on_the_hub:
            return {split: [_download(split, self.cache / "hub")] for split in splits}
        return super().list_sources(splits)

    def encoder(self, tokenizer: TextTokenizer) -> SquadEncoder:
        return SquadEncoder(tokenizer)


def prompt_for(context: str, question: str) -> str:
    """The prompt, after which a tuned model writes a space, the answer and the end-of-sequence token."""
    return f"{BEFORE_CONTEXT}{context} Question: {question} Answer:"


def squad_examples(record: DataRecord) -> Iterator[SftExample]:
    """An example for each question of a record: a whole file, an article or a single question."""
    if "data" in record.fields and "context" not in record.fields:
        for article in record.each("data"):
            yield from squad_examples(article)
    elif "paragraphs" in record.fields:
        for paragraph in record.each("paragraphs"):
            context = paragraph.get("context", str)
            yield from (_example(context, question) for question in paragraph.each("qas"))
    else:
        yield _example(record.get("context", str), record)


def _example(context: str, record: DataRecord) -> SftExample:
    prompt = prompt_for(context, record.get("question", str))
    answer, start = _first_answer(record)
    if type(start) is not int or start < 0 or not context.startswith(answer, start):
        start = max(0, context.find(answer))
    text, offset = f"{prompt} {answer.strip()}", len(BEFORE_CONTEXT)
    passage, evidence = (offset, offset + len(context)), offset + start + len(answer) // 2
    return SftExample(text, [(len(prompt), len(text))], passage, evidence)


def _first_answer(record: DataRecord) -> tuple[str, object]:
    """A question's first answer, and where the record says that it starts."""
    record = _with_cells_parsed(record)
    is_impossible = record.fields.get("is_impossible")
    if is_impossible is True:
        return NO_ANSWER, None
    if isinstance(columns := record.fields.get("answers"), dict):
        texts, starts = DataRecord(record.place, columns).get("text", list), columns.get("answer_start")
        start = starts[0] if isinstance(starts, list) and starts else None
        first = DataRecord(record.place, {"text": texts[0], "answer_start": start}) if texts else None
    else:
        first = next(record.each("answers"), None)
    if first is None and is_impossible is None:
        return NO_ANSWER, None
    if first is None or not first.get("text", str).strip():
        raise record.error("its answer is empty", "give one, or set is_impossible to true")
    return first.get("text", str), first.fields.get("answer_start")


def _with_cells_parsed(record: DataRecord) -> DataRecord:
    """In CSV, the answers are JSON in a string, and `is_impossible` is a word."""
    fields = dict(record.fields)
    if isinstance(answers := fields.get("answers"), str) and answers.startswith(("{", "[")):
        with suppress(ValueError):
            fields["answers"] = json.loads(answers)
    if isinstance(word := fields.get("is_impossible"), str):
        fields["is_impossible"] = word.lower() == "true"
    return DataRecord(record.place, fields)


def _download(split: SplitName, cache: Path) -> SourceEntry:
    """Fetches a split once, so that a run resumes on the same file whatever becomes of the hub."""
    from huggingface_hub import hf_hub_download

    name = f"plain_text/{split}-00000-of-00001.parquet"

    def fetch() -> None:
        with wrap_hub_errors(HUB_ID, kind="data set"):
            hf_hub_download(HUB_ID, name, repo_type="dataset", local_dir=cache)

    if not (cache / name).exists():
        with wrap_errors("data.sources is empty, so SQuAD comes from the hub"):
            patiently(fetch)
    return SourceEntry(HUB_ID, Source(path=str(cache / name)))
