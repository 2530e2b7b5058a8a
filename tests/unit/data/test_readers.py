import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import tarfile
import threading
import tracemalloc

import pyarrow
import pytest
from pyarrow import ipc, parquet

from kubetron.report import Cause
from kubetron_trainer.data.counts import SourceCounts
from kubetron_trainer.data.readers import (
    Passage,
    SourceReader,
    formats,
    records,
    source,
    streams,
)
from kubetron_trainer.errors import TrainingError

RECORDS = '{"text": "café\\nau lait"}\n{"id": 2, "text": "one\u2028line"}\n'.encode()
BOM = "\ufeff".encode()
TEXTS = [
    "The oäk, and an elm; a yew.",
    '"Quoted," she said,\n\n\tand went\\on \U0001f333',
    None,
    "NA",
    "007",
    "",
    "null",
    " 木\u2028\x85\x0c| ",
    '{"text": "inner"}',
]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
PASSAGES = [Passage(text) for text in TEXTS if text]


def as_csv(delimiter, columns=("id", "text")):
    writer = csv.DictWriter(
        text := io.StringIO(), columns, None, "ignore", delimiter=delimiter, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def as_table(open_writer, kind=None):
    table = pyarrow.Table.from_pylist(ROWS)
    table = table.set_column(1, "text", kind(table["text"])) if kind else table
    with open_writer(content := io.BytesIO(), table.schema) as writer:
        for batch in table.to_batches(4):
            writer.write_batch(batch)
    return content.getvalue()


def as_json_type(values):
    return pyarrow.array([None if each is None else json.dumps(each) for each in values], pyarrow.json_())


def in_two(compress):
    """As `cat`, pigz, pbzip2 and pzstd make them."""
    return lambda content: compress(content[:33]) + compress(content[33:])


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXT_FORMATS = {
    "a.jsonl": LINES,
    "c4.json": LINES.rstrip(),
    "part-00000": LINES,
    "list.json": json.dumps(ROWS),
    "list": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": as_csv(","),
    "semicolons.CSV": as_csv(";"),
    "declared.csv": "sep=;\n" + as_csv(";"),
    "column.csv": as_csv(";", ["text"]),
    "capitals.csv": as_csv(",").replace("id,text", "ID,Text"),
    "a.tsv": as_csv("\t"),
    "excel.txt": as_csv("\t"),
}
TABLES = {
    "a.parquet": as_table(parquet.ParquetWriter),
    "000000_0": as_table(parquet.ParquetWriter, lambda column: column.cast(pyarrow.binary())),
    "stream.arrow": as_table(ipc.new_stream, lambda column: column.dictionary_encode()),
    "json.parquet": as_table(parquet.ParquetWriter, lambda column: as_json_type(column.to_pylist())),
    "a.feather": as_table(ipc.new_file, lambda column: column.cast(pyarrow.large_string())),
}
COMPRESSIONS = {
    "": bytes,
    ".gz": in_two(gzip.compress),
    ".zst": in_two(lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
    ".xz": in_two(lambda content: lzma.compress(content, preset=0)),
    ".bz2": in_two(lambda content: bz2.compress(content, 1)),
}


def ways_to_save(text):
    for end in ("\n", "\r\n", "\r"):
        yield text.replace("\n", end).encode()
        for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
            yield f"\ufeff{text}".replace("\n", end).encode(encoding)


def read(path, content):
    path.write_bytes(content)
    return list(SourceReader(path).passages("text"))


@pytest.mark.parametrize("name", TEXT_FORMATS | TABLES)
def test_one_corpus_reads_the_same_in_every_format_compression_encoding_and_line_end(name, tmp_path):
    for content in [TABLES[name]] if name in TABLES else ways_to_save(TEXT_FORMATS[name]):
        for suffix, compress in COMPRESSIONS.items():
            (path := tmp_path / f"{name}{suffix}").write_bytes(compress(content))
            reader, progress = SourceReader(path), []
            assert list(reader.passages("text", progress.append)) == PASSAGES
            assert reader.counts == SourceCounts(files=1, records=9, left_out={"noText": 2})
            assert sum(progress) == reader.size


@pytest.mark.parametrize(
    "name", [name for name in TEXT_FORMATS | TABLES if name not in ("excel.txt", "000000_0")]
)
def test_records_are_the_same_in_every_format(name, tmp_path):
    (tmp_path / name).write_bytes(TABLES.get(name) or TEXT_FORMATS[name].encode("utf-16"))
    texts = [record.fields.get("text") for record in SourceReader(tmp_path / name).records()]
    assert list(filter(None, texts)) == list(filter(None, TEXTS))


@pytest.mark.parametrize("open_writer", [parquet.ParquetWriter, ipc.new_stream])
def test_json_within_a_tables_lists_and_structs_is_decoded_and_keeps_its_nulls(open_writer, tmp_path):
    contents = ['a "b"', [{"text": "c", "d": None}], None]
    turns = pyarrow.StructArray.from_arrays([as_json_type(contents)], ["content"])
    table = pyarrow.table({"turns": pyarrow.ListArray.from_arrays([0, 3], turns), "absent": [None]})
    with open_writer(tmp_path / "a", table.schema) as writer:
        writer.write_table(table)
    (record,) = SourceReader(tmp_path / "a").records()
    assert record.fields == {"turns": [{"content": contents[0]}, {"content": contents[1]}, {}]}


def test_a_record_that_has_a_list_named_data_among_its_own_keys_is_no_wrapper(tmp_path):
    assert read(tmp_path / "a.json", b'{"text": "a", "data": [{"text": "b"}]}') == [Passage("a")]


def test_plain_text_reads_the_same_however_it_was_saved(tmp_path):
    for content in ways_to_save(text := "café\n\nau lait\n"):
        for compress in COMPRESSIONS.values():
            assert read(tmp_path / "a.txt", compress(content)) == [Passage(text)]


@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "jq.json"])
def test_json_does_not_depend_on_where_a_read_ends(name, tmp_path, monkeypatch):
    text = TEXT_FORMATS[name].replace('"id": 3', '"id": [-Infinity, 1.5e-3, false, "\\ud83c\\udf33"]')
    for size in range(1, 40):
        monkeypatch.setattr(streams, "CHUNK_BYTES", size)
        assert read(tmp_path / name, text.replace("\n", "\r\n").encode()) == PASSAGES


