"""Signs the pickles in torch's object collectives, which Megatron and torch.distributed.checkpoint use too.

`all_gather_object`, `gather_object`, `broadcast_object_list`, `scatter_object_list` and `send_object_list`
all pickle through one private name of torch's, and unpickle through another.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from torch.distributed import distributed_c10d

from kubetron_trainer.signing import dump_signed, load_signed

SUBJECT = "an object from another rank"


@dataclass(frozen=True)
class SignedPickleFile:
    """A stand-in for both `pickle.Pickler` and `pickle.Unpickler`, over a file that holds one object."""

    key: bytes
    file: BinaryIO

    def dump(self, value: object) -> None:
        self.file.write(dump_signed(self.key, SUBJECT, value))

    def load(self) -> Any:
        return load_signed(self.key, SUBJECT, self.file.read())


def sign_with(key: bytes) -> None:
    """From here on, this process signs each object that it sends, and loads none that is not signed."""
    signed: Any = partial(SignedPickleFile, key)
    distributed_c10d._pickler = distributed_c10d._unpickler = signed
