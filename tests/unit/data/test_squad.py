import csv
import gzip
import json

import pyarrow
import pytest
from pyarrow.parquet import write_table

from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sft.squad import squad_examples
from kubetron_trainer.errors import TrainingError

CONTEXT = "Zoë planted an oak, and then an elm."
ANSWERABLE = {"question": "What came second?", "answers": [{"text": "an elm", "answer_start": 29}]}
IMPOSSIBLE = {"question": "Who watered it?", "answers": [], "is_impossible": True}
NESTED = {
    "version": "v2.0",
    "data": [{"paragraphs": [{"context": CONTEXT, "qas": [ANSWERABLE, IMPOSSIBLE]}]}],
}
FLAT = [
    {
        "context": CONTEXT,
        "question": "What came second?",
        "answers": {"text": ["an elm"], "answer_start": [29]},
    },
    {"context": CONTEXT, "question": "Who watered it?", "answers": {"text": [], "answer_start": []}},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in FLAT]
FORMS = {
    "original.json": json.dumps(NESTED).encode(),
    "indented.json": json.dumps(NESTED, indent=2).encode(),
    "list.json": json.dumps(FLAT, indent=2).encode(),
    "list-called.jsonl": json.dumps(FLAT).encode(),
    "flat.jsonl": "\n".join(LINES).encode(),
    "lines-called.json": "\n".join(LINES).encode(),
    "windows.jsonl": ("\r\n" + "\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
    "windows.json": json.dumps(NESTED, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "joined.jsonl": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "flat.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "zipped-with-no-name": gzip.compress(json.dumps(NESTED).encode()),
}


def read(file):
    return [example for record in SourceReader(file).records() for example in squad_examples(record)]


def assert_are_the_two(examples):
    assert [example.text for example in examples] == [
        f"Context: {CONTEXT} Question: What came second? Answer: an elm",
        f"Context: {CONTEXT} Question: Who watered it? Answer: unanswerable",
    ]
    first = examples[0]
    assert [first.text[slice(*span)] for span in (*first.answers, first.passage)] == [" an elm", CONTEXT]
    assert first.text[first.evidence :].startswith("elm.")


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert_are_the_two(read(tmp_path / name))


def test_so_does_parquet(tmp_path):
    write_table(pyarrow.Table.from_pylist(FLAT), tmp_path / "train")
    assert_are_the_two(read(tmp_path / "train"))


def test_so_does_csv_with_its_answers_as_json(tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = ([each["context"], each["question"], json.dumps(each["answers"])] for each in FLAT)
        csv.writer(file).writerows([["Context", "Question", "Answers"], *rows])
    assert_are_the_two(read(tmp_path / "a.csv"))


def third_line(**changes):
    return f"{LINES[0]}\n\n{json.dumps(FLAT[0] | changes)}\n".encode()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", third_line()[:-9], "a.jsonl, line 3: not JSON"),
        ("a.jsonl", third_line(question=None), "a.jsonl, line 3: 'question' is null, not a string"),
        ("a.jsonl", third_line(answers="elm"), "a.jsonl, line 3: 'answers' is \"elm\", not a list"),
        ("a.jsonl", third_line(answers={"text": [7]}), "a.jsonl, line 3: 'text' is 7, not a string"),
        ("a.jsonl", third_line(answers=[{"text": " "}]), "a.jsonl, line 3: its answer is empty"),
        ("a.jsonl", third_line(context="\ud83d"), "a.jsonl, line 3: 'context' holds half of a surrogate"),
        ("a.jsonl", LINES[0].encode("latin-1"), "a.jsonl, line 1: not UTF-8"),
        ("a.jsonl", b'{"messages": []}', "a.jsonl, line 1: the record has no 'context' (its keys: messages)"),
        ("a.json", FORMS["indented.json"].replace(b'"qas":', b'"qas"'), "a.json, line 8: not JSON"),
        (
            "a.json",
            FORMS["original.json"].replace(b"true", b"false"),
            "a.json, line 1, data[0], paragraphs[0], qas[1]: its answer is empty",
        ),
        ("a.json", b"[1]", "a.json, item [0]: 1 is not an object"),
        ("a.jsonl.gz", FORMS["flat.jsonl.gz"][:-9], "cannot read"),
        ("a.parquet", b"PAR1 cut short", "a.parquet as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_place(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainingError) as raised:
        read(tmp_path / name)
    assert words in str(raised.value)
