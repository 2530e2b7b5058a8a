"""Kubernetes' quantities, such as 500m and 2Ti."""

import re
from fractions import Fraction
from functools import lru_cache
from math import ceil

ONE = 1000

QUANTITY = re.compile(
    r"\+?(\d{1,64}(?:\.\d{0,64})?|\.\d{1,64})(?:[eE]([-+]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?"
)
SUFFIXES = {suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)} | {
    f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)
}


@lru_cache(maxsize=4096)
def thousandths(quantity: str) -> int:
    """The quantity in thousandths, rounded up as Kubernetes does. Raises ValueError."""
    if not (match := QUANTITY.fullmatch(quantity.strip())):
        raise ValueError(f"{quantity!r} is not a quantity")
    number, exponent, suffix = match.groups()
    return ceil(Fraction(number) * Fraction(10) ** int(exponent or 0) * SUFFIXES[suffix or " "] * ONE)


def quantity_text(amount: int) -> str:
    """So many thousandths as a quantity, exactly, with a suffix where one is usual: 500m, 2048, 12Gi."""
    if amount % ONE:
        return f"{amount}m"
    for suffix in ("Pi", "Ti", "Gi", "Mi", "P", "T", "G", "M"):
        if amount and amount % (SUFFIXES[suffix] * ONE) == 0:
            return f"{amount // (SUFFIXES[suffix] * ONE)}{suffix}"
    return str(amount // ONE)
