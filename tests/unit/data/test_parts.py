"""Tokenizing in parts: the bytes of one pass from start to end, however the work is divided or cut short."""

import gzip
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from kubetron.recipe.schema.data import Tokenizer
from kubetron_trainer.data import indexed_writer
from kubetron_trainer.data.chat.encoder import ChatEncoder
from kubetron_trainer.data.chat.template import ChatTemplates
from kubetron_trainer.data.indexed_writer import PassageEncoder, tokenize_to_indexed
from kubetron_trainer.data.parts import digests, tasks, tokens
from kubetron_trainer.data.parts.text import TextParts
from kubetron_trainer.data.parts.tokens import TokenCache
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.readers.remote import RemoteFiles
from kubetron_trainer.data.sft.files import ExampleWriter
from kubetron_trainer.data.sft.parts import ExampleParts
from kubetron_trainer.data.tokenizer import TextTokenizer, load_tokenizer
from kubetron_trainer.data.tokenizer.bulk import BulkEncoder, DisagreementError
from kubetron_trainer.errors import TrainingError
from tests.support.chat import write_tokenizer

DRAW = random.Random(0)
# Some are empty, and some spell what stands between two records.
TEXTS = ["".join(DRAW.choices(["word ", "é", '}\n{"', "\n"], k=DRAW.randrange(40))) for _ in range(300)]
RECORDS = [{"text": text, "more": {"of": [{}]}} for text in TEXTS]


def lines(records, end="\n", **options):
    return "".join(json.dumps(record, **options) + end for record in records).encode()


def parquet(records, rows=7):
    sink, table = pyarrow.BufferOutputStream(), pyarrow.table({"text": [each["text"] for each in records]})
    pyarrow.parquet.write_table(table, sink, row_group_size=rows)
    return sink.getvalue().to_pybytes()


