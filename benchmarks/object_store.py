"""Times reads from an S3 server on loopback, beside obstore's plain get of each object in turn.

Run it from the repository's root, after `hack/setup.sh store`: python -m benchmarks.object_store
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from obstore.store import S3Store

from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.readers.remote import RemoteFiles, read_ahead
from kubetron_trainer.data.readers.streams import open_content
from tests.support.object_store import seaweedfs, store_folder

# What one connection to a cloud's store gives, roughly.
LATENCY_SECONDS, BYTES_PER_SECOND = 0.03, 50e6


def plain_get(url: str, folder: Path, *, keep: bool) -> None:
    store = S3Store.from_url(url, client_options={"allow_http": True})
    for each in store.list().collect():
        with (folder / each["path"] if keep else Path(os.devnull)).open("wb") as file:
            for chunk in store.get(each["path"]).stream():
                file.write(chunk)
            if keep:
                os.fsync(file.fileno())


def download(url: str, folder: Path) -> None:
    remote = RemoteFiles(folder)
    remote.download(remote.listing(url))


def stream(url: str, folder: Path) -> None:
    for file in read_ahead(SourceReader(url, remote=RemoteFiles(folder)).files):
        with open_content(file, lambda count: None) as content:
            while content.read(1 << 20):
                pass


def seconds(read: Callable[[str, Path], None], url: str) -> float:
    """The best of two."""
    times = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            read(url, Path(folder))
            times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=128)
    parser.add_argument("--small", type=int, default=100, help="objects of 10 kB")
    arguments, draw = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as name, seaweedfs(Path(name)) as port, store_folder(port) as s3:
        s3.put("large/a", b"".join(draw.randbytes(10**6) for _ in range(arguments.megabytes)))
        for number in range(arguments.small):
            s3.put(f"small/{number}", draw.randbytes(10**4))
        s3.proxy.delay, s3.proxy.bytes_per_second = LATENCY_SECONDS, BYTES_PER_SECOND
        for link, endpoint in (("as a cloud", s3.proxy.url), ("bare loopback", f"http://127.0.0.1:{port}")):
            os.environ |= s3.variables | {"AWS_ENDPOINT_URL": endpoint}
            for objects, ours in (("large", download), ("large", stream), ("small", stream)):
                url, plain = f"{s3.url}/{objects}", partial(plain_get, keep=ours is download)
                mine, theirs = seconds(ours, url), seconds(plain, url)
                case = f"{link}, {ours.__name__}, {objects}"
                print(f"{case:32} {mine:5.2f} s, the plain get {theirs:5.2f} s: {theirs / mine:.1f}x as fast")


if __name__ == "__main__":
    main()
