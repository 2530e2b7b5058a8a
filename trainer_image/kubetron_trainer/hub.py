"""Downloads a model's files to the run's volume, and gives each failure its cause. It imports no torch."""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from kubetron.huggingface.hub import TEMPLATE_FOLDER, HubRefusedError, HubUnreachableError, Repository
from kubetron.recipe.pod_contract import CACHE_FOLDER, NAMESPACE_VARIABLE, STORAGE_MOUNT
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.run_dir import RunDir

_CONNECTIONS = 8
_ABANDONED_SECONDS = 600
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATE_FOLDER}/*.jinja"),
)


def tokenizer_files(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that make up its tokenizer."""
    return sorted(name for name in names if any(fnmatchcase(name, each) for each in _TOKENIZER_FILES))


def cache_for(run_dir: RunDir) -> Path | None:
    """The download cache that one namespace's runs on a volume share. No other namespace's reads it.

    Elsewhere, or given HF_HUB_CACHE, it is None, which stands for the hub library's own.
    """
    if not run_dir.is_on_pvc or "HF_HUB_CACHE" in os.environ:
        return None
    # A command that someone runs in a pod has no launcher, and goes by where the run is.
    top = os.environ.get(NAMESPACE_VARIABLE) or Path(*run_dir.path.relative_to(STORAGE_MOUNT).parts[:1])
    return Path(STORAGE_MOUNT, top, CACHE_FOLDER, "huggingface")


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