CORPORA = {
    "lines": {"a.jsonl": lines(RECORDS)},
    "windows": {"a.jsonl": b"\xef\xbb\xbf" + lines(RECORDS, "\r\n").rstrip()},
    "blank lines": {"a.jsonl": b"\n" + lines(RECORDS, "\n\n"), "b.jsonl": lines(RECORDS, " \r\n\r\n")},
    "joined": {"a.jsonl": (b"\xef\xbb\xbf" + lines(RECORDS[:50], ensure_ascii=False)) * 4},
    "indented": {"a.json": lines(RECORDS, indent=0)},
    "list": {"a.json": json.dumps(RECORDS, indent=0).encode()},
    "wrapped": {"a.json": json.dumps({"data": RECORDS}, indent=0).encode()},
    "utf-16": {"a.jsonl": lines(RECORDS).decode().encode("utf-16")},
    "gzip": {"a.jsonl.gz": gzip.compress(lines(RECORDS))},
    "misnamed": {"a.jsonl": gzip.compress(lines(RECORDS)), "b.parquet": gzip.compress(parquet(RECORDS))},
    "row groups": {"a.parquet": parquet(RECORDS)},
    "one row group": {"a.parquet": parquet(RECORDS, rows=1000)},
    "small files": {f"{at:03}.txt": (text or " ").encode() for at, text in enumerate(TEXTS[:60])},
}


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(TextParts, "bytes_a_second", 700)
    monkeypatch.setattr(ExampleParts, "bytes_a_second", 3000)
    monkeypatch.setattr(indexed_writer, "BATCH_CHARACTERS", 300)
    monkeypatch.setattr(tokens, "CHUNK_BATCHES", 3)
    monkeypatch.setattr(tasks, "usable_cores", lambda: 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def tokenize(source, own, shared=None, field="text", tokenizer=None, remote=None):
    parts = TextParts(PassageEncoder(tokenizer or TextTokenizer(), sentences=False), field)
    return TokenCache(own, shared, None).tokenize([SourceReader(source, remote=remote)], parts)[0]


def pair_in(folder):
    return [(folder / f"tokens.{end}").read_bytes() for end in ("bin", "idx")]


def in_one_pass(source, folder):
    reader = SourceReader(source)
    folder.mkdir()
    tokenize_to_indexed(
        lambda: reader.passages("text"), PassageEncoder(TextTokenizer(), False), folder / "tokens"
    )
    return pair_in(folder), reader.counts.model_dump_json()


@pytest.mark.parametrize("name", CORPORA)
def test_parts_give_the_files_and_counts_of_one_pass(tmp_path, name):
    source = write(tmp_path / "text", CORPORA[name])
    folder = tokenize(source, tmp_path / "data")
    assert (pair_in(folder), (folder / "source.json").read_text()) == in_one_pass(source, tmp_path / "one")
    assert list((tmp_path / "data").iterdir()) == [folder]


def test_examples_in_parts_are_those_of_one_pass(tmp_path):
    tokenizer = load_tokenizer(Tokenizer(**write_tokenizer(tmp_path)))
    records = [{"prompt": f"q{text}", "completion": "a" * (at % 70)} for at, text in enumerate(TEXTS * 2)]
    source = write(tmp_path / "chat", {"a.jsonl": lines([{}, *records, {}])})
    writer = ExampleWriter(ChatEncoder(tokenizer, ChatTemplates.of(tokenizer)), "", limit=65)
    summary = writer.write([SourceReader(source)], tmp_path / "one", 1, lambda count: None)
    parts = ExampleParts(writer, tokenizer, 64)
    (folder,) = TokenCache(tmp_path / "data", None, None).tokenize([SourceReader(source)], parts)
    assert summary.model_validate_json((folder / "examples.json").read_bytes()) == summary
    for name in ("ids", "learned", "ends", "too-long"):
        assert (folder / name).read_bytes() == (tmp_path / "one" / name).read_bytes()


@pytest.mark.parametrize(
    ("files", "place"),
    [
        (
            {"a.jsonl": lines([*RECORDS[:250], {"body": ""}, *RECORDS])},
            "a.jsonl, line 251: the record has no",
        ),
        ({"a.jsonl": lines(RECORDS[:250]) + b'{"text": "\xff"}\n'}, "a.jsonl, line 251: not UTF-8"),
        ({"a.jsonl": lines(RECORDS[:250]) + b'{"text": {}\n' + lines(RECORDS)}, "line 251: not JSON"),
        ({"a.jsonl": lines([{"text": " "}] * 400)}, "has no text"),
        ({"a.parquet": parquet([{"text": None}] * 250 + [{"text": 7}])}, "a.parquet, row 251: 'text' is 7"),
    ],
)
def test_a_bad_record_is_named_by_its_place_in_the_whole_file(tmp_path, files, place):
    with pytest.raises(TrainingError, match=place):
        tokenize(write(tmp_path / "text", files), tmp_path / "data")


def start(source, cache, log, fate=None, after=10):
    """A process that notes each batch that it tokenizes, and sends itself `fate` in the middle of one."""

    def work():
        encode, calls = TextParts.encode, iter(range(10**6))

        def noted(self, batch):
            if fate and next(calls) == after:
                os.kill(os.getpid(), fate)
            with log.open("a") as file:
                file.write("x")
            time.sleep(0.003)
            return encode(self, batch)

        TextParts.encode = noted
        tokenize(source, cache)

    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    return process


def ended(process):
    process.join(60)
    return process.exitcode


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["lines", "gzip"])
def test_processes_share_one_file_and_outlast_one_that_is_killed_and_one_that_hangs(
    tmp_path, monkeypatch, name
):
    monkeypatch.setattr(tasks, "TOUCH_SECONDS", 0.05)
    monkeypatch.setattr(tasks, "QUIET_SECONDS", 0.5)
    source, cache, log = write(tmp_path / "text", CORPORA[name]), tmp_path / "data", tmp_path / "log"
    assert ended(start(source, tmp_path / "alone", tmp_path / "all")) == 0
    assert ended(start(source, cache, tmp_path / "killed", signal.SIGKILL)) == -signal.SIGKILL
    cut_off = start(source, cache, tmp_path / "killed", signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, cut_off.pid, os.WSTOPPED)
        assert list(map(ended, [start(source, cache, log), start(source, cache, log)])) == [0, 0]
        (folder,) = cache.iterdir()
        written = [file.stat().st_mtime_ns for file in folder.iterdir()]
    finally:
        os.kill(cut_off.pid, signal.SIGCONT)
    assert ended(cut_off) == 0
    assert list(cache.iterdir()) == [folder]
    assert [file.stat().st_mtime_ns for file in folder.iterdir()] == written
    assert pair_in(folder) == in_one_pass(source, tmp_path / "one")[0]
    assert log.stat().st_size < (tmp_path / "all").stat().st_size  # what the first two had finished is kept


