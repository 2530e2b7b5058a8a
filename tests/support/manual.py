"""The examples in the manual: its blocks of YAML, and the commands that it shows."""

import re
import shlex
from textwrap import dedent

from tests.support.recipes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SHELL_OPERATOR = re.compile(r"[|&;]+|[0-9]?>.*|<|<<.*")


def blocks(*languages):
    """By page and line."""
    found = {}
    for page in PAGES:
        text = page.read_text()
        for match in FENCE.finditer(text):
            if match[1] in languages:
                found[f"{page.name}:{text.count('\n', 0, match.start()) + 1}"] = dedent(match[2])
    return found


def commands(program):
    """The words after `program`, a pattern, wherever a block or a sentence shows it being called."""
    lines = [line for block in blocks("sh", "bash").values() for line in _lines(block)]
    lines += [line[2:] for block in blocks("console").values() for line in _lines(block) if line[:2] == "$ "]
    for page in PAGES:
        spans = re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text()))
        lines += [" ".join(span.replace("\\|", "|").split()) for span in spans]
    call = re.compile(rf"(?:^|[|&;(] ?|cluster\.sh run )(?:\w+=\S+ )*(?:\S*/bin/)?(?:{program}) (?=(.*))")
    calls = {match[1] for line in lines for match in call.finditer(line.strip())}
    return sorted({_until_an_operator(shlex.split(text, comments=True)) for text in calls})


def _lines(block):
    return block.replace("\\\n", " ").splitlines()


def _until_an_operator(words):
    end = next((index for index, word in enumerate(words) if SHELL_OPERATOR.fullmatch(word)), None)
    return tuple(words[:end])
