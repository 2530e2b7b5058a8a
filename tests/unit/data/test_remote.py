"""Sources at URLs, against a real S3 server and a hub on loopback."""

import gzip
import io
import json
import math
import random
import shutil
import time
from email.utils import formatdate
from pathlib import Path

import pyarrow
import pytest
from huggingface_hub import constants
from pyarrow import ipc, parquet

from kubetron.huggingface.hub import HubUnreachableError, Repository
from kubetron.recipe.schema.data import Data
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.data.readers import SourceReader, remote
from kubetron_trainer.data.readers.remote import RemoteFiles
from kubetron_trainer.data.sources import entries_by_split, open_source
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.object_store import ObjectChangedError
from tests.support import hub as mock

DRAW = random.Random(0)
RECORDS = [{"text": DRAW.randbytes(40).hex(), "other": DRAW.randbytes(20).hex()} for _ in range(300)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
DATASET = f"hf://datasets/{mock.NAME}"
NAMES = """
    README.md _SUCCESS .hidden/a.txt a.txt b.txt c.log empty.txt data/train-0.jsonl data/train-1.jsonl
    data/test-0.jsonl data/_temporary/x.jsonl data/deep/er/d.jsonl data-2/e.jsonl odd[1]/f.txt odd[1]/g.md
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(remote, "RELISTING_SECONDS", 0.05)
    monkeypatch.setattr(hub, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def on_hub(monkeypatch, tmp_path):
    with mock.serving() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server


@pytest.fixture(params=["s3", "hub"])
def publish(request):
    """Gives the URL of a copy of a folder."""
    if request.param == "s3":
        return lambda folder: request.getfixturevalue("s3").put_folder("set", folder)
    return lambda folder: request.getfixturevalue("on_hub").push(folder) and DATASET


@pytest.fixture
def reader(tmp_path):
    """Opens a source as a new start of one run does."""
    return lambda url: SourceReader(url, remote=RemoteFiles(tmp_path / "run"))


def folder_with(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def texts(source):
    return [passage.text for passage in source.passages("text")]


def test_a_url_gives_the_files_that_a_copy_on_a_disk_does(publish, reader, tmp_path):
    folder = folder_with(tmp_path / "set", {name: b"" if "empty" in name else b"text" for name in NAMES})
    url = publish(folder)

    def chosen(root, pattern):
        try:
            source = reader(f"{root}/{pattern}")
        except TrainingError as error:
            return str(error).replace(root, "").replace("/ ", " ")
        return [str(file).removeprefix(root) for file in source.files], source.counts.passed_over

    patterns = """
        * ** **/* *.txt ?.txt [ab].txt *.log data data/ dat* data/* data/** data/**/*.jsonl **/*.jsonl
        data/test-0.jsonl data/*/er **/er/* .h* empty.txt odd[1] odd[1]/*.txt odd[1]/g.md
        */test-* *.none data/_temporary
    """.split()  # noqa: SIM905
    assert {each: chosen(url, each) for each in ["", *patterns]} == {
        each: chosen(str(folder), each) for each in ["", *patterns]
    }


def test_every_kind_of_file_is_read_as_from_a_disk(publish, reader, tmp_path):
    table, columns, batches = pyarrow.Table.from_pylist(RECORDS), io.BytesIO(), io.BytesIO()
    parquet.write_table(table, columns, row_group_size=70)
    with ipc.new_file(batches, table.schema) as writer:
        writer.write_table(table, 70)
    contents = {
        "a b+é%41.jsonl": LINES,
        "b.jsonl.gz": gzip.compress(LINES),
        "c.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
        "d.parquet": columns.getvalue(),
        "e.parquet.gz": gzip.compress(columns.getvalue()),
        "f.arrow": batches.getvalue(),
    }
    source, progress = reader(publish(folder_with(tmp_path / "set", contents))), []
    assert texts(source) == [record["text"] for record in RECORDS] * len(contents)
    assert [record.fields for record in source.records(progress.append)] == RECORDS * len(contents)
    assert sum(progress) == source.size == sum(map(len, contents.values()))


def test_a_bad_record_is_named_by_its_url(s3, reader):
    with pytest.raises(TrainingError, match=f"{s3.url}/a.jsonl, line 301: not JSON"):
        texts(reader(s3.put("a.jsonl", LINES + b"{")))


def test_the_markers_that_consoles_write_for_folders_are_no_files(s3, reader):
    for name, content in {"set": "", "set/sub": "", "set/sub/a.txt": "one"}.items():
        s3.put(name, content)
    source = reader(f"{s3.url}/set")
    assert (texts(source), source.counts.passed_over) == (["one"], {})


def test_a_read_outlasts_an_outage_and_cut_connections(s3, reader):
    source, reasons = reader(s3.put("a.jsonl", LINES)), []
    s3.proxy.only, s3.proxy.throttles, s3.proxy.cuts = "bytes=[1-9]", math.inf, 2

    def tell(reason):
        reasons.append(reason)
        s3.proxy.throttles = 0

    with hub.waiting(60, tell):
        assert texts(source) == [record["text"] for record in RECORDS]
    assert reasons[0] == f"cannot read {source.path}: it is busy (HTTP 503 SlowDown)"
    assert reasons[-1] is None


def test_an_object_that_is_replaced_while_it_is_read_is_not_mixed(s3, reader):
    source = reader(s3.put("a.jsonl", LINES))
    s3.put("a.jsonl", LINES.replace(b"1", b"2"))
    with pytest.raises(ObjectChangedError):
        texts(source)
    assert reader(source.path).identity != source.identity


def test_a_later_start_needs_no_store_and_says_so(s3, reader, tmp_path):
    url = s3.put("a.txt", "one")
    first, path = reader(s3.url), RemoteFiles(tmp_path / "run").file(url)
    s3.put("b.txt", "two")
    s3.proxy.throttles, later = math.inf, RemoteFiles(tmp_path / "run")
    assert (SourceReader(s3.url, remote=later).identity, later.file(url)) == (first.identity, path)
    assert [("last listed" in each, "HTTP 503" in each) for each in later.warnings.values()] == [(True, True)]


def test_only_another_version_is_downloaded_again(s3, tmp_path):
    def fetched():
        s3.proxy.requests.clear()
        content = Path(RemoteFiles(tmp_path).file(f"{s3.url}/a")).read_text()
        return content, sum(each.startswith("GET") for each in s3.proxy.requests)

    s3.put("a", "one")
    assert [fetched(), fetched()] == [("one", 1), ("one", 0)]
    s3.put("a", "two")
    assert fetched() == ("two", 1)


def test_a_download_that_cannot_fit_is_refused_before_it_begins(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=2)
    )
    with pytest.raises(TrainingError, match=r"/a needs .* make the claim larger \(storage.size\)"):
        RemoteFiles(tmp_path).file(s3.put("a", "one"))
    assert not any(each.startswith("GET") for each in s3.proxy.requests)


def test_a_blend_file_may_be_at_a_url_and_name_urls(s3, tmp_path):
    url = s3.put("lists/blend.txt", "1 ../web 2 books/a.txt 3 gs://other/code 4 /data/local")
    entries = entries_by_split(Data(blendFile=url), RemoteFiles(tmp_path))["train"]
    paths = [f"{s3.url}/web", f"{s3.url}/lists/books/a.txt", "gs://other/code", "/data/local"]
    assert [entry.source.path for entry in entries] == paths
    with pytest.raises(TrainingError, match="line 1: the URL has a user") as raised:
        entries_by_split(Data(blendFile=s3.put("bad.txt", "s3://me:hunter2@web")), RemoteFiles(tmp_path))
    assert "hunter2" not in str(raised.value)


def test_a_data_set_stays_at_its_commit_when_the_branch_moves(on_hub, reader, tmp_path):
    on_hub.push(folder_with(tmp_path / "set", {"a/1.txt": b"one", "b/1.txt": b"two"}))
    assert texts(reader(f"{DATASET}/a")) == ["one"]
    second = on_hub.push(folder_with(tmp_path / "set", {"a/1.txt": b"uno", "b/1.txt": b"dos"}))
    assert (texts(reader(f"{DATASET}/b")), texts(reader(f"{DATASET}@{second}/b"))) == (["two"], ["dos"])
    on_hub.is_down = True
    assert len(reader(DATASET).files) == 2


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://datasets/team/absent", "the hub has no data set team/absent"),
        (f"{DATASET}@v9", "has no such revision"),
        (f"{DATASET}/absent", f"there is no file in {DATASET}/absent"),
        (DATASET, "is gated"),
    ],
)
def test_what_no_wait_could_mend_fails_at_once(url, words, on_hub, tmp_path):
    on_hub.push(folder_with(tmp_path / "set", {"a.txt": b"one"}))
    on_hub.token = "hf_another"
    (entry,) = entries_by_split(Data(sources=[{"path": url}]), RemoteFiles(tmp_path))["train"]
    with hub.waiting(600, pytest.fail), pytest.raises(TrainingError, match=words) as raised:
        texts(open_source(entry))
    assert not raised.value.cause.is_retried


@pytest.mark.parametrize("request_path", ["/revision/", "/tree/", "/resolve/"])
def test_a_busy_hub_is_asked_again_after_growing_pauses(request_path, on_hub, reader, tmp_path):
    on_hub.push(folder_with(tmp_path / "set", {"a.txt": b"one"}))
    on_hub.busy, on_hub.busy_for, reasons = 3, request_path, []
    with hub.waiting(60, reasons.append):
        assert texts(reader(DATASET)) == ["one"]
    assert [bool(reason and "busy (HTTP 429)" in reason) for reason in reasons] == [True, True, True, False]


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": 300},
        lambda: {"Retry-After": formatdate(time.time() + 300, usegmt=True)},
        lambda: {"RateLimit": '"api";r=0;t=300'},
    ],
)
def test_a_command_does_not_sit_out_a_pause_and_nor_does_a_run_past_its_deadline(headers, on_hub, tmp_path):
    on_hub.push(folder_with(tmp_path / "model", {"config.json": b"{}"}))
    on_hub.busy, on_hub.busy_for, on_hub.busy_headers = math.inf, "config.json", headers()
    repository = Repository.on_hub(mock.NAME, cache=tmp_path / "cache")
    with pytest.raises(HubUnreachableError, match="which is busy") as busy:
        repository.fetch("config.json")
    assert busy.value.retry_after == pytest.approx(300, abs=10)
    with (
        hub.waiting(200, pytest.fail),
        pytest.raises(TrainingError, match="allows a wait of 200 s") as raised,
    ):
        hub.patiently(lambda: repository.fetch("config.json"))
    assert (raised.value.cause, raised.value.is_final) == (Cause.DOWNLOAD_FAILED, True)
