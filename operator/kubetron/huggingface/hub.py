"""Tells a folder from a hub id, and fetches a model's files from either.

Each failure says whether a retry could help, and none holds the token.
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

TIMEOUT_SECONDS = 60
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EIO, errno.ESTALE)
TOKEN_FIELD = "huggingface.tokenSecretRef"
TEMPLATE_FOLDER = "additional_chat_templates"  # where transformers keeps those that have a name


class HubRefusedError(Exception):
    """A model's files are absent, forbidden or wrong, so no retry would help. The message says the fix."""


class HubUnreachableError(Exception):
    """The hub is busy or did not answer, so a retry may help."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds that the hub has asked to be left alone for."""


class _BusyError(Exception):
    """An answer that asks for a pause, with its seconds."""


@dataclass(frozen=True)
class Repository:
    """A model's files, at one commit of the hub or in a folder."""

    name: str
    """A hub id, or a folder's path."""
    files: frozenset[str]
    commit: str | None = None
    """None for a folder."""
    cache: Path | None = None
    """None for the hub library's own."""

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        try:
            entries = [*folder.iterdir(), *folder.glob(f"{TEMPLATE_FOLDER}/*")]
            return cls(str(folder), frozenset(entry.relative_to(folder).as_posix() for entry in entries))
        except OSError as error:
            fix = "give the folder that holds config.json"
            raise HubRefusedError(f"cannot read {folder} ({error.strerror}); {fix}") from None

    @classmethod
    def on_hub(cls, name: str, revision: str | None = None, cache: Path | None = None) -> Self:
        from huggingface_hub import HfApi, constants, try_to_load_from_cache

        if constants.HF_HUB_OFFLINE:
            config = try_to_load_from_cache(name, "config.json", cache, revision)
            if not isinstance(config, str):
                raise HubRefusedError(f"{name} is not in the cache; unset HF_HUB_OFFLINE, or give a folder")
            snapshot = Path(config).parent
            return cls(name, cls.in_folder(snapshot).files, snapshot.name, cache)
        with wrap_hub_errors(name):
            info = HfApi().model_info(name, revision=revision or "main", timeout=TIMEOUT_SECONDS)
        return cls(name, frozenset(file.rfilename for file in info.siblings or []), info.sha, cache)

    def fetch(self, file: str) -> Path:
        """The path of one file, which is downloaded if the cache lacks it.

        A file is in the cache whole or not at all, and of several processes only one downloads it.
        """
        if file not in self.files:
            raise HubRefusedError(f"{self.name} has no {file}; check that it holds the whole model")
        if self.commit is None:
            return Path(self.name, file)
        from huggingface_hub import hf_hub_download

        with wrap_hub_errors(self.name):
            return Path(hf_hub_download(self.name, file, revision=self.commit, cache_dir=self.cache))


def is_path(name: str) -> bool:
    """Whether `name` is spelled as a path, which no hub id is. This does not look at the disk."""
    return name.startswith(("/", "."))


def is_local(name: str, root: Path = Path(), *, with_file: str | None = None) -> bool:
    """Whether `name` means a file or folder, and not a hub id.

    A name such as `org/model` could be either, and is local if it exists under `root`. Given `with_file`,
    only a folder that holds that file counts, so that another folder of the same name does not hide a model.
    """
    if is_path(name):
        return True
    return (root / name / with_file).is_file() if with_file else (root / name).exists()


def open_repository(name: str, revision: str | None, root: Path, cache: Path | None = None) -> Repository:
    """The model that a hub id or a folder names. `root` is where a relative folder lies."""
    if not is_local(name, root, with_file="config.json"):
        return Repository.on_hub(name, revision, cache)
    if revision:
        raise HubRefusedError(
            f"{root / name} is a folder, and has no revision {revision}; remove the revision"
        )
    return Repository.in_folder(root / name)


@contextmanager
def wrap_hub_errors(name: str, token_field: str = TOKEN_FIELD, kind: str = "model") -> Iterator[None]:
    """Turns the hub library's errors about `name` into ours, with a fix and without the token."""
    from huggingface_hub import get_session, get_token

    if _raise_if_busy not in (hooks := get_session().event_hooks["response"]):
        hooks.append(_raise_if_busy)
    endpoint = os.environ.get("HF_ENDPOINT", "the hub").rpartition("@")[2]
    token, setting = get_token(), f"{token_field} (outside a cluster, HF_TOKEN)"
    if token and not (token.isascii() and token.isprintable()):  # the HTTP client would quote it in its error
        raise HubRefusedError(f"the token has characters that no token has; check {setting}")
    try:
        yield
    except _BusyError as busy:
        status, seconds = busy.args
        reason = f"HTTP {status}" + (f", and it asks for a pause of {seconds:.0f} s" if seconds else "")
        message = (
            f"cannot download {name} from {endpoint}, which is busy ({reason}); try later, or give a folder"
        )
        raise HubUnreachableError(message, seconds) from None
    except Exception as error:  # the library lets those of its HTTP and Xet clients through
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise
        if refusal := _refusal(error, name, setting, kind, has_token=bool(token)):
            raise HubRefusedError(refusal) from None
        words = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())
        words = re.sub(r"(?<=://)[^/@\s]*@|(?<=\S)\?\S+=\S*", "", words)  # a password, or a signed address
        reason = words.replace(token, "***") if token else words
        raise HubUnreachableError(
            f"cannot download {name} from {endpoint} ({reason[:300]}); check the network, or give a folder"
        ) from None


def _raise_if_busy(response: Any) -> None:
    """Ends a request that is asked to pause. The library would sleep for that long, unseen and many times."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    status, pause = response.status_code, response.headers.get("Retry-After", "").strip()
    if status != HTTPStatus.TOO_MANY_REQUESTS and not (pause and response.is_server_error):
        return
    limit = parse_ratelimit_headers(response.headers)
    seconds = float(limit.reset_in_seconds if limit and not limit.remaining else 0)
    with suppress(ValueError):
        seconds = int(pause) if pause.isdigit() else parsedate_to_datetime(pause).timestamp() - time.time()
    raise _BusyError(status, max(0, seconds))


def _refusal(error: Exception, name: str, setting: str, kind: str, *, has_token: bool) -> str | None:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return f"{name!r} is neither a hub id nor a folder; begin a folder with / or ./"
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if not isinstance(answer, errors.HfHubHTTPError):
        return None
    if isinstance(answer, errors.RevisionNotFoundError):
        return f"{name} has no such revision; give one of its branches, tags or commits"
    if isinstance(answer, errors.GatedRepoError):
        if has_token:
            return f"{name} is gated, and the token has no access; accept its terms, or change {setting}"
        return f"{name} is gated; accept its terms on the hub, and set {setting}"
    status = answer.response.status_code
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return (
            f"the hub has no {kind} {name}, or keeps it private (HTTP {status}); "
            f"check the id, and {'check' if has_token else 'set'} {setting}"
        )
    return None