@pytest.mark.parametrize("content", [LINES.encode(), TABLES["a.parquet"]], ids=["lines", "parquet"])
def test_a_pipe_is_read(content, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert list(SourceReader(pipe).passages("text")) == PASSAGES


def test_blank_lines_pandas_nulls_and_the_seams_of_joined_files_are_skipped(tmp_path):
    untidy = b'\n  \n{"text": NaN}\n' + BOM + RECORDS.rstrip()
    assert read(tmp_path / "a.jsonl", untidy) == read(tmp_path / "b.jsonl", RECORDS)


def test_a_space_after_each_delimiter_is_no_text_where_the_header_has_one(tmp_path):
    assert read(tmp_path / "a.csv", b'id, text\n1, "a, b"\n2, c\n') == [Passage("a, b"), Passage("c")]
    assert read(tmp_path / "a.csv", b"id,text\n2, c\n") == [Passage(" c")]


def test_quotes_are_text_in_a_tsv_that_was_written_without_quoting(tmp_path):
    passages = read(tmp_path / "a.tsv", b'id\ttext\n1\t"An oak\n2\t"Yes," he said\n')
    assert passages == [Passage('"An oak'), Passage('"Yes," he said')]


def test_a_long_text_is_one_document_cut_at_line_ends_or_before_a_space(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "PASSAGE_CHARACTERS", 5)
    passages = read(tmp_path / "a.txt", b"one\ntwo\nthree\nfour and fifty")
    assert [each.text for each in passages] == ["one\ntwo\n", "three\n", "four and", " fifty"]
    assert [each.ends_document for each in passages] == [False, False, False, True]


def test_a_very_long_record_is_cut_as_the_same_plain_text_is(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "PASSAGE_CHARACTERS", 7)
    monkeypatch.setattr(source, "LONGEST_TEXT", 20)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 11)
    draw = random.Random(0)
    for _ in range(50):
        text = "a" + "".join(draw.choices("aé \n", [9, 9, 2, 1], k=draw.randint(20, 99)))
        passages = read(tmp_path / "a.txt", text.encode())
        assert "".join(each.text for each in passages) == text
        assert read(tmp_path / "a.json", json.dumps({"text": text}).encode()) == passages


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}\n'),
        ("a.json", '[{"text": "a"},\n{"text": "%s"}]'),
        ("a.csv", "text\n%s\n"),
        ("b.csv", 'text\n"\n%s"\n'),
    ],
)
def test_a_record_past_the_limit_is_refused_before_it_is_read_whole(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "LONGEST_RECORD", 1000)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 100)
    (tmp_path / name).write_text(content % (("oak\n" if name == "b.csv" else "oak ") * 100_000))
    progress = []
    with pytest.raises(TrainingError, match=f"{name}, line 2: the record has more than 1,000 characters"):
        list(SourceReader(tmp_path / name).passages("text", progress.append))
    assert sum(progress) < 200_000


