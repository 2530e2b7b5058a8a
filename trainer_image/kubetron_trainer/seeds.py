"""Random streams that are named by what they are for, so that none depends on what was drawn before."""

from hashlib import blake2b


def derive(seed: int, *purpose: str | int, bits: int = 62) -> int:
    """Returns the seed of one purpose. A run resumes exactly only if its purposes never change."""
    digest = blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - bits)
