"""A run that has lost its folder goes on from its copy in a store, with the losses of an unbroken run."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kubetron.recipe.merge import merge
from kubetron_trainer.contract import Continued
from kubetron_trainer.copies.copier import Copier
from kubetron_trainer.copies.restore import open_copy
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.recipes import resource
from tests.training import launches
from tests.training.harness import TINY, read_metrics
from tests.training.launches import history_in, launch
from tests.training.tuning import LORA, questions, squad, write_lines


def copied(folder, url, *changes, **options):
    """A launch with the leader's part in its copy: the fetch before it, and the last round after it."""
    changes, run_dir = (*changes, {"checkpoint": {"copyTo": url}}), RunDir(folder)
    wanted = launches.resolved(*changes, name=folder.name)
    open_copy(run_dir, wanted, pytest.fail)
    done = launch(folder, *changes, name=folder.name, uid=wanted.owner.uid, **options)
    assert Copier(wanted, run_dir).catch_up()
    return done


def test_an_adapter_goes_on_from_its_copy_alone_with_its_base_and_its_place_in_the_data(s3, tmp_path):
    data = squad(write_lines(tmp_path / "questions.jsonl", questions()))
    launch(tmp_path / "base", data, {"model": LORA["model"]}, launches.steps(1))
    changes = (data, LORA, {"initFrom": {"checkpoint": str(tmp_path / "base")}}, launches.steps(5))
    unbroken = launch(tmp_path / "unbroken", *changes)
    copied(tmp_path / "first", s3.url, *changes, stop={0: 2})
    for lost in ("first", "base"):
        shutil.rmtree(tmp_path / lost)
    second = copied(tmp_path / "second", s3.url, *changes)
    assert second.metrics == unbroken.metrics
    assert history_in(second.folder) == [(1, "first", {}), (3, "second", {})]
    assert [each.description for each in second.told(Continued)] == [
        "goes on from step 2 of an earlier run of first: nothing differs; "
        f"step 2 was fetched from the copy in {s3.url}"
    ]


def kubetron(*arguments, cwd):
    command = [Path(sys.executable).with_name("kubetron"), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def write_recipe(folder, url, steps):
    spec = merge(TINY, {"training": {"steps": steps}, "export": {"format": "huggingface"}})
    spec = merge(
        spec,
        {"resources": {"devicesPerNode": 1}, "checkpoint": {"everySteps": 2, "keepLast": 1, "copyTo": url}},
    )
    (folder / "first.yaml").write_text(json.dumps(resource(spec)))


@pytest.mark.long
def test_the_commands_copy_rebuild_verify_and_export(s3, tmp_path):
    for steps, folder, url in ((8, "unbroken", None), (4, "lost", s3.url), (8, "rebuilt", s3.url)):
        shutil.rmtree(tmp_path / "lost", ignore_errors=True)
        write_recipe(tmp_path, url, steps)
        ran = kubetron("run", "first.yaml", "--output", folder, cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr
    assert f"step 4 was fetched from the copy in {s3.url}" in ran.stderr
    assert ran.stderr.endswith(f"it is copied to {s3.url}\n")
    assert read_metrics(tmp_path / "rebuilt") == read_metrics(tmp_path / "unbroken")
    assert len(list((tmp_path / "rebuilt" / "checkpoints").iterdir())) == 1
    weights = (tmp_path / "unbroken" / "export" / "model.safetensors").read_bytes()
    assert s3.get("export/model.safetensors") == weights

    exported = kubetron("export", s3.url, "--output", "fetched", cwd=tmp_path)
    assert exported.returncode == 0, exported.stderr
    assert (tmp_path / "fetched" / "model.safetensors").read_bytes() == weights

    shard = next(name for name in s3.names() if name.endswith(".distcp"))
    s3.put(shard, s3.get(shard)[::-1])
    verified = kubetron("verify", s3.url, "-o", "json", cwd=tmp_path)
    found = [each["status"] for each in json.loads(verified.stdout)["checkpoints"]]
    assert (verified.returncode, found) == (1, ["whole", "whole", "whole", "damaged", "whole"])


@pytest.mark.long
def test_a_store_that_breaks_fails_no_step_and_the_last_line_says_what_it_lacks(s3, tmp_path):
    write_recipe(tmp_path, s3.url, 4)
    s3.proxy.only, s3.proxy.throttles = "PUT .*checkpoints/", math.inf
    ran = kubetron("run", "first.yaml", "--output", "run", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert f"step 4 and the export did NOT reach {s3.url}: cannot write" in ran.stderr.splitlines()[-1]
    s3.proxy.throttles = 0
    assert kubetron("run", "first.yaml", "--output", "run", cwd=tmp_path).stderr.endswith(
        f"copied to {s3.url}\n"
    )
