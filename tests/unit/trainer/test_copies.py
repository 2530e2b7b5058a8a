"""`checkpoint.copyTo` against a real S3 server, with checkpoints of made-up bytes."""

import json
import math
import random
import shutil
import subprocess
import sys
import zlib
from threading import Event, Thread
from types import SimpleNamespace
from uuid import uuid4

import pytest

from kubetron.recipe.continuation import recorded_spec
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.report import Cause
from kubetron_trainer.copies import copier, lease, restore, upload
from kubetron_trainer.copies.copier import Copier, remote_of
from kubetron_trainer.copies.remote import SUMS
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import ownership, retention
from kubetron_trainer.storage.object_store import PART_BYTES, StoreClient, StoreError
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import LossTrend, TrainState
from tests.support.damage import flip
from tests.support.recipes import launch_of, tiny
from tests.support.waiting import wait_for

SHARD = "__0_0.distcp"


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(copier, "RETRY_SECONDS", 0.3)
    monkeypatch.setattr(restore, "RETRY_SECONDS", 0.3)
    monkeypatch.setattr(upload, "POLL_SECONDS", 0.02)


class Started:
    """A run that has taken its folder, as its leader does."""

    def __init__(self, folder, url, *changes, **checkpoint):
        spec = tiny(training={"steps": 1000}, checkpoint={"copyTo": url} | checkpoint)
        for change in changes:
            spec = merge(spec, change)
        self.launch = launch_of(spec, owner=Owner(name=folder.name, namespace="team", uid=str(uuid4())))
        self.run_dir, self.warnings = RunDir(folder), []
        self.store = self.run_dir.checkpoints
        folder.mkdir(exist_ok=True)
        restore.open_copy(self.run_dir, self.launch, self.warnings.append)
        ownership.take_run_dir(self.run_dir, self.launch)
        self.generation = self.run_dir.fence.claim_first()
        self.copier = Copier(self.launch, self.run_dir)

    def save(self, step, *, healthy=None, files=1, size=100, **state):
        healthy = step if healthy is None else healthy
        trend = LossTrend(task="", healthy_step=healthy, mean=1, level=1, ceiling=3, last=1)
        path, draw = self.store.path_for(step, self.generation), random.Random(f"{step} {self.generation}")
        path.mkdir(parents=True)
        contents = {f"__{rank}_0.distcp": draw.randbytes(size) for rank in range(files)}
        for name, content in contents.items():
            (path / name).write_bytes(content)
        self.store.commit(
            self.generation,
            TrainState(step=step, loss_trend=trend, recipe=recorded_spec(self.launch.recipe), **state),
            {name: len(content) for name, content in contents.items()},
            {name: zlib.crc32(content) for name, content in contents.items()},
        )
        retention.prune(self.store, self.generation, step, self.launch.recipe, healthy)
        return path

    def copy(self, *steps, **options):
        for step in steps:
            self.save(step, **options)
            assert self.copier.catch_up(), self.status.error
        return self

    @property
    def status(self):
        return self.copier.status

    @property
    def steps(self):
        return [found.step for found in self.store.intact()]


def committed(s3):
    markers = (
        name for name in s3.names() if name.startswith("checkpoints/") and name.endswith("/kubetron.json")
    )
    return [int(name.split("-")[1]) for name in markers]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refusal(*args, **kwargs):
    with pytest.raises(TrainingError) as caught:
        Started(*args, **kwargs)
    return caught.value


