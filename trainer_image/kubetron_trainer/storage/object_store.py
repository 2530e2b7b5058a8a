"""Reads and writes objects by their `s3://`, `gs://` or `az://` URLs, through obstore.

Credentials come from the environment, where a Secret's keys and a pod's cloud identity both arrive. obstore
retries a request that is throttled or cut. Its errors quote signed URLs and the server's answer, which names
the key, so no word of theirs is passed on but the status and its code.

obstore's threads do not survive a fork: a process that has used a client must spawn those that use one.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import certifi
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from kubetron.recipe.schema.runtime import ObjectStore
from kubetron.recipe.schema.urls import split_url, why_unusable
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic

CONNECTIONS = 16
PART_BYTES = 8 << 20
STRETCH_BYTES = 64 * PART_BYTES  # what a download that is killed may have to fetch again
RETRY_SECONDS = 60
_MOST_PARTS = 10_000  # of an upload to S3
_SILENT_SECONDS = 60

type _Bucket = S3Store | GCSStore | AzureStore


class _Cloud(NamedTuple):
    """What tells one kind of store from the others."""

    client: type[_Bucket]
    keys: str
    """The usual variables, for a message."""
    credentials: re.Pattern[str]
    """The variables of which any one keeps obstore from asking the machine's metadata server."""
    endpoints: tuple[str, ...]
    """The variables that name another server."""


_CLOUDS = {
    "s3": _Cloud(
        S3Store,
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        re.compile(r"AWS_(ACCESS_KEY_ID|SKIP_SIGNATURE|WEB_IDENTITY_TOKEN_FILE|CONTAINER_CREDENTIALS_\w+)"),
        ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"),
    ),
    "gs": _Cloud(
        GCSStore,
        "GOOGLE_SERVICE_ACCOUNT_KEY",
        re.compile(r"GOOGLE_(SERVICE_ACCOUNT\w*|APPLICATION_CREDENTIALS|BEARER_TOKEN|SKIP_SIGNATURE)"),
        ("GOOGLE_BASE_URL",),
    ),
    "az": _Cloud(
        AzureStore,
        "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
        re.compile(r"AZURE_\w*(KEY|TOKEN|TOKEN_FILE|SECRET|SKIP_SIGNATURE|USE_EMULATOR|USE_AZURE_CLI)"),
        ("AZURE_STORAGE_ENDPOINT",),
    ),
}
_NETWORK_FAULTS = {
    "certificate": "its certificate is not trusted; SSL_CERT_FILE can name the authority's",
    "dns error": "its name does not resolve",
    "refused": "the connection was refused",
    "timed ?out": "it did not answer in time",
}
_METADATA_SERVER = re.compile(r"/latest/api/token|/computeMetadata/|/metadata/identity/")
_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class StoreError(TrainingError):
    """A request to a store has failed. The message names the URL and a fix, and holds no credential."""


class StoreUnreachableError(StoreError):
    """The store is busy or does not answer, so a later try may succeed."""


class ObjectMissingError(StoreError):
    """The bucket has no such object."""


class ObjectChangedError(StoreError):
    """The object is not the one that was listed."""


class StoredObject(NamedTuple):
    """One version of an object."""

    url: str
    size: int
    version: str
    """Its ETag."""


