"""A run whose text is in a bucket."""

import json
import math

import pytest

from tests.support.object_store import KEYS
from tests.support.recipes import tiny


@pytest.mark.long
def test_a_run_waits_for_its_store_and_trains_with_the_keys_of_a_secret(namespace, cluster_s3):
    for shard in range(3):
        lines = (json.dumps({"text": f"Document {at} of shard {shard}."}) for at in range(50))
        cluster_s3.put(f"web/{shard}.jsonl", "\n".join(lines))
    data = {
        "format": "text",
        "sources": [{"path": f"{cluster_s3.url}/web/*.jsonl"}],
        "tokenizer": {"type": "bytes"},
    }
    cluster_s3.proxy.throttles = math.inf
    run = namespace.submit(tiny(data=data, objectStore=cluster_s3.settings))
    run.wait(lambda: "busy" in json.dumps(run.status), seconds=180)
    cluster_s3.proxy.throttles = 0
    run.wait(lambda: run.status.get("phase") == "Succeeded", seconds=180)
    objects = json.dumps([run.body, *namespace.list("pods", "jobs", "configmaps", "events")]).encode()
    files = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert [key for key in KEYS.values() if key.encode() in objects + run.describe().encode() + files] == []