def test_an_example_with_a_text_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "LONGEST_TEXT", 3)
    (tmp_path / "a.jsonl").write_text('{"turns": [{"a": "oak"}, "elm"]}\n{"turns": [{"a": "pine"}]}')
    with pytest.raises(TrainingError, match="line 2: a text has more than 3 characters"):
        list(SourceReader(tmp_path / "a.jsonl").records())


def test_a_json_list_on_one_line_is_never_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 10_000)
    (tmp_path / "a.json").write_text(json.dumps([{"text": "oak " * 1000}] * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in SourceReader(tmp_path / "a.json").passages("text")) == 1000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"", "a.txt has no text"),
        ("a.txt", BOM + b" \r\n", "a.txt has no text"),
        ("a.jsonl", b'{"text": ""}\n{"text": null}', "a.jsonl has no text"),
        ("a.txt", "one\ncafé".encode("latin-1"), "a.txt, line 2: not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt, line 1: not UTF-8 .* NUL"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt, line 2: not UTF-16"),
        ("a.jsonl", RECORDS + b'{"text": "\xe9"}', "a.jsonl, line 3: not UTF-8"),
        ("a.jsonl", RECORDS + b'\n{"text": "cut', "a.jsonl, line 4: not JSON"),
        ("a.jsonl", b'{"text": "cut",\n' + RECORDS, "a.jsonl, line 1: not JSON"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "a.jsonl, line 1: not JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "a.json, line 2: not JSON .*cut short"),
        ("a.json", b'[{"text": "a"},', "a.json, line 1: not JSON"),
        ("a.json", b'[{"text": "a"}, 7]', r"a.json, item \[1\]: 7 is not an object"),
        ("a.jsonl", b'{"body": "a"}', r"no 'text' \(its keys: body\); set data.textField"),
        ("a.jsonl", b'{"messages": []}', "set data.textField, or for conversations data.format: chat"),
        ("part-0", b'{"body": "a"}\n{"body": "b"}\n', "part-0, line 1: the record has no 'text'"),
        ("a.jsonl", b'{"text": ["a"]}', r"line 1: 'text' is \[\"a\"\], not a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: 'text' holds half of a surrogate pair"),
        ("a.csv", b"id,body\n1,a\n", r"a.csv, line 2: the record has no 'text' \(its keys: id, body\)"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: the row has 3 cells, and the header 2"),
        ("a.csv", b'id,text\n1,a\n2,"b\nc', "a.csv, line 3: a quoted cell does not end"),
        ("a.csv", b"A title,\nid,text\n1,a\n", "or make the first row name the columns"),
        ("a.csv", b"text,text\na,b\n", "a.csv, line 1: two columns are named 'text'"),
        ("a.parquet", TABLES["a.parquet"][:-9], "cannot read .*a.parquet as Parquet"),
        ("a.arrow", TABLES["stream.arrow"][:-20], "cannot read .*a.arrow as Arrow"),
        ("a.parquet", LFS, "a.parquet is a Git LFS pointer"),
        ("a.txt.gz", LFS, "a.txt.gz is a Git LFS pointer"),
        ("a.xlsx", b"PK\x03\x04", "a.xlsx is a zip archive or a workbook"),
        ("a.tgz", gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "a.tgz is a tar archive"),
        *(
            (f"a{suffix}", compress(LINES.encode())[:-5], f"cannot read .*a{suffix}")
            for suffix, compress in COMPRESSIONS.items()
            if suffix
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(name, content, words, tmp_path):
    with pytest.raises(TrainingError, match=words) as failure:
        read(tmp_path / name, content)
    assert failure.value.cause == Cause.BAD_DATA


@pytest.mark.parametrize("name", ["part-00000", "a.jsonl.00", "a.jl", "a.txt"])
@pytest.mark.parametrize("length", [1, 1 << 21])
def test_json_lines_is_known_by_its_content_under_any_name(name, length, tmp_path):
    assert read(tmp_path / name, b'\n{"text": "%s"}\n' % (b"a" * length)) == [Passage("a" * length)]


@pytest.mark.parametrize(
    "text",
    [
        "{a, b} is a set\n",
        '{"a": 1}\nis JSON\n',
        '{\n"text": "a"\n}',
        "[1] A note",
        "Sound, text, film",
        "PAR1",
        "BZh9",
    ],
)
def test_text_may_start_as_another_format_does(text, tmp_path):
    assert read(tmp_path / "a.txt", text.encode()) == [Passage(text)]
