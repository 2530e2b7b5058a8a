"""What a path of data says by its spelling alone. The rules and the trainer's listing both ask."""

import re
from pathlib import PurePath

WILDCARD = re.compile(r"[*?\[]")
SPLIT_WORDS = {
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testset", "evalset", "devtest"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "validset", "valset", "devset"), "validation"),
    **dict.fromkeys(("heldout", "holdout"), "validation"),
    **dict.fromkeys(("train", "training", "trainset"), "train"),
}


def folder_of_glob[P: PurePath](path: P) -> P:
    """The folder that holds all that a glob can match. A path without wildcards is its own."""
    return next(each for each in (path, *path.parents) if not WILDCARD.search(str(each)))


def climbs_from_wildcard(path: str) -> bool:
    """Whether `..` follows a wildcard. `a/**/../b` looks as if it lay in `a`, and matches `b` beside it."""
    found = WILDCARD.search(path)
    return found is not None and ".." in path[found.start() :].split("/")


def split_named_by(name: PurePath, alone: bool = False) -> str | None:
    """The split that a file's path within a data set names, as data/test-00000-of-00002.parquet does.

    A folder or file that has no other word decides first. With `alone`, nothing else does.
    """
    for part in name.parts:
        if split := SPLIT_WORDS.get(re.sub(r"([-_\d]|-of-)*(\..*)?$", "", part.lower(), count=1)):
            return split
    for part in () if alone else reversed(name.parts):
        words = re.split(r"[\W\d_]+", part.lower())
        if split := next((split for word, split in SPLIT_WORDS.items() if word in words), None):
            return split
    return None