def test_a_checkpoint_arrives_through_throttling_and_cuts_with_its_marker_last(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(copier, "RETRY_SECONDS", 20)
    run = Started(tmp_path / "a", s3.url)
    path = run.save(5, files=2, size=PART_BYTES + 1)
    s3.proxy.only, s3.proxy.throttles, s3.proxy.cuts = "distcp", 3, 3
    assert any(run.copier.catch_up() for _ in range(4))  # a cut may end an upload in parts
    assert (s3.proxy.throttles, s3.proxy.cuts) == (0, 0)
    for name, content in contents(path).items():
        assert s3.get(f"checkpoints/{path.name}/{name}") == content
    writes = [request for request in s3.proxy.requests if request.startswith(("PUT", "POST"))]
    assert writes[-1].endswith(f"{path.name}/kubetron.json")
    assert run.status.to_json().keys() == {"url", "step", "time"}
    assert run.status.step == 5


def test_a_folder_is_rebuilt_from_listings_of_several_pages(s3, tmp_path):
    first = Started(tmp_path / "a", s3.url)
    path = first.save(5)
    first.run_dir.metrics.write_text('{"step": 5}\n')
    assert first.copier.catch_up()
    for number in range(1001):  # they sort before the checkpoint's own files
        s3.put(f"checkpoints/{path.name}/NOTE-{number}", b"x")
    second = Started(tmp_path / "b", s3.url)
    assert contents(second.store.newest().path) == contents(path)
    assert second.run_dir.metrics.read_text() == '{"step": 5}\n'
    assert any("continuation-token" in request for request in s3.proxy.requests)
    assert second.generation > first.generation


def test_a_damaged_file_is_never_copied_as_good(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url).copy(1)
    flip(run.save(2) / SHARD, 7)
    run.copier.catch_up()
    assert (committed(s3), run.status.step) == ([1], 1)
    assert f"{SHARD} does not match its checksum" in run.status.error
    run.copy(3)
    assert (committed(s3), run.status.error) == ([1, 3], None)
    assert not any("step-00000002" in name for name in s3.names())


def test_bytes_that_change_on_the_way_are_not_committed(s3, tmp_path, monkeypatch):
    run, real = Started(tmp_path / "a", s3.url), StoreClient.upload
    run.save(1)
    with monkeypatch.context() as patch:
        patch.setattr(StoreClient, "upload", lambda self, url, _, size: real(self, url, [bytes(size)], size))
        assert not run.copier.catch_up()
    assert (committed(s3), "has arrived with other bytes" in run.status.error) == ([], True)
    assert (run.copier.catch_up(), committed(s3)) == (True, [1])


def test_an_outage_shows_holds_a_bounded_number_of_checkpoints_and_is_caught_up(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url, keepLast=1).copy(1)
    s3.proxy.throttles = math.inf
    for step in range(2, 12):
        run.save(step)
    assert not run.copier.catch_up()
    assert (run.status.step, "HTTP 503" in run.status.error) == (1, True)
    assert run.status.pending_since
    assert run.steps == [11, 10, 9, 8, 7]
    s3.proxy.throttles = 0
    assert run.copier.catch_up()
    assert (committed(s3), run.status.error, run.status.pending_since) == ([1, 7, 8, 9, 10, 11], None, None)
    run.copier.prune_folder()
    assert run.steps == [11]


@pytest.mark.parametrize(("room", "steps"), [(0, [4]), (1, [4]), (2, [4, 3, 2, 1])])
def test_a_checkpoint_waits_for_its_copy_only_where_the_next_save_has_room(
    s3, tmp_path, monkeypatch, room, steps
):
    run = Started(tmp_path / "a", s3.url, keepLast=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * room))
    for step in range(1, 5):
        run.save(step)
    assert run.steps == steps


def test_retention_spares_the_best_the_healthy_the_base_and_what_is_not_ours(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url, keepCopies=1, keepBest=1, monitor="trainLoss")
    (run.run_dir.base.path / "export").mkdir(parents=True)
    (run.run_dir.base.path / "export" / "model.safetensors").write_bytes(b"base")
    (run.run_dir.base.path / "kubetron.json").write_text("{}")
    run.copy(1, loss=9, base_digest="b")
    mine = [
        "checkpoints/step-00000001-gen-1/notes.txt",
        "checkpoints/step-00000000-gen-1/notes.txt",
        "README",
    ]
    for name in mine:
        s3.put(name, "mine")
    for step, loss in {2: 1, 3: 5, 4: 6}.items():
        run.copy(step, loss=loss, base_digest="b")
    run.copy(5, 6, healthy=4, loss=50, base_digest="b")
    assert committed(s3) == [2, 4, 6]
    assert {*mine, "init-from/export/model.safetensors"} <= {*s3.names()}
    assert not any(name.startswith("checkpoints/step-00000001") for name in {*s3.names()} - {*mine})
    second = Started(tmp_path / "b", s3.url, keepBest=1, monitor="trainLoss")
    assert (second.steps, contents(second.run_dir.base.path)) == ([6, 4, 2], contents(run.run_dir.base.path))


