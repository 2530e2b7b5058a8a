"""What kubectl makes of a YAML value that has no quotes."""

import re
from contextlib import suppress
from math import isfinite

type Scalar = str | bool | int | float | None

_TRUE = ("y", "yes", "true", "on")
_FALSE = ("n", "no", "false", "off")
_WORDS: dict[str, Scalar] = {
    spelling: value
    for words, value in ((_TRUE, True), (_FALSE, False), (("", "~", "null"), None))
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_PREFIXED = re.compile(r"[-+]?0([bB][01]+|[oO][0-7]+|[xX][0-9a-fA-F]+)")
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def read_plain(text: str) -> Scalar:
    """Dates and `1:30` stay text. Raises ValueError for `.inf` and `.nan`, which JSON lacks."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(f"{text} is not a finite number")
    digits = text.replace("_", "")
    for pattern, base in ((_OCTAL, 8), (_PREFIXED, 0), (_INTEGER, 10)):
        if pattern.fullmatch(digits) and -(2**63) <= (whole := int(digits, base)) < 2**64:
            return whole if whole < 2**63 else float(whole)
    with suppress(ValueError):  # after a leading dot, an underscore must stand between digits
        if _FLOAT.fullmatch(digits) and isfinite(number := float(text if text[0] == "." else digits)):
            return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def needs_quotes(text: str) -> bool:
    return bool(_NOT_FINITE.fullmatch(text)) or read_plain(text) != text
