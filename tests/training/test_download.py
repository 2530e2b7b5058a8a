"""Runs that start from a hub id, against a hub on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from threading import Thread
from unittest.mock import patch

import pytest

from kubetron.recipe import yaml_io
from kubetron.report import Activity, Cause
from tests.support import hub as mock
from tests.support.recipes import resource
from tests.training.harness import RankError, in_worker
from tests.training.published import EXPORTED, UNCHANGING, differing, rewrite, tensors_in

FROM_THE_HUB = {"initFrom": {"huggingface": mock.NAME}}
TOKEN = "hf_NotARealToken0123456789"


@pytest.fixture
def hub(published):
    with mock.serving() as server:
        server.push(published["llama"].folder)
        yield server


@dataclass(frozen=True)
class Client:
    """Points a worker at the hub. The library has read its variables before the fork."""

    url: str
    cache: Path
    token: str = ""
    dies_when: Path | None = None

    def __call__(self, ctx):
        from huggingface_hub import constants, hf_api

        os.environ["HF_TOKEN"] = self.token
        patch.multiple(
            constants,
            HF_TOKEN_PATH=str(self.cache / "no-token"),
            HF_HUB_CACHE=str(self.cache),
            ENDPOINT=self.url,
            HUGGINGFACE_CO_URL_TEMPLATE=self.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_OFFLINE=False,
        ).start()
        patch.object(hf_api.api, "endpoint", self.url).start()
        if self.dies_when:
            self.dies_when.write_text(str(os.getpid()))


def weight_files(names):
    return sorted(name for name in names if name.endswith(".safetensors"))


def test_ranks_and_runs_that_share_a_cache_download_each_file_once(hub, published, tmp_path):
    client, model = Client(hub.url, tmp_path / "cache"), published["llama"]
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(
                model.run, tmp_path / f"run-{ranks}", FROM_THE_HUB, UNCHANGING, ranks=ranks, before=client
            )
            for ranks in (1, 2)
        ]
    first, second = (run.result().column("loss") for run in runs)
    assert first == pytest.approx(second, abs=1e-5)
    assert weight_files(hub.downloads) == weight_files(hub.commits[hub.main])


def test_a_download_that_is_killed_is_finished_by_the_next_start(hub, published, tmp_path):
    model, pid = published["llama"], tmp_path / "pid"

    def kill_the_worker():
        hub.has_stalled.wait()
        os.kill(int(pid.read_text()), signal.SIGKILL)

    hub.stalls = True
    Thread(target=kill_the_worker, daemon=True).start()
    with pytest.raises(EOFError):
        model.run(tmp_path / "run", FROM_THE_HUB, before=Client(hub.url, tmp_path / "cache", dies_when=pid))
    hub.stalls, parts = False, list((tmp_path / "cache").rglob("*.incomplete"))
    assert parts
    for part in parts:
        os.utime(part, (0, 0))
    model.run(
        tmp_path / "run", FROM_THE_HUB, UNCHANGING, EXPORTED, before=Client(hub.url, tmp_path / "cache")
    )
    assert in_worker(differing, model.folder, tmp_path / "run" / "export") == []
    assert list((tmp_path / "cache").rglob("*.incomplete")) == []


def doubled(folder):
    rewrite(folder, {name: 2 * values for name, values in tensors_in(folder).items()})


def test_a_run_keeps_its_commit_when_the_branch_moves_and_needs_no_hub_to_resume(hub, published, tmp_path):
    client, model, first = Client(hub.url, tmp_path / "cache"), published["llama"], hub.main
    lora = [FROM_THE_HUB, {"peft": {"method": "lora", "rank": 2}}]
    model.run(tmp_path / "run", *lora, before=client, stop={0: 1})
    newer = shutil.copytree(model.folder, tmp_path / "newer")
    in_worker(doubled, newer)
    hub.push(newer)
    model.run(tmp_path / "run", *lora, before=client, stop={0: 1})
    hub.is_down = True
    model.run(
        tmp_path / "run", *lora, {"export": {"format": "huggingface", "lora": "adapter"}}, before=client
    )
    config = json.loads((tmp_path / "run" / "export" / "adapter_config.json").read_bytes())
    assert (config["base_model_name_or_path"], config["revision"]) == (mock.NAME, first)


@pytest.mark.parametrize(
    ("changes", "token", "words"),
    [
        ({}, "", "team/model is gated; accept its terms on the hub, and set huggingface.tokenSecretRef"),
        ({}, "hf_another", "the token has no access"),
        ({}, "hf_two\x01lines", "the token has characters that no token has"),
        ({"initFrom": {"huggingface": "team/absent"}}, TOKEN, "the hub has no model team/absent"),
        ({"initFrom": {"revision": "v9"}}, TOKEN, "has no such revision"),
        ({"initFrom": {"huggingface": "a/b/c"}}, TOKEN, "neither a hub id nor a folder"),
        ({"model": {"layers": 3}}, TOKEN, "model.layers is 2 there and 3 here"),
    ],
)
def test_what_no_retry_could_mend_fails_before_any_weight_is_fetched(
    changes, token, words, hub, published, tmp_path
):
    hub.token = TOKEN
    with pytest.raises(RankError, match=words) as raised:
        published["llama"].run(
            tmp_path, FROM_THE_HUB, changes, before=Client(hub.url, tmp_path / "cache", token)
        )
    assert not raised.value.cause.is_retried
    assert weight_files(hub.downloads) == []


def test_an_outage_is_waited_for_until_the_deadline_and_no_message_quotes_the_token(hub, published, tmp_path):
    hub.is_down, brief = True, {"recovery": {"deadlines": {"download": 1}}}
    with pytest.raises(RankError, match=r"Bearer \*\*\*.*deadlines.download allows a wait of 1 s") as raised:
        published["llama"].run(
            tmp_path, FROM_THE_HUB, brief, before=Client(hub.url, tmp_path / "cache", TOKEN)
        )
    assert raised.value.cause is Cause.DOWNLOAD_FAILED
    assert hub.times[-1] - hub.times[0] >= 1


@pytest.mark.parametrize("request_path", ["/revision/", "safetensors"])
def test_a_busy_hub_is_left_alone_for_as_long_as_it_asks_and_the_status_says_so(
    request_path, hub, published, tmp_path
):
    hub.busy, hub.busy_for, hub.busy_headers = 1, request_path, {"Retry-After": 2}
    run = published["llama"].run(tmp_path, FROM_THE_HUB, before=Client(hub.url, tmp_path / "cache"))
    assert max(later - earlier for earlier, later in pairwise(hub.times)) >= 2
    told = run.told(Activity)
    at = told.index(Activity.WAITING_TO_DOWNLOAD)
    assert told[at - 1] is told[at + 1]
    assert any("busy (HTTP 429, and it asks for a pause of 2 s)" in each for each in run.channels[0].warnings)


def test_a_gated_model_is_tuned_and_exported_and_its_token_is_written_nowhere(hub, published, tmp_path):
    hub.token, recipe = TOKEN, published["llama"].recipe(FROM_THE_HUB, UNCHANGING, EXPORTED)
    (tmp_path / "recipe.yaml").write_text(yaml_io.dump_all([resource(recipe.to_json())]))
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": f"{TOKEN}\n"}
    done = subprocess.run(
        [Path(sys.executable).with_name("kubetron"), "run", "recipe.yaml", "--output=run"],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads((tmp_path / "run" / "result.json").read_bytes())["export"].endswith("run/export")
    written = [
        done.stdout,
        done.stderr,
        *(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()),
    ]
    assert not any(TOKEN.encode() in content for content in written)