def test_no_chunk_of_fastokens_is_kept_once_it_has_disagreed(tmp_path, monkeypatch):
    encode, calls = BulkEncoder.encode, iter(range(10**6))

    def faulty(self, texts):
        found = encode(self, texts)
        if not self._is_trusted:
            return found
        if next(calls) == 30:
            raise DisagreementError
        return found._replace(ids=found.ids * 0)

    source = write(tmp_path / "text", CORPORA["lines"])
    right, _ = in_one_pass(source, tmp_path / "one")
    monkeypatch.setattr(BulkEncoder, "encode", faulty)
    assert pair_in(tokenize(source, tmp_path / "data")) == right


def test_a_file_that_changes_while_it_is_read_leaves_no_tokens(tmp_path, monkeypatch):
    source, encode = write(tmp_path / "text", CORPORA["lines"]), TextParts.encode
    monkeypatch.setattr(TextParts, "encode", lambda *args: (source / "a.jsonl").touch() or encode(*args))
    with pytest.raises(TrainingError, match=r"a\.jsonl changed while it was read"):
        tokenize(source, tmp_path / "data")
    assert [path for path in (tmp_path / "data").rglob("*") if path.is_file()] == []


def test_a_file_that_has_grown_since_it_was_listed_is_not_divided_by_its_old_size(tmp_path):
    reader = SourceReader(write(tmp_path / "text", {"a.jsonl": lines(RECORDS[:100])}))
    write(tmp_path / "text", CORPORA["lines"])
    parts = TextParts(PassageEncoder(TextTokenizer(), sentences=False), "text")
    with pytest.raises(TrainingError, match="changed while it was read"):
        TokenCache(tmp_path / "data", tmp_path / "shared", None).tokenize([reader], parts)


def test_a_shared_cache_goes_by_content_and_by_all_that_decides_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    shared, content = tmp_path / "shared", lines([{"text": "one", "body": "two"}])
    source = write(tmp_path / "text", {"a.jsonl": content})
    first = tokenize(source, tmp_path / "first", shared)
    assert tokenize(write(tmp_path / "copy", {"a.jsonl": content}), tmp_path / "second", shared) == first
    others = [
        tokenize(source, tmp_path / "second", shared, field="body"),
        tokenize(source, tmp_path / "second", shared, tokenizer=TextTokenizer(end_of_document=None)),
        tokenize(source, tmp_path / "second", shared, tokenizer=TextTokenizer(special_tokens={"a": "b"})),
    ]
    before = (source / "a.jsonl").stat()
    time.sleep(0.01)
    write(source, {"a.jsonl": content.replace(b"one", b"won")})
    os.utime(source / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    others.append(tokenize(source, tmp_path / "second", shared))
    assert len({first, *others}) == 5
    assert {folder.parent for folder in (first, *others)} == {shared}
    assert not (tmp_path / "first").exists()


def test_tokens_in_the_runs_own_folder_come_before_a_shared_cache(tmp_path):
    source = write(tmp_path / "text", {"a.txt": b"words"})
    assert tokenize(source, tmp_path / "data") == tokenize(source, tmp_path / "data", tmp_path / "shared")


def test_a_corpus_is_read_for_its_digests_once(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    files = [digests.FileVersion.of(path) for path in write(tmp_path / "text", CORPORA["misnamed"]).iterdir()]
    right = {file: digests.digest_of_content(Path(file.path)) for file in files}
    assert digests.content_digests([files], files, tmp_path, None) == right
    monkeypatch.delattr(digests, "open_content")
    assert digests.content_digests([files], files, tmp_path, None) == right


def test_worker_processes_read_their_shares_of_objects_in_a_store(tmp_path, monkeypatch, s3):
    monkeypatch.setattr(tasks, "usable_cores", lambda: 2)
    monkeypatch.setattr(indexed_writer, "BATCH_CHARACTERS", 1 << 20)  # as in a process that is spawned
    files = CORPORA["lines"] | {"b.parquet": parquet(RECORDS)}
    for name, content in files.items():
        s3.put(f"text/{name}", content)
    first, attempt = os.getpid(), tokens._Piece.attempt
    monkeypatch.setattr(tokens._Piece, "attempt", lambda *args: os.getpid() != first and attempt(*args))
    folder = tokenize(f"{s3.url}/text", tmp_path / "data", remote=RemoteFiles(tmp_path / "remote"))
    assert pair_in(folder) == in_one_pass(write(tmp_path / "text", files), tmp_path / "one")[0]
