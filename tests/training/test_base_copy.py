"""No pruning takes the step that an adapter, an `initFrom` or an export still needs."""

import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron_trainer.storage import retention
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, in_worker, recipe_of, run
from tests.training.served import export_command
from tests.training.tuning import LORA

BASE = {"training": {"steps": 2}, "checkpoint": {"everySteps": 1}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("base"), BASE).folder


@pytest.fixture
def base(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "base")


def over(base, **options):
    return {"initFrom": {"checkpoint": str(base), **options}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prune_all_but_the_last(folder):
    retention.prune(RunDir(folder).checkpoints, 1, 2, recipe_of({"checkpoint": {"keepLast": 1}}), 2)


def without_links(ctx):
    patch.object(os, "link", side_effect=OSError(errno.EXDEV, "another mount")).start()


def merged(folder, output):
    in_worker(export_command, folder, output)
    return (output / "model.safetensors").read_bytes()


def test_an_adapter_resumes_and_exports_without_its_base_by_links_or_by_a_copy_of_the_weights(base, tmp_path):
    before, linked, copied = contents(base), tmp_path / "linked", tmp_path / "copied"
    unbroken = run(linked, LORA, over(base))
    run(copied, LORA, over(base), stop={0: 2}, before=without_links)
    assert contents(base) == before
    (link,), (copy,) = (folder.glob("init-from/checkpoints/*/*.distcp") for folder in (linked, copied))
    assert (link.stat().st_nlink, copy.stat().st_nlink) == (2, 1)
    assert copy.read_bytes().count(0) > 0.7 * copy.stat().st_size > link.read_bytes().count(0)
    shutil.rmtree(base)
    assert run(copied, LORA, over(base)).metrics == unbroken.metrics
    assert merged(copied, tmp_path / "a") == merged(linked, tmp_path / "b")


def test_an_adapter_with_no_copy_gets_one_from_an_export_or_a_run_that_is_not_refused(base, tmp_path):
    run(folder := tmp_path / "adapter", LORA, over(base), stop={0: 2})
    shutil.rmtree(folder / "init-from")
    other = run(tmp_path / "other", BASE, {"training": {"seed": 7}}).folder
    with pytest.raises(RankError, match="other weights"):
        run(folder, LORA, over(other))
    assert not (folder / "init-from").exists()
    merged(folder, tmp_path / "a")
    assert RunDir(folder).base.checkpoints.newest().step == 2
    shutil.rmtree(folder / "init-from")
    run(folder, LORA, over(base))
    assert RunDir(folder).base.checkpoints.newest().step == 2


@pytest.mark.parametrize("before", [None, without_links])
def test_an_adapter_over_an_export_outlives_the_next_export_there(base, tmp_path, before):
    weights, folder = merged(base, base / "export"), tmp_path / "adapter"
    over_export = {"initFrom": {"huggingface": str(base / "export")}, "data": {"format": "mock"}}
    run(folder, LORA, over_export, stop={0: 2}, before=before)
    first = merged(folder, tmp_path / "a")
    run(base, BASE, {"training": {"steps": 3}, "export": {"format": "huggingface"}})
    assert (base / "export" / "model.safetensors").read_bytes() != weights
    assert merged(folder, tmp_path / "b") == first
    assert run(folder, LORA, over_export).column("step") == [1, 2, 3, 4]
    in_worker(partial(export_command, settings={"lora": "adapter"}), folder, tmp_path / "c")
    named = json.loads((tmp_path / "c" / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    assert Path(named, "model.safetensors").read_bytes() == weights


def test_a_damaged_copy_is_named_once_the_base_has_gone(base, tmp_path):
    run(folder := tmp_path / "adapter", LORA, over(base), stop={0: 1})
    shutil.rmtree(base)
    (file,) = folder.glob("init-from/checkpoints/*/*.distcp")
    file.write_bytes(b"")
    with pytest.raises(RankError, match=f"is damaged: {file} has 0 bytes"):
        merged(folder, tmp_path / "out")


def die_in_the_first_step(ctx):
    from kubetron_trainer.training.engine import Engine

    patch.object(Engine, "train", lambda *_: os._exit(137)).start()


def test_a_run_keeps_the_step_that_it_chose_until_it_has_a_healthy_checkpoint(
    base, trained, baseline, tmp_path
):
    with pytest.raises(EOFError):
        run(folder := tmp_path / "child", over(base), before=die_in_the_first_step)
    run(base, BASE, {"training": {"steps": 5}})
    assert RunDir(base).checkpoints.at_step(2) is None
    run(folder, over(base), stop={0: 1})
    assert (folder / "init-from").exists()  # no loss has vouched for that save yet
    assert run(folder, over(base)).metrics == baseline(over(trained)).metrics
    assert not (folder / "init-from").exists()


def prune_the_choice_once(base, ctx):
    link = Path.hardlink_to

    def overtaken(target, source):
        if source.parent.name.startswith("step-00000002"):
            shutil.rmtree(source.parent, ignore_errors=True)
        link(target, source)

    patch.object(Path, "hardlink_to", overtaken).start()


def test_a_step_that_goes_just_as_it_is_chosen_gives_way_to_another(base, tmp_path):
    run(tmp_path / "adapter", LORA, over(base), before=partial(prune_the_choice_once, base))
    assert RunDir(tmp_path / "adapter").checkpoints.newest().state.base_step == 1


def export_beside_pruning(folder, output):
    from kubetron_trainer.export import exporter

    write = exporter.write
    patch.object(exporter, "write", lambda *args: prune_all_but_the_last(folder) or write(*args)).start()
    return export_command(folder, output, step=1)[0]


def test_an_export_pins_its_step_for_as_long_as_it_reads(base, tmp_path):
    assert in_worker(export_beside_pruning, base, tmp_path / "out") == 1
    prune_all_but_the_last(base)
    assert [step for step, _, _ in RunDir(base).checkpoints.folders()] == [2]
