from pathlib import Path

import pytest

from kubetron_trainer.data.counts import SourceCounts
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.errors import TrainingError

SHARDS = "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet"
HELD_OUT = "data/test-00000-of-00001-a09b.parquet data/validation-00000-of-00001.parquet"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names, folder="set"):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("some text")


def listed(path, held_out=False):
    return " ".join(str(file).removeprefix("set/") for file in SourceReader(Path(path), held_out).files)


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (
            SHARDS,
            f"{HELD_OUT} README.md LICENSE .gitattributes dataset_infos.json load.py figure.png urls.txt",
        ),
        (
            "train/data-00000-of-00001.arrow",
            "dataset_dict.json train/state.json train/dataset_info.json "
            "train/cache-3fa9.arrow test/data-0.arrow",
        ),
        ("year=1/part-00000 year=2/part-00000", "_SUCCESS ._SUCCESS.crc _committed_12 _metadata"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz wget-log a.log"),
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw LICENSE-apache.txt Readme_first.md"),
        ("book.txt web.jsonl", "README.md train.py"),
        ("train_sft-0.parquet", "test_sft-0.parquet"),
        ("train-v2.0.json", "dev-v2.0.json"),
        ("trainset.jsonl", "testset.jsonl devtest.jsonl heldout.jsonl"),
        ("all.jsonl latest.jsonl", "all_test.jsonl b.jsonl.incomplete"),
        ("train/unit_test.jsonl train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("_intro.txt a/z.md license-law.txt logs/a.txt notice.csv test-pilots.txt", "test.txt .DS_Store"),
    ],
)
def test_a_folder_gives_its_data_in_order_and_reports_all_else(data, others):
    make(f"{others} {data}")
    assert listed("set") == data
    assert sorted(SourceReader(Path("set")).counts.passed_over) == sorted(others.split())
    for name in others.split():
        assert listed(f"set/{name}") == name


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        ("data/train-*", SHARDS),
        ("*", SHARDS),
        ("**", SHARDS),
        ("**/*.parquet", SHARDS),
        ("d?ta/*-0000[1-9]-of*", SHARDS.split()[1]),
        ("data/test-*", HELD_OUT.split()[0]),
        ("*.log", "a.log"),
    ],
)
def test_a_glob_passes_over_what_it_does_not_ask_for(pattern, files):
    make(f"{SHARDS} {HELD_OUT} README.md a.log _temporary/0/part-0.parquet")
    assert listed(f"set/{pattern}") == files


def test_a_name_that_exists_is_no_pattern():
    make("a[1].txt a1.txt [2024]/b.txt 2/c.txt")
    assert listed("set/a[1].txt") == "a[1].txt"
    assert listed("set/[2024]") == listed("set/[2024]/*.txt") == "[2024]/b.txt"


def test_a_source_for_evaluation_keeps_its_held_out_files_and_refuses_a_whole_data_set():
    make(f"{HELD_OUT} README.md")
    assert listed("set", held_out=True) == HELD_OUT
    with pytest.raises(TrainingError, match=r"set has only README.md .* \(validation or test data\)"):
        listed("set")
    make(SHARDS)
    with pytest.raises(TrainingError, match="holds training files beside data/test-0"):
        listed("set", held_out=True)


def test_a_snapshot_is_read_through_its_links_and_the_cache_around_it_is_refused():
    make("blobs/4d7a snapshots/1/README.md")
    Path("set/snapshots/1/train.txt").symlink_to("../../blobs/4d7a")
    assert listed("set/snapshots/*") == "snapshots/1/train.txt"
    with pytest.raises(TrainingError, match="name a folder in snapshots/"):
        listed("set")
    Path("set/blobs/4d7a").unlink()
    with pytest.raises(FileNotFoundError, match=r"train\.txt"):
        listed("set/snapshots/1")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("set/*.csv", "no file matches set/"),
        ("set/**/../other", "has .. after a wildcard"),
        ("set/a", "no file in"),
    ],
)
def test_a_path_that_gives_nothing_or_leaves_its_folder_is_refused(path, words):
    make("b.txt")
    Path("set/a").mkdir()
    with pytest.raises(TrainingError, match=words):
        listed(path)


def test_a_link_in_a_circle_is_named():
    make("a/b.txt")
    Path("set/a/up").symlink_to("..")
    with pytest.raises(OSError, match=r"a folder that holds it.*set/a/up"):
        listed("set")


def test_counts_are_recalled_without_a_read_and_say_what_was_left_out(tmp_path):
    make("README.md")
    Path("set/a.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": ""}\n')
    Path("set/b.csv").write_text("id,text\n")
    first = SourceReader(Path("set"))
    assert len(list(first.passages("text"))) == 1
    first.save_counts(tmp_path)
    Path("set/c.jsonl").touch()
    second = SourceReader(Path("set"))
    second.recall_counts(tmp_path)
    assert second.identity == first.identity
    passed_over = {"README.md": "a card or licence", "c.jsonl": "empty"}
    assert second.counts == SourceCounts(files=2, passed_over=passed_over, records=3, left_out={"noText": 2})
    assert list(second.counts.describe_left_out()) == [
        "passed over README.md (a card or licence), c.jsonl (empty); to read such a file, name it itself",
        "passed over 2 of 3 records, whose text is empty or null",
    ]
