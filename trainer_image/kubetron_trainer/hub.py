"""Downloads a model's files to the run's volume, waits for a busy hub or store, and names each failure.

It imports no torch.
"""

import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kubetron.huggingface.hub import TEMPLATE_FOLDER, HubRefusedError, HubUnreachableError, Repository
from kubetron.recipe.pod_contract import CACHE_FOLDER, CACHE_MOUNT, NAMESPACE_VARIABLE, STORAGE_MOUNT
from kubetron.recipe.schema.data import DataCache
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.object_store import StoreUnreachableError
from kubetron_trainer.storage.run_dir import RunDir

_CONNECTIONS = 8
_ABANDONED_SECONDS = 600
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATE_FOLDER}/*.jinja"),
)


class _Patience(NamedTuple):
    seconds: float
    tell: Callable[[str | None], None]


_patience: list[_Patience] = []  # the last one holds, in every thread


@contextmanager
def waiting(seconds: float, tell: Callable[[str | None], None] = lambda reason: None) -> Iterator[None]:
    """Has each download in the block wait that long for a hub or a store that is busy or unreachable.

    `tell` is given the reason before each pause, and None when the wait is over.
    """
    _patience.append(_Patience(seconds, tell))
    try:
        yield
    finally:
        _patience.pop()


def patiently[T](request: Callable[[], T], otherwise: float = 0) -> T:
    """Repeats a request, with growing pauses and none shorter than the hub asks for.

    Outside `waiting`, as in a command that someone watches, it does so for `otherwise` seconds.
    """
    seconds, tell = _patience[-1] if _patience else (otherwise, lambda reason: None)
    deadline, pauses = None, 0
    try:
        while True:
            try:
                return request()
            except (HubUnreachableError, StoreUnreachableError) as error:
                deadline = deadline or time.monotonic() + seconds
                left, asked = deadline - time.monotonic(), getattr(error, "retry_after", 0)
                if left <= asked and _patience and seconds:
                    message = f"{error}; recovery.deadlines.download allows a wait of {seconds:.0f} s"
                    raise TrainingError(Cause.DOWNLOAD_FAILED, message, is_final=True) from None
                if left <= asked:
                    raise
                reason = str(error).rpartition("; ")[0]
            growing = min(FIRST_PAUSE_SECONDS * 2 ** min(pauses, 16), LONGEST_PAUSE_SECONDS)
            pause, pauses = min(left, max(asked, growing) + random.random() * growing / 2), pauses + 1
            print(f"{reason}; trying again in {pause:.0f} s", file=sys.stderr, flush=True)
            tell(reason)
            time.sleep(pause)
    finally:
        if pauses:
            tell(None)


class PatientRepository(Repository):
    """A repository whose downloads wait for the hub."""

    def fetch(self, file: str) -> Path:
        return patiently(partial(super().fetch, file))


def tokenizer_files(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that make up its tokenizer."""
    return sorted(name for name in names if any(fnmatchcase(name, each) for each in _TOKENIZER_FILES))


def cache_for(run_dir: RunDir) -> Path | None:
    """The download cache that one namespace's runs on a volume share. No other namespace's reads it.

    Elsewhere, or given HF_HUB_CACHE, it is None, which stands for the hub library's own.
    """
    if not run_dir.is_on_pvc or "HF_HUB_CACHE" in os.environ:
        return None
    return Path(STORAGE_MOUNT, _namespace_of(run_dir), CACHE_FOLDER, "huggingface")


def shared_tokens_for(run_dir: RunDir, recipe: Recipe) -> Path | None:
    """The folder in which runs share tokenized data, if this one does. Each namespace has its own."""
    cache = recipe.data.cache or DataCache()
    if not run_dir.is_on_pvc:
        return Path(cache.path).expanduser().absolute() if cache.path else None
    if not (cache.claim_name or recipe.storage.claim_name):
        return None
    root = CACHE_MOUNT if recipe.cache_volume else STORAGE_MOUNT
    return Path(root, _namespace_of(run_dir), CACHE_FOLDER, "tokens")


def _namespace_of(run_dir: RunDir) -> str | Path:
    """A command that someone runs in a pod has no launcher, and goes by where the run is."""
    return os.environ.get(NAMESPACE_VARIABLE) or Path(*run_dir.path.relative_to(STORAGE_MOUNT).parts[:1])


def fetch_all(repository: Repository, names: Iterable[str]) -> list[Path]:
    """Downloads several files side by side, and returns their paths."""
    names = sorted(set(names))
    if repository.commit is None:
        return [repository.fetch(name) for name in names]
    _remove_abandoned(repository.fetch("config.json").parents[2] / "blobs")
    pool, paths = ThreadPoolExecutor(_CONNECTIONS), []
    try:
        for path in pool.map(repository.fetch, names):
            atomic.sync(path)  # the library does not, and a crash could leave a file of zeros under its name
            paths.append(path)
            print(
                f"{repository.name}: {path.name} is in the cache ({len(paths)} of {len(names)})", flush=True
            )
    finally:
        pool.shutdown(cancel_futures=True)
    return paths


@contextmanager
def wrap_errors(field: str) -> Iterator[None]:
    """Gives each failure the cause that says whether a restart could mend it."""
    try:
        yield
    except HubRefusedError as error:
        raise TrainingError(Cause.BAD_CONFIGURATION, f"{field}: {error}") from None
    except HubUnreachableError as error:
        raise TrainingError(Cause.DOWNLOAD_FAILED, f"{field}: {error}") from None
    except OSError as error:
        message = f"{field}: {error}; check that the volume is readable, writable and has room (storage.size)"
        raise TrainingError(Cause.STORAGE_ERROR, message) from error


def _remove_abandoned(blobs: Path) -> None:
    """A download that was killed leaves its part behind, and is not resumed."""
    for part in blobs.glob("*.incomplete"):
        with suppress(OSError):  # another run's download has just ended, or the cache is read-only
            if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()