class StoreClient:
    """A client of every bucket that a recipe's `objectStore` and the environment give access to.

    Threads may share one. A request is retried for `retry_seconds`, and then raises `StoreUnreachableError`.
    """

    def __init__(self, settings: ObjectStore | None = None, retry_seconds: float = RETRY_SECONDS) -> None:
        self._settings, self._retry_seconds = settings or ObjectStore(), retry_seconds
        self._buckets: dict[tuple[str, str], _Bucket] = {}

    def find(self, url: str) -> StoredObject | None:
        """The object of exactly this name, if there is one."""
        with suppress(ObjectMissingError), self._asking("read", url) as (bucket, key):
            return _described(url, bucket.head(key)) if key else None
        return None

    def objects(self, url: str) -> list[StoredObject]:
        """All that is in a folder, at any depth, in the order of the URLs."""
        found = self._list(url, lambda bucket, key: bucket.list(key, chunk_size=1000).collect())
        return _without_markers(url, found)

    def children(self, url: str) -> tuple[list[StoredObject], list[str]]:
        """The objects that are in a folder itself, and the URLs of the folders there."""
        found = self._list(url, lambda bucket, key: bucket.list_with_delimiter(key))
        folders = sorted(_in_bucket_of(url, prefix) for prefix in found["common_prefixes"])
        return _without_markers(url, found["objects"]), folders

    def read(self, url: str) -> bytes:
        """A small object, whole."""
        with self._asking("read", url) as (bucket, key):
            return bytes(bucket.get(key).bytes())

    def read_range(self, stored: StoredObject, start: int, end: int) -> memoryview:
        """Those bytes of that very version, or `ObjectChangedError`."""
        with self._asking("read", stored.url) as (bucket, key):
            answer = bucket.get(key, options={"range": (start, end), "if_match": stored.version or None})
            if _described(stored.url, answer.meta) != stored:  # not every server heeds the condition
                raise _changed(stored.url)
            return memoryview(answer.bytes())

    def download(
        self, files: Mapping[Path, StoredObject], advance: Callable[[int], None] = lambda count: None
    ) -> None:
        """Fetches objects to files, side by side and in ranges. `advance` is told of the bytes as they come.

        A file appears whole or not at all. A download that was killed goes on from its last whole stretch.
        """
        lock = Lock()

        def tell(count: int) -> None:
            with lock:
                advance(count)

        with ThreadPoolExecutor(CONNECTIONS) as by_file, ThreadPoolExecutor(CONNECTIONS) as by_part:
            try:
                _run_all(by_file, (partial(self._download, *each, by_part, tell) for each in files.items()))
            finally:
                by_file.shutdown(wait=False, cancel_futures=True)
                by_part.shutdown(cancel_futures=True)

    def write(self, url: str, content: bytes) -> None:
        """Writes a small object, which a reader sees whole or not at all."""
        with self._asking("write", url) as (bucket, key):
            bucket.put(key, content, use_multipart=False)

    def create(self, url: str, content: bytes) -> bool:
        """Writes a small object unless there is one. Of several writers, only one is answered True."""
        with self._asking("write", url) as (bucket, key):
            try:
                bucket.put(key, content, mode="create")
            except exceptions.AlreadyExistsError:
                return False
        return True

    def upload(self, url: str, content: Path | Iterable[bytes], size: int) -> None:
        """Writes a file, or a stream of `size` bytes, in parts. A reader sees it whole or not at all."""
        part = max(PART_BYTES, -(-size // _MOST_PARTS))
        with self._asking("write", url) as (bucket, key):
            bucket.put(key, content, chunk_size=part, use_multipart=size > part, max_concurrency=CONNECTIONS)

    def delete(self, urls: Iterable[str]) -> None:
        """Removes objects, in this order. One that is gone already is no error."""
        for url in urls:
            with suppress(ObjectMissingError), self._asking("delete", url) as (bucket, key):
                bucket.delete(key)

    def _list[T](self, url: str, request: Callable[[_Bucket, str | None], T]) -> T:
        """obstore goes on with an object whose connection is cut, but not with a page of a listing."""
        deadline = time.monotonic() + self._retry_seconds
        while True:
            try:
                with self._asking("list", url) as (bucket, key):
                    return request(bucket, key or None)
            except StoreUnreachableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(self._retry_seconds / 100)

    def _download(
        self, file: Path, stored: StoredObject, pool: Executor, tell: Callable[[int], None]
    ) -> None:
        """Two writers of one draft write the same bytes to the same places, so they need no lock."""
        name = sha256(repr((file.name, stored)).encode()).hexdigest()[:32]
        draft = file.with_name(f"{atomic.DRAFT_PREFIX}{name}")
        with atomic.writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb"):
                # A byte of one stretch is written only once the stretch before it is on the disk.
                done = max(0, os.fstat(descriptor).st_size - 1) // STRETCH_BYTES * STRETCH_BYTES
                tell(done)
                for start in range(done, stored.size, STRETCH_BYTES):
                    parts = range(start, min(start + STRETCH_BYTES, stored.size), PART_BYTES)
                    _run_all(pool, (partial(self._fetch, stored, at, descriptor, tell) for at in parts))
                    os.fsync(descriptor)
            try:
                draft.replace(file)
            except FileNotFoundError:  # the other writer was first
                file.stat()

    def _fetch(self, stored: StoredObject, start: int, descriptor: int, tell: Callable[[int], None]) -> None:
        content = self.read_range(stored, start, min(start + PART_BYTES, stored.size))
        written = 0
        while written < len(content):
            written += os.pwrite(descriptor, content[written:], start + written)
        tell(written)

    @contextmanager
    def _asking(self, action: str, url: str) -> Iterator[tuple[_Bucket, str]]:
        """Gives a URL's bucket and key, and turns obstore's errors in the block into ours."""
        if why := why_unusable(url):
            raise StoreError(Cause.BAD_CONFIGURATION, f"cannot {action} an object: {'; '.join(why)}")
        scheme, name, key = split_url(url)
        if (scheme, name) not in self._buckets:
            self._buckets[scheme, name] = self._connect(url)
        try:
            yield self._buckets[scheme, name], key
        except (exceptions.BaseError, FileNotFoundError) as error:
            if getattr(error, "errno", None):  # of a file that is uploaded
                raise
            raise _explained(error, action, url) from None

    def _connect(self, url: str) -> _Bucket:
        scheme, name, _ = split_url(url)
        cloud, settings = _CLOUDS[scheme], self._settings
        given = {
            key: value for key, value in os.environ.items() if cloud.credentials.fullmatch(key) and value
        }
        # obstore does not know the switch by which AWS's own clients leave the metadata server alone.
        has_identity = (
            not settings.secret_name and os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        )
        if not (given or has_identity):
            raise _no_credentials(url)
        if problem := next(_malformed_variables(scheme, given, settings), None):
            raise StoreError(Cause.BAD_CONFIGURATION, f"cannot open {url}: {problem}")
        config: dict[str, Any] = {}
        silence = min(_SILENT_SECONDS, max(5, 3 * self._retry_seconds))
        if scheme == "s3":
            chosen = {"endpoint": settings.endpoint, "aws_endpoint_url_s3": settings.endpoint}
            config = {key: value for key, value in (chosen | {"region": settings.region}).items() if value}
        try:
            return cloud.client(
                name,
                # Only an endpoint that the user wrote can begin with http.
                client_options={
                    "allow_http": True,
                    # Beside the system's. An image may have none, and obstore then fails even over http.
                    "root_certificate": Path(certifi.where()).read_bytes(),
                    "timeout": "1h",
                    "read_timeout": timedelta(seconds=silence),
                },
                retry_config={"max_retries": 20, "retry_timeout": timedelta(seconds=self._retry_seconds)},
                **config,
            )
        except (exceptions.BaseError, ValueError):
            message = f"cannot open {url}: the credentials are incomplete or malformed; check {cloud.keys}"
            raise StoreError(Cause.BAD_CONFIGURATION, message) from None


def _malformed_variables(scheme: str, credentials: Iterable[str], settings: ObjectStore) -> Iterator[str]:
    """What obstore would panic at, each with its fix."""
    in_headers = [] if scheme == "gs" else list(credentials)
    if scheme == "s3":
        in_headers += ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"]
    endpoints = () if scheme == "s3" and settings.endpoint else _CLOUDS[scheme].endpoints
    for variable in (*in_headers, *endpoints):
        if not os.environ.get(variable, "").isprintable():
            yield f"{variable} has a line break; store it without, as by `echo -n`"
    for variable in endpoints:
        if variable in os.environ and not re.fullmatch(r"https?://\S+", os.environ[variable]):
            yield f"{variable} is not a URL; write it as https://HOST:PORT with no spaces, or unset it"


def _run_all(pool: Executor, tasks: Iterable[Callable[[], None]]) -> None:
    """Runs the tasks, and raises the first failure once those that had begun have ended."""
    futures = [pool.submit(task) for task in tasks]
    done, pending = wait(futures, return_when=FIRST_EXCEPTION)
    wait([future for future in pending if not future.cancel()])
    for future in done:
        future.result()


def _in_bucket_of(url: str, key: str) -> str:
    scheme, bucket, _ = split_url(url)
    return f"{scheme}://{bucket}/{key}"


def _described(url: str, found: Mapping[str, Any]) -> StoredObject:
    tag = (found["e_tag"] or "").strip('"')  # Azure quotes it in a header, and not in a listing
    return StoredObject(_in_bucket_of(url, found["path"]), found["size"], tag and f'"{tag}"')


def _without_markers(url: str, listed: Iterable[Mapping[str, Any]]) -> list[StoredObject]:
    """Consoles and Hadoop write an empty object for each folder, whose last slash obstore drops."""
    found = sorted(_described(url, each) for each in listed)
    folders = {url.rstrip("/")}
    for each in found:
        folder = each.url
        while (folder := folder.rpartition("/")[0]) and folder not in folders:
            folders.add(folder)
    return [each for each in found if each.size or each.url not in folders]


def _changed(url: str) -> ObjectChangedError:
    message = f"{url} has changed since it was listed; let whatever writes it finish"
    return ObjectChangedError(Cause.DOWNLOAD_FAILED, message)


def _no_credentials(url: str) -> StoreError:
    return StoreError(
        Cause.BAD_CONFIGURATION,
        f"there are no credentials for {url}; put {_CLOUDS[split_url(url)[0]].keys} in the Secret that "
        "objectStore.secretName names, or with no cluster export them",
    )


def _explained(error: Exception, action: str, url: str) -> StoreError:
    """Our error for one of obstore's."""
    text, failed = str(error), f"cannot {action} {url}"
    answered = re.search(r"status code: (\d{3})", text)
    status = int(answered[1]) if answered else 0
    code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)) else ""
    answer = f"HTTP {status} {code}".strip()
    if _METADATA_SERVER.search(text) and status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return _no_credentials(url)
    if (
        isinstance(error, exceptions.PreconditionError)
        or status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
    ):
        return _changed(url)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        problem = "there is no such bucket; check its name, and objectStore.endpoint"
    elif isinstance(error, FileNotFoundError):
        return ObjectMissingError(
            Cause.BAD_CONFIGURATION, f"{failed}: there is no such object; check the URL"
        )
    elif "incorrectly configured region" in text or code == "AuthorizationHeaderMalformed":
        problem = "the bucket is in another region; set objectStore.region"
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        problem = (
            f"access is denied ({answer}); check {_CLOUDS[split_url(url)[0]].keys}, or the pod's cloud "
            f"identity, and that they may {action} there"
        )
    elif isinstance(error, exceptions.InvalidPathError) or "Encountered object with invalid path" in text:
        problem = "a key there has //, a part that is . or .., or a control character; rename that object"
    elif 0 < status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING_STATUSES:
        problem = f"the store refuses the request ({answer}); check the URL, the credentials and objectStore"
    else:
        faults = (words for sign, words in _NETWORK_FAULTS.items() if re.search(sign, text, re.IGNORECASE))
        reason = f"it is busy ({answer})" if status else next(faults, "the connection broke")
        message = f"{failed}: {reason}; check the store, the network and objectStore.endpoint"
        return StoreUnreachableError(Cause.DOWNLOAD_FAILED, message)
    return StoreError(Cause.BAD_CONFIGURATION, f"{failed}: {problem}")