def test_a_copy_that_has_lost_a_file_is_made_again_before_the_last_healthy_one_goes(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url, keepCopies=1).copy(1).copy(2, healthy=1)
    s3.delete(f"checkpoints/step-00000002-gen-1/{SHARD}")
    run.store.note_health(run.store.newest(), run.generation)
    assert run.copier.catch_up()
    assert Started(tmp_path / "b", s3.url).steps == [2]


def test_a_store_that_refuses_to_delete_still_gets_every_checkpoint(s3, tmp_path, monkeypatch):
    def delete(self, urls):
        if list(urls):
            raise StoreError(Cause.BAD_CONFIGURATION, "access is denied")

    monkeypatch.setattr(StoreClient, "delete", delete)
    run = Started(tmp_path / "a", s3.url, keepCopies=1).copy(1, 2, 3)
    assert (committed(s3), run.status.step, run.status.error) == ([1, 2, 3], 3, "access is denied")


def test_a_copy_that_is_killed_commits_nothing_and_goes_on_with_the_files_that_are_left(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url)
    path = run.save(1, files=3)
    (tmp_path / "launch.json").write_text(run.launch.serialize())
    code = (
        "from pathlib import Path; from kubetron.recipe.launch import Launch; "
        "from kubetron_trainer.copies.copier import Copier, RunDir; "
        "Copier(Launch.parse(Path('launch.json').read_text()), RunDir(Path('a').absolute())).catch_up()"
    )
    s3.proxy.only, s3.proxy.stalls = "PUT .*__2_0", True
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as process:
        try:
            assert s3.proxy.has_stalled.wait(60)
            wait_for(
                lambda: sum(file.stat().st_size > 0 for file in run.run_dir.copy.glob("receipts-*/*")) == 2
            )
        finally:
            process.kill()
    assert committed(s3) == []
    s3.proxy.stalls, s3.proxy.requests = False, []
    assert run.copier.catch_up()
    sent = [request for request in s3.proxy.requests if request.startswith("PUT") and "distcp" in request]
    assert ([request.rpartition("/")[2] for request in sent], committed(s3)) == (["__2_0.distcp"], [1])
    assert contents(Started(tmp_path / "b", s3.url).store.newest().path) == contents(path)


def test_the_leftovers_of_a_checkpoint_that_is_gone_are_removed(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url)
    path = run.save(1, files=2)
    s3.proxy.only, s3.proxy.throttles = "PUT .*__1_0", math.inf
    assert not run.copier.catch_up()
    assert f"checkpoints/{path.name}/{SHARD}" in s3.names()
    shutil.rmtree(path)
    run.copy(2)
    assert not any(path.name in name for name in s3.names())


def test_other_pods_upload_their_shares_and_none_is_needed(s3, tmp_path, monkeypatch):
    run, is_over, senders, real = Started(tmp_path / "a", s3.url), Event(), {}, StoreClient.upload
    follower = remote_of(run.launch, run.run_dir)

    def send(self, url, *args):
        senders[url.rpartition("/")[2]] = int(self is follower.client)
        if url.endswith(SHARD):  # pod 0's own share
            wait_for(lambda: len(senders) == 2)
        real(self, url, *args)

    monkeypatch.setattr(StoreClient, "upload", send)
    helper = Thread(target=upload.help_upload, args=(follower, 1, 3, is_over))
    helper.start()
    run.save(1, files=3)
    run.copier = Copier(run.launch, run.run_dir, pods=3)
    try:
        assert run.copier.catch_up()
    finally:
        is_over.set()
        helper.join()
    assert senders == {SHARD: 0, "__1_0.distcp": 1, "__2_0.distcp": 0}


