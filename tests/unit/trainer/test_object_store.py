"""The client of object stores, against a real S3 server."""

import math
import os
import random
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from kubetron.recipe.schema.runtime import ObjectStore
from kubetron_trainer.storage import object_store
from kubetron_trainer.storage.object_store import (
    ObjectChangedError,
    ObjectMissingError,
    StoreClient,
    StoreError,
    StoreUnreachableError,
)
from tests.support.object_store import KEYS
from tests.support.ports import reserved_port

CONTENT = random.Random(0).randbytes(100_000)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(object_store, "PART_BYTES", 10_000)
    monkeypatch.setattr(object_store, "STRETCH_BYTES", 30_000)


def refusal(action, *arguments):
    """The error of a request, in whose traceback there is no key."""
    with pytest.raises(StoreError) as caught:
        action(*arguments)
    printed = "".join(traceback.format_exception(caught.value))
    assert [key for key in (*KEYS.values(), "made-up") if key in printed] == []
    return caught.value


def test_what_is_written_is_listed_read_and_deleted(s3, tmp_path):
    client, large = StoreClient(), random.Random(1).randbytes(object_store.PART_BYTES + 5)
    (tmp_path / "large").write_bytes(large)
    names = ["a/b c+%20é#[1].txt", "a/empty", "large", "stream"]
    urls = [f"{s3.url}/{name}" for name in names]
    client.write(urls[0], b"one")
    client.upload(urls[1], iter([]), 0)
    client.upload(urls[2], tmp_path / "large", len(large))
    client.upload(urls[3], iter([b"t", b"wo"]), 3)
    assert (s3.names(), [s3.get(name) for name in names]) == (names, [b"one", b"", large, b"two"])
    found = client.objects(s3.url)
    assert found == [client.find(url) for url in urls]
    assert client.children(f"{s3.url}/") == (found[2:], [f"{s3.url}/a"])
    client.download({tmp_path / "in" / str(at): each for at, each in enumerate(found)})
    assert [file.read_bytes() for file in sorted((tmp_path / "in").iterdir())] == [b"one", b"", large, b"two"]
    assert (client.create(f"{s3.url}/new", b"1"), client.create(f"{s3.url}/new", b"2")) == (True, False)
    client.delete([*urls, urls[0]])
    assert (s3.names(), client.read(f"{s3.url}/new"), client.find(urls[0])) == (["new"], b"1", None)
    assert isinstance(refusal(client.read, urls[0]), ObjectMissingError)


def test_a_listing_of_several_pages_is_whole_though_throttled_and_cut(s3):
    with ThreadPoolExecutor(4) as pool:
        urls = list(pool.map(lambda at: s3.put(f"{at:04}", b""), range(1010)))
    s3.proxy.only, s3.proxy.throttles, s3.proxy.cuts = "continuation-token", 1, 1
    assert [each.url for each in StoreClient().objects(s3.url)] == urls
    assert (s3.proxy.throttles, s3.proxy.cuts) == (0, 0)


def test_a_download_is_whole_though_throttled_and_cut(s3, tmp_path, small_parts):
    client, counts = StoreClient(), []
    stored = client.find(s3.put("a", CONTENT))
    s3.proxy.throttles = s3.proxy.cuts = 3
    client.download({tmp_path / "a": stored}, counts.append)
    assert ((tmp_path / "a").read_bytes(), sum(counts), s3.proxy.cuts) == (CONTENT, len(CONTENT), 0)


def test_a_broken_download_leaves_no_file_and_goes_on_from_its_last_stretch(s3, tmp_path, small_parts):
    client = StoreClient(retry_seconds=0.05)
    files = {tmp_path / "a": client.find(s3.put("a", CONTENT))}
    s3.proxy.only, s3.proxy.throttles = "bytes=70000-", math.inf
    error = refusal(client.download, files)
    assert isinstance(error, StoreUnreachableError)
    assert f"cannot read {s3.url}/a: it is busy (HTTP 503 SlowDown)" in str(error)
    assert not (tmp_path / "a").exists()
    s3.proxy.throttles, s3.proxy.requests = 0, []
    client.download(files)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [CONTENT]
    assert sorted(each.rpartition("=")[2][:2] for each in s3.proxy.requests) == ["60", "70", "80", "90"]


def test_two_versions_of_an_object_are_never_mixed(s3, tmp_path):
    client = StoreClient()
    stored = client.find(s3.put("a", b"first"))
    s3.put("a", b"other")
    assert isinstance(refusal(client.download, {tmp_path / "a": stored}), ObjectChangedError)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "made-up-and-wrong"}, "access is denied (HTTP 403 SignatureDoesNotMatch)"),
        ({"AWS_ACCESS_KEY_ID": "made-up-and-wrong"}, "access is denied (HTTP 403 InvalidAccessKeyId)"),
        ({"AWS_ACCESS_KEY_ID": "made-up-key-id\n"}, "AWS_ACCESS_KEY_ID has a line break"),
        ({"AWS_SECRET_ACCESS_KEY": "made-up-secret-key\n"}, "AWS_SECRET_ACCESS_KEY has a line break"),
        ({"AWS_REGION": "us-east-1\n"}, "AWS_REGION has a line break"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1\n"}, "AWS_ENDPOINT_URL has a line break"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL is not a URL"),
        ({"AWS_SECRET_ACCESS_KEY": None}, "incomplete or malformed"),
        (dict.fromkeys(KEYS), "there are no credentials"),
    ],
)
def test_wrong_credentials_are_named_and_not_quoted(s3, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    error = refusal(StoreClient().objects, s3.url)
    assert (words in str(error), s3.url in str(error), error.cause.is_retried) == (True, True, False), error


def test_a_secret_without_keys_does_not_fall_back_on_the_machines_identity(s3, monkeypatch):
    for name in (*KEYS, "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.proxy.url)
    client = StoreClient(ObjectStore(secretName="s3"))
    assert "no credentials" in str(refusal(client.objects, s3.url))
    assert s3.proxy.requests == []


def test_the_recipes_endpoint_comes_before_the_environments(s3, monkeypatch):
    settings = ObjectStore(endpoint=os.environ["AWS_ENDPOINT_URL"] + "/")
    with reserved_port() as port:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        assert StoreClient(settings).read(s3.put("a", "one")) == b"one"
        assert "connection was refused" in str(refusal(StoreClient(retry_seconds=0.05).objects, s3.url))


def test_a_missing_bucket_is_named(s3):
    assert "no such bucket" in str(refusal(StoreClient().objects, "s3://absent/a"))


def test_a_system_without_certificates_can_read(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    assert StoreClient().read(s3.put("a", "one")) == b"one"
