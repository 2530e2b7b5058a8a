"""`kubetron data prepare --format chat`, run as a user runs it."""

import subprocess
import sys

import pytest

from tests.support.chat import PLAIN, write_tokenizer

COMMAND = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "data", "prepare"]


def prepare(folder, *arguments):
    words = [*COMMAND, "chat.csv", "--output=out/chat", "--tokenizer-path=./tokenizer", *arguments]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)


def test_it_says_what_it_wrote_and_what_it_left_out(tmp_path):
    write_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "own.jinja").write_text("{{ mood }}" + PLAIN)
    (tmp_path / "chat.csv").write_text("prompt,completion,label\n2+2?,4,True\n2+2?,five,False\n")
    done = prepare(
        tmp_path, "--format=chat", "--chat-template=own.jinja", '--chat-template-arguments={"mood": "ok"}'
    )
    assert done.stdout == "out/chat: 1 file, 2 records, 1 example, 27 tokens, of which 2 are learned\n"
    assert "1 of 2 records are marked as not to be learned" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--chat-template=own.jinja"], "add --format chat"),
        (["--format=chat", "--chat-template-arguments=mood=ok"], "is no JSON object"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(arguments, words, tmp_path):
    done = prepare(tmp_path, *arguments)
    assert done.returncode
    assert words in done.stderr