@pytest.mark.parametrize("name", [SHARD, "kubetron.json", SUMS])
@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_a_damaged_copy_falls_back_to_the_one_before(s3, tmp_path, name, harm):
    Started(tmp_path / "a", s3.url).copy(1, 2)
    key = f"checkpoints/step-00000002-gen-1/{name}"
    content = s3.get(key)
    s3.put(key, content[:-9] if harm == "cut" else bytes([content[0] ^ 1]) + content[1:])
    second = Started(tmp_path / "b", s3.url, keepCopies=1)
    assert (second.steps, [f"{s3.url}/{key}" in warning for warning in second.warnings]) == ([1], [True])
    assert (second.copier.catch_up(), second.status.step, committed(s3)) == (True, 1, [1, 2])
    second.copy(2)
    assert (committed(s3), Started(tmp_path / "c", s3.url).warnings) == ([2], [])


def test_a_copy_that_is_all_damaged_is_not_trained_over(s3, tmp_path):
    Started(tmp_path / "a", s3.url).copy(1)
    s3.put(f"checkpoints/step-00000001-gen-1/{SHARD}", bytes(100))
    for _ in range(2):
        assert "every checkpoint" in str(refusal(tmp_path / "b", s3.url))


def test_a_run_that_went_back_is_rebuilt_from_where_it_went(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url).copy(10).copy(20, 30, 40, healthy=10)
    assert run.steps == [40, 10]
    run.store.note_divergence(run.generation, 10, "diverged")
    assert (run.copier.catch_up(), run.status.step) == (True, 10)
    second = Started(tmp_path / "b", s3.url)
    assert second.steps == [10]
    second.copy(15, 25)
    second.generation = second.run_dir.fence.claim_first()
    shutil.rmtree(second.store.newest().path)
    assert Started(tmp_path / "c", second.copy(18).status.url).steps == [18]


def test_an_export_replaces_the_one_before_and_leaves_other_objects(s3, tmp_path):
    run = Started(tmp_path / "a", s3.url).copy(1)
    s3.put("export/README.md", "mine")
    for names in (
        ["config.json", "model-1.safetensors", "model-2.safetensors"],
        ["config.json", "model.safetensors"],
    ):
        shutil.rmtree(run.run_dir.export, ignore_errors=True)
        run.run_dir.export.mkdir()
        for name in names:
            (run.run_dir.export / name).write_text(f"{name} of {len(names)}")
        (run.run_dir.export / "kubetron.json").write_text(json.dumps({"files": dict.fromkeys(names, "")}))
        assert (run.copier.catch_up(), run.status.export) == (True, f"{s3.url}/export")
    there = {name.removeprefix("export/"): s3.get(name) for name in s3.names() if name.startswith("export/")}
    assert there == contents(run.run_dir.export) | {"README.md": b"mine", SUMS: there[SUMS]}


@pytest.mark.parametrize("has_conditions", [True, False])
def test_a_folder_that_another_has_gone_on_from_writes_no_more(s3, tmp_path, monkeypatch, has_conditions):
    def refuse(self, url, content):
        raise StoreError(Cause.BAD_CONFIGURATION, "HTTP 400")

    if not has_conditions:
        monkeypatch.setattr(StoreClient, "create", refuse)
    stale = Started(tmp_path / "a", s3.url, keepCopies=1).copy(1)
    Started(tmp_path / "b", s3.url).copy(2)
    before = s3.names()
    stale.save(3)
    assert (stale.copier.catch_up(), s3.names()) == (False, before)
    assert "holds checkpoints of another run" in stale.status.error


