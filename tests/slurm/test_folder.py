"""Whose a folder is under real Slurm, and what is refused before the queue."""

import json

import pytest

from kubetron.recipe.continuation import recorded_spec
from tests.slurm.jobs import Job, kubetron_run, queue, slurm, submit
from tests.support.recipes import recipe_of, tiny
from tests.support.waiting import wait_for

SPEC = tiny()
NOTHING = "--python=/bin/true"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_is_a_waiting_jobs_until_slurm_no_longer_lists_it(tmp_path):
    folder, link = tmp_path / "run", tmp_path / "link"
    held = submit(SPEC, folder, NOTHING, "--sbatch=hold", "--tag=a b")
    link.symlink_to(folder)
    before = files(folder)
    for flags in (["--slurm", NOTHING], ["--slurm", NOTHING, "--host=login"], []):
        refused = kubetron_run(SPEC, link, *flags, name="second", SQUEUE_STATES="RUNNING")
        assert refused.returncode == 1
        assert f"the folder of recipe first, whose job {held.id} is pending; use" in refused.stderr
    assert (files(folder), queue()) == (before, [held.id])

    script = kubetron_run(SPEC, folder, "--slurm", "--dry-run", NOTHING, name="second").stdout
    by_hand = Job(slurm("sbatch", "--parsable", input=script).strip(), folder)
    assert by_hand.outcome() == ("FAILED", 0)
    assert f"whose job {held.id} is pending" in by_hand.log
    assert [path.name for path in files(folder).keys() - before] == [f"{by_hand.id}.log"]

    chained = submit(SPEC, folder, NOTHING, f"--sbatch=dependency=afterany:{held.id}")
    slurm("scancel", held.id)
    assert chained.outcome() == ("COMPLETED", 0)
    wait_for(lambda: not queue())
    submit(SPEC, folder, NOTHING, "--sbatch=hold", name="second")


def test_a_job_that_only_has_the_id_of_an_earlier_one_keeps_nobody_out(tmp_path):
    other = slurm("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / f"{other}.owner").write_text("earlier\nearlier\n")
    submit(SPEC, tmp_path, NOTHING, "--sbatch=hold")


@pytest.mark.parametrize("where", [[], ["--host=login"]], ids=["here", "over ssh"])
def test_the_newest_checkpoint_refuses_a_job_before_the_queue_and_gives_a_longer_one_its_decay(
    tmp_path, where
):
    other = tiny(optimizer={"lr": 0.5})
    for name, step, spec in [
        ("00000004-gen-9", 4, other),
        ("00000004-gen-10", 4, SPEC),
        ("00000020-gen-11", 20, other),
    ]:
        (checkpoint := tmp_path / "checkpoints" / f"step-{name}").mkdir(parents=True)
        position = {"step": step, "recipe": recorded_spec(recipe_of(spec))}
        (checkpoint / "kubetron.json").write_text(json.dumps({"position": position}))
    (checkpoint / "diverged").touch()
    before = files(tmp_path)
    refused = kubetron_run(SPEC, tmp_path, "--slurm", NOTHING, *where, "--set=optimizer.lr=0.5")
    assert "optimizer.lr was 0.0003 and is now 0.5" in refused.stderr
    assert (refused.returncode, files(tmp_path), queue()) == (1, before, [])

    submit(SPEC, tmp_path, NOTHING, *where, "--set=training.steps=9", "--sbatch=hold")
    (script,) = tmp_path.glob("slurm/*.sbatch")
    assert '"decaySteps":4,' in script.read_text()
