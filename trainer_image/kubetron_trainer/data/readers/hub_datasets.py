"""The files of `hf://datasets/OWNER/NAME[@REVISION]/PATH`, as if a data set were a bucket."""

import re
from collections.abc import Callable
from http import HTTPStatus
from threading import Lock
from typing import NamedTuple
from urllib.parse import unquote

from kubetron.huggingface.hub import TIMEOUT_SECONDS, HubUnreachableError, wrap_hub_errors
from kubetron.recipe.schema.urls import HUB_DATASETS
from kubetron.report import VersionedRecord
from kubetron_trainer.storage.object_store import StoreClient, StoredObject

# The hub's own branches have slashes. Any other revision that has one is written with %2F.
_URL = re.compile(rf"({HUB_DATASETS}([^/]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?)/?(.*)", re.DOTALL)


class DatasetCommit(VersionedRecord):
    """A data set at one commit."""

    commit: str
    files: dict[str, tuple[int, str]]
    """The size of each, and the digest of its content."""


class _Place(NamedTuple):
    root: str
    name: str
    revision: str
    path: str


def resolve_dataset(root: str) -> DatasetCommit:
    """Asks the hub which commit a data set's URL means today, and what that holds."""
    from huggingface_hub import HfApi, RepoFile

    _, name, revision, _ = _place_of(root)
    with wrap_hub_errors(name, kind="data set"):
        info = HfApi().dataset_info(name, revision=revision, timeout=TIMEOUT_SECONDS)
        tree = HfApi().list_repo_tree(name, recursive=True, revision=info.sha, repo_type="dataset")
        files = {each.path: (each.size, each.blob_id) for each in tree if isinstance(each, RepoFile)}
    return DatasetCommit(commit=str(info.sha), files=files)


class DatasetClient(StoreClient):
    """Lists and reads data sets, each at the commit that `pinned` gives for its URL. It cannot write."""

    def __init__(self, pinned: Callable[[str], DatasetCommit]) -> None:
        super().__init__()
        self._pinned, self._lock = pinned, Lock()
        self._commits: dict[str, DatasetCommit] = {}

    def find(self, url: str) -> StoredObject | None:
        place = _place_of(url)
        found = self._commit_of(place).files.get(place.path)
        return StoredObject(url, *found) if found else None

    def objects(self, url: str) -> list[StoredObject]:
        place = _place_of(url)
        files = self._commit_of(place).files
        names = sorted(name for name in files if not place.path or name.startswith(f"{place.path}/"))
        return [StoredObject(f"{place.root}/{name}", *files[name]) for name in names]

    def children(self, url: str) -> tuple[list[StoredObject], list[str]]:
        below = {each: each.url.removeprefix(f"{url}/").partition("/") for each in self.objects(url)}
        folders = {f"{url}/{name}" for name, slash, _ in below.values() if slash}
        return [each for each, (_, slash, _) in below.items() if not slash], sorted(folders)

    def read_range(self, stored: StoredObject, start: int, end: int) -> memoryview:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        place = _place_of(stored.url)
        address = hf_hub_url(
            place.name, place.path, repo_type="dataset", revision=self._commit_of(place).commit
        )
        with wrap_hub_errors(place.name, kind="data set"):
            headers = build_hf_headers() | {
                "Range": f"bytes={start}-{end - 1}",
                "Accept-Encoding": "identity",
            }
            answer = get_session().get(address, headers=headers, timeout=TIMEOUT_SECONDS)
            hf_raise_for_status(answer)
        content = memoryview(answer.content)
        if answer.status_code != HTTPStatus.PARTIAL_CONTENT:  # a mirror may send the whole
            content = content[start:end]
        if len(content) != end - start:
            raise HubUnreachableError(f"{stored.url} came cut short; check the network")
        return content

    def _commit_of(self, place: _Place) -> DatasetCommit:
        with self._lock:
            if place.root not in self._commits:
                self._commits[place.root] = self._pinned(place.root)
            return self._commits[place.root]


def _place_of(url: str) -> _Place:
    found = _URL.fullmatch(url)
    assert found  # `why_unusable` has passed it
    return _Place(found[1], found[2], unquote(found[3] or "main"), found[4].strip("/"))
