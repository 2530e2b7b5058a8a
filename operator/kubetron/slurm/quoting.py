"""Quotes text for bash and for sbatch.

It stays on one line, since sbatch takes options from lines that bash would see as quoted.
"""

import os
import re
import shlex
from collections.abc import Iterable


def for_bash(text: object) -> str:
    word = str(text)
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def words_for_bash(words: Iterable[object]) -> str:
    return " ".join(map(for_bash, words))


def for_directive(option: str) -> str:
    """Quotes an option for an #SBATCH line, where a backslash is an escape within any quotes."""
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w@%+=:,./-]*", value, re.ASCII):
        return option
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}="{escaped}"'
