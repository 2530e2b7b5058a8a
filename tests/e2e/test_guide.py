"""docs/bucket-to-model.md, followed by someone who has only the role edit in a restricted namespace."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import groupby
from pydoc_data.topics import topics

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.chat import write_tokenizer
from tests.support.cluster import TRAINING_SECONDS, Run
from tests.support.manual import blocks
from tests.support.recipes import ROOT
from tests.support.viewer import KUBETRON, Viewer

GPU = "nvidia.com/gpu"
EXAMPLE = "examples/bucket-to-model.yaml"
ANSWERS = {"Hello": "Hi there.", "Bye": "So long."}


def block_of_guide(language):
    (block,) = [text for place, text in blocks(language).items() if place.startswith("bucket-to-model.md")]
    return block


def fill_bucket(bucket, scratch):
    texts = [{"text": text[:4000]} for text in topics.values()]
    talks = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in ANSWERS.items()
    ]
    for name, rows in {
        "web/0": texts[:30],
        "web/1": texts[30:60],
        "best/0": texts[60:],
        "chat/0": 120 * talks,
    }.items():
        parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        bucket.put(f"{name}.parquet", file.getvalue())
    write_tokenizer(scratch / "tokenizer")
    bucket.put_folder("tokenizer", scratch / "tokenizer")


def write_example(home, bucket):
    """With the changes that the guide asks for, and with GPUs that the scheduler counts."""
    text = (ROOT / EXAMPLE).read_text()
    for theirs, ours in [
        ("s3://my-bucket", bucket.url),
        ("https://minio.example.com:9000", bucket.settings["endpoint"]),
        ("vocabSize: 49152", "vocabSize: 272"),
        ("device: cpu", f"device: cpu, resourceName: {GPU}"),
    ]:
        assert theirs in text
        text = text.replace(theirs, ours)
    (home / EXAMPLE).parent.mkdir(parents=True)
    (home / EXAMPLE).write_text(text)


@contextmanager
def watching_pods(namespace, file):
    """Gives a list that afterwards has the live pods at each event, each as its recipe, stage and GPUs."""
    path, moments, live = f"/api/v1/namespaces/{namespace.name}/pods?watch=true&resourceVersion=0", [], {}
    with (
        file.open("w") as events,
        subprocess.Popen(["kubectl", "get", "--raw", path], stdout=events) as watch,
    ):
        try:
            yield moments
            assert watch.poll() is None
        finally:
            watch.kill()
    for event in map(json.loads, file.read_text().split("\n")[:-1]):
        pod = event["object"]
        name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
        gpus = sum(int(each["resources"].get("limits", {}).get(GPU, 0)) for each in pod["spec"]["containers"])
        live[name] = (labels.get("kubetron.dev/recipe"), labels.get("kubetron.dev/stage"), gpus)
        # A pod's phase follows the end of its container a moment later.
        states = [each["state"] for each in pod["status"].get("containerStatuses", [])]
        if event["type"] == "DELETED" or (states and all("terminated" in state for state in states)):
            del live[name]
        moments.append(set(live.values()))


@pytest.mark.long
def test_the_guides_commands_lead_from_a_bucket_to_a_model_that_answers(namespace, cluster_s3, tmp_path):
    home = tmp_path / "home"
    fill_bucket(cluster_s3, tmp_path)
    write_example(home, cluster_s3)
    user = Viewer(namespace, tmp_path, role="edit")
    shell = os.environ | {
        "KUBECONFIG": str(user.kubeconfig),
        "PATH": f"{KUBETRON.parent}:{os.environ['PATH']}",
    }

    def typed(*words):
        return subprocess.run(
            words,
            cwd=home,
            env=shell,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            timeout=3 * TRAINING_SECONDS,
        ).stdout

    commands = block_of_guide("sh").splitlines()
    assert len(commands) == 3
    with watching_pods(namespace, tmp_path / "events") as moments:
        for command in commands:
            typed("bash", "-c", f"exec {command} >&2")
    assert typed(sys.executable, "-c", block_of_guide("python")).strip() == ANSWERS["Hello"]
    for file in (home / "model").iterdir():
        assert cluster_s3.get(f"runs/chat/export/{file.name}") == file.read_bytes()

    names = ("pretrain", "anneal", "chat")
    in_turn = [{(name, *pod)} for name in names for pod in [("prepare", 0), (None, 1)]]
    assert [pods for pods, _ in groupby(filter(None, moments))] == [
        *in_turn,
        {("chat", "export", 0)},
        {(None, None, 0)},
    ]
    states = [stage["state"] for name in names for stage in Run(namespace, name).status["stages"].values()]
    assert set(states) == {"Succeeded"}  # a training pod does the work of one that is skipped
