import gzip

import pytest

from kubetron.report import Cause
from kubetron_trainer.data import readers
from kubetron_trainer.data.readers import Passage, list_files, read_passages
from kubetron_trainer.errors import TrainingError

RECORDS = '{"text": "café\\nau lait"}\n{"id": 2, "text": "one\u2028line"}\n'.encode()
BOM = "\ufeff".encode()
FORMS = {
    "clean": ("", lambda content: content),
    "bom": ("", lambda content: BOM + content),
    "crlf": ("", lambda content: content.replace(b"\n", b"\r\n")),
    "gzip": (".GZ", lambda content: gzip.compress(BOM + content)),
}


def read(path, content):
    path.write_bytes(content)
    return list(read_passages(path, "text"))


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(form, tmp_path):
    suffix, save = FORMS[form]
    assert read(tmp_path / f"a.txt{suffix}", save("café\n\nau lait\n".encode())) == [
        Passage("café\n\nau lait\n")
    ]
    assert read(tmp_path / f"a.jsonl{suffix}", save(RECORDS)) == [
        Passage("café\nau lait"),
        Passage("one\u2028line"),
    ]


def test_blank_lines_empty_texts_and_the_seams_of_joined_files_are_skipped(tmp_path):
    untidy = b'\n  \n{"text": ""}\n' + BOM + RECORDS.rstrip()
    assert read(tmp_path / "a.jsonl", untidy) == read(tmp_path / "b.jsonl", RECORDS)


def test_a_long_text_is_one_document_cut_at_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PASSAGE_CHARACTERS", 5)
    passages = read(tmp_path / "a.txt", b"one\ntwo\nthree\nend")
    assert passages == [Passage("one\ntwo\n", False), Passage("three\n", False), Passage("end", True)]
    with pytest.raises(TrainingError, match="line 4: not UTF-8"):
        read(tmp_path / "a.txt", b"one\ntwo\nthree\n\xff")


def test_a_folder_gives_the_files_below_it_in_order_without_hidden_ones(tmp_path):
    for name in ("b.txt", "a/z.jsonl", ".DS_Store", ".git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_files(tmp_path) == [tmp_path / "a/z.jsonl", tmp_path / "b.txt"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"", "a.txt has no text"),
        ("a.txt", BOM + b" \r\n", "a.txt has no text"),
        ("a.jsonl", b'{"text": ""}\n', "a.jsonl has no text"),
        ("a.txt", "one\ncafé".encode("latin-1"), "a.txt, line 2: not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt, line 1: not UTF-8 .* NUL"),
        ("a.jsonl", RECORDS + b'{"text": "\xe9"}', "a.jsonl, line 3: not UTF-8"),
        ("a.jsonl", RECORDS + b'\n{"text": "cut', "a.jsonl, line 4: not JSON"),
        ("a.json", b'[{"text": "a"}]', "a.json, line 1: the record is not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"no 'text' \(its keys: body\); set data.textField"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' is null, not a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: 'text' holds half of a surrogate pair"),
        ("a.txt.gz", gzip.compress(RECORDS)[:-9], "cannot read .*a.txt.gz"),
        ("a.txt.gz", b"plain", "cannot read .*a.txt.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(name, content, words, tmp_path):
    with pytest.raises(TrainingError, match=words) as failure:
        read(tmp_path / name, content)
    assert failure.value.cause == Cause.BAD_DATA


@pytest.mark.parametrize("name", ["part-00000", "a.jsonl.00", "a.jl", "a.txt"])
@pytest.mark.parametrize("passage", [5, 20, 1000])
def test_json_lines_is_known_by_its_content_under_any_name(name, passage, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PASSAGE_CHARACTERS", passage)
    assert read(tmp_path / name, b"\n" + RECORDS) == read(tmp_path / "b.jsonl", RECORDS)


def test_records_under_another_name_and_with_another_key_are_refused(tmp_path):
    with pytest.raises(TrainingError, match="part-0, line 1: the record has no 'text'"):
        read(tmp_path / "part-0", b'{"body": "a"}\n{"body": "b"}\n')


@pytest.mark.parametrize("text", ["{a, b} is a set\n", '{"a": 1}\nis JSON\n', '{\n"text": "a"\n}'])
def test_text_may_start_with_a_brace(text, tmp_path):
    assert read(tmp_path / "a.txt", text.encode()) == [Passage(text)]
