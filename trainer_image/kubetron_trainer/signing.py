"""Signatures under a run's key, and the pickles that carry one."""

import hmac
import pickle
from typing import Any

SIGNATURE_BYTES = 32


class SignatureError(Exception):
    """Bytes from the network that no holder of the run's key has signed."""


def sign(key: bytes, subject: str, data: bytes | memoryview = b"") -> bytes:
    """The HMAC-SHA256 of `data`, good for that subject alone. One that is never sent can serve as a key."""
    return hmac.digest(hmac.digest(key, subject.encode(), "sha256"), data, "sha256")


def dump_signed(key: bytes, subject: str, value: object) -> bytes:
    """Pickles a value, with its signature in front."""
    data = pickle.dumps(value)
    return sign(key, subject, data) + data


def load_signed(key: bytes, subject: str, signed: bytes) -> Any:
    """Unpickles what `dump_signed` made with that key and subject. Raises SignatureError for all else."""
    signature, data = signed[:SIGNATURE_BYTES], memoryview(signed)[SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, sign(key, subject, data)):
        raise SignatureError(
            f"{subject} is not signed with the run's key, and was not loaded; "
            "check who else can reach the ranks' ports"
        )
    return pickle.loads(data)