def test_a_run_that_only_looked_leaves_the_copy_to_its_owner(s3, tmp_path):
    first = Started(tmp_path / "a", s3.url).copy(1)
    Started(tmp_path / "b", s3.url)
    first.copy(2)
    assert committed(s3) == [1, 2]


def test_a_copy_in_use_is_refused_and_that_of_a_killed_run_is_taken(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.5)
    first = Started(tmp_path / "a", s3.url).copy(1)
    first.copier.lease.renew()
    with upload.repeating(0.2, first.copier.lease.renew):
        assert "another run is copying" in str(refusal(tmp_path / "b", s3.url))
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.5)
    assert Started(tmp_path / "b", s3.url).steps == [1]


def test_a_copy_stays_in_use_after_the_stage_of_an_edit_has_taken_a_lease(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.5)
    first = Started(tmp_path / "a", s3.url).copy(1)
    Copier(first.launch, first.run_dir).lease.hold()
    first.copier.lease.renew()
    with upload.repeating(0.2, first.copier.lease.renew):
        assert "another run is copying" in str(refusal(tmp_path / "b", s3.url))


def test_a_folder_with_its_own_checkpoints_is_refused_another_runs_copy(s3, tmp_path):
    Started(tmp_path / "a", f"{s3.url}/a").copy(1)
    Started(tmp_path / "b", f"{s3.url}/b").copy(1, size=50)
    assert "holds checkpoints of another run" in str(refusal(tmp_path / "b", f"{s3.url}/a"))
    moved = Started(tmp_path / "b", f"{s3.url}/c/")
    assert (moved.copier.catch_up(), moved.status.step) == (True, 1)


def test_a_folder_of_somebody_elses_files_is_refused(s3, tmp_path):
    s3.put("export/config.json", "mine")
    assert "is not part of a copy that Kubetron made" in str(refusal(tmp_path / "a", s3.url))
    assert s3.names() == ["export/config.json"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": {"layers": 6}}, "another model: model.layers"),
        ({"training": {"steps": 3}}, "5 steps are made already"),
        ({"training": {"steps": 5}, "optimizer": {"lr": 0.5}}, "another checkpoint.copyTo"),
        ({"checkpoint": {"resume": "never"}}, "resume is never"),
    ],
)
def test_a_recipe_that_differs_is_refused_before_anything_is_fetched(s3, tmp_path, change, words):
    Started(tmp_path / "a", s3.url).copy(5)
    before, error = s3.names(), refusal(tmp_path / "b", s3.url, change)
    assert (error.cause, words in str(error), s3.url in str(error)) == (Cause.FOLDER_MISMATCH, True, True)
    assert (contents(tmp_path / "b"), s3.names()) == ({}, before)


def test_an_outage_holds_up_only_a_run_that_has_no_checkpoint(s3, tmp_path):
    Started(tmp_path / "a", s3.url).copy(1)
    s3.proxy.throttles = math.inf
    assert refusal(tmp_path / "b", s3.url).cause is Cause.DOWNLOAD_FAILED
    assert [Started(tmp_path / "a", url).steps for url in (s3.url, f"{s3.url}/new")] == [[1], [1]]
    shutil.rmtree(tmp_path / "a" / "checkpoints")
    assert refusal(tmp_path / "a", s3.url).cause is Cause.DOWNLOAD_FAILED


def test_a_fetch_that_was_cut_off_is_finished(s3, tmp_path):
    Started(tmp_path / "a", s3.url).copy(1).copy(2, healthy=1)
    s3.proxy.only, s3.proxy.throttles = "GET .*step-00000001.*distcp", math.inf
    refusal(tmp_path / "b", s3.url)
    s3.proxy.throttles = 0
    assert Started(tmp_path / "b", s3.url, resume="required").steps == [2, 1]


def test_wrong_keys_are_found_at_the_start_and_are_not_repeated(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "not-the-key")
    error = refusal(tmp_path / "a", s3.url)
    assert (error.cause, "access is denied" in str(error)) == (Cause.BAD_CONFIGURATION, True)
    assert "not-the-key" not in str(error)
