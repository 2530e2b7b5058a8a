"""`kubetron data prepare`, run as a user runs it."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.vocabulary import write_wordpiece

COMMAND = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "data", "prepare"]
BYTES = ["--tokenizer=bytes", "--output=out/web"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("ab")


def prepare(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)


def records(count):
    return "".join(json.dumps({"text": f"{number} " * 50}) + "\n" for number in range(count))


def written(folder):
    return {path.name: path.read_bytes() for path in folder.glob("out/*")}


def test_files_and_folders_become_documents_in_order(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "b.jsonl").write_text('{"body": "c"}\n{"body": "d"}\n')
    done = prepare("a.txt", "more", "--text-field=body", *BYTES)
    assert done.stdout == "out/web.bin and .idx: 3 documents, 7 tokens\n"
    assert "100%" in done.stderr
    assert np.fromfile("out/web.bin", np.uint16).tolist() == [97, 98, 256, 99, 256, 100, 256]


def test_the_files_are_the_same_for_any_number_of_workers(tmp_path):
    (tmp_path / "big.jsonl").write_text(records(30_000))  # more batches than are ever in flight
    prepare("big.jsonl", "--workers=1", *BYTES).check_returncode()
    alone = written(tmp_path)
    prepare("big.jsonl", "--workers=3", "--overwrite", *BYTES).check_returncode()
    assert written(tmp_path) == alone


def test_nothing_is_overwritten_unasked_or_by_a_run_that_fails(tmp_path):
    prepare("a.txt", *BYTES).check_returncode()
    before = written(tmp_path)
    (tmp_path / "bad.jsonl").write_text(records(6000) + '{"body": "a"}\n')
    assert "out/web.bin exists" in prepare("a.txt", *BYTES).stderr
    failed = prepare("bad.jsonl", "--overwrite", "--workers=2", *BYTES)
    assert failed.returncode == 1
    assert failed.stderr.endswith("line 6001: the record has no 'text' (its keys: body); set --text-field\n")
    assert written(tmp_path) == before


def test_an_interrupt_leaves_nothing_behind(tmp_path):
    (tmp_path / "big.jsonl").write_text(records(4000))
    arguments = [*COMMAND, *["big.jsonl"] * 500, "--workers=2", *BYTES]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(f.stat().st_size for f in tmp_path.glob("out/*/*.bin")):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert process.communicate()[1].endswith("interrupted\n")
    assert written(tmp_path) == {}


def test_sentences_are_sequences_and_none_is_too_long_for_megatron(tmp_path):
    write_wordpiece(tmp_path)
    (tmp_path / "a.txt").write_text('A b. "C d?" E\nf\n\ng. ' + "h " * 600)
    done = prepare(
        "a.txt", "--output=a", "--tokenizer=wordpiece", "--tokenizer-path=vocab.txt", "--sentences"
    )
    assert "6 sentences" in done.stdout
    assert np.fromfile("a.idx", np.int32, 6, offset=34).tolist() == [3, 5, 2, 2, 512, 88]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.txt", *BYTES], "absent.txt: No such file"),
        (["a.txt", "--output=a"], "needs --tokenizer-path"),
        (
            ["a.txt", "--output=a", "--tokenizer-path=."],
            "--tokenizer-path: cannot load . as type huggingface",
        ),
        (["a.txt", "--sentences", *BYTES], "use --tokenizer wordpiece"),
        (["a.txt", "--tokenizer=bytes", "--output=out/"], "is a folder"),
        (["a.txt", "--tokenizer=bytes", "--output=a.txt/web"], "a.txt: File exists"),
    ],
)
def test_a_mistake_is_one_line_and_exit_1(arguments, words):
    failed = prepare(*arguments)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert words in failed.stderr


def test_an_error_names_options_and_leaves_the_users_own_words_alone(tmp_path):
    (tmp_path / "data.sources.txt").write_text("")
    assert prepare("data.sources.txt", *BYTES).stderr.endswith(
        "data.sources.txt has no text; remove it from the inputs\n"
    )
