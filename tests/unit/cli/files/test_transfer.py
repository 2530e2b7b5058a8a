"""Copies between two folders, with the pod's end as a process on a pipe."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from kubetron.cli.files.connection import server_command
from kubetron.cli.files.copy import CopyRequest, RemotePath, download, upload
from kubetron.cli.files.curves import fetch_events
from kubetron.cli.files.transfer import CHUNK_BYTES, Observer, Peer, Receiver, Sender, TransferError
from kubetron.cli.options import UsageError

ODD_NAMES = ["a b", "a:b", "line\nbreak", "\"'$(x)`", "-rf", "模型.txt", "back\\slash", os.fsdecode(b"\xff")]
RUN = {"run.json": "{}", "checkpoints/step-1/kubetron.json": "{}", "checkpoints/step-1/weights": "old"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def content(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def serving(root):
    (_, *words), source = server_command(str(root))
    with subprocess.Popen([sys.executable, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(source)
        (peer := Peer(process.stdout, process.stdin)).hear()
        yield peer


@pytest.fixture
def volume(tmp_path):
    return fill(tmp_path / "volume", {"other": ""})


@pytest.fixture
def folder(volume):
    return volume / "team" / "first"


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


@pytest.fixture
def cp(volume, here):
    def run(*words, force=False, observer=None):
        request = CopyRequest.parse(list(words), force=force)
        direction = upload if request.is_upload else download
        with serving(volume) as peer:
            return list(direction(peer, request, "team/first", observer or Observer()))[-1]

    return run


class Meddler(Observer):
    """Acts once, when the first bytes have moved."""

    def __init__(self, act):
        self._acts = [act]

    def advance(self, size):
        while self._acts:
            self._acts.pop()()


@pytest.mark.parametrize(
    "words",
    [
        ("tree", "new"),
        ("tree", "old"),
        ("tree/", "new/"),
        ("tree/.", "old"),
        ("tree/.", "new"),
        ("tree/a", "new"),
        ("tree/a", "old"),
        ("tree/a", "old/kept"),
        ("tree/a", "tree/sub", "old/"),
    ],
    ids=" ".join,
)
def test_both_ways_it_does_as_cp(cp, tmp_path, here, folder, words):
    start = {"tree/a": "1", "tree/sub/b": "2", "old/kept": "3", "old/tree/a": "4", "old/tree/c": "5"}
    expected = fill(tmp_path / "expected", start)
    subprocess.run(["cp", "-r", *words], cwd=expected, check=True)
    fill(here, start), fill(folder, start)
    cp(*words[:-1], f"first:{words[-1]}")
    cp(*(f"first:{word}" for word in words[:-1]), words[-1])
    assert content(folder) == content(here) == content(expected)
    assert not [*folder.rglob("*partial*"), *here.rglob("*partial*")]


def test_names_stay_text_and_the_trainer_can_use_what_is_uploaded(cp, here, folder):
    files = {f"{name}/{name}": name.encode("unicode_escape").decode() for name in ODD_NAMES}
    fill(here / "a:b", files).joinpath("empty").mkdir(0o700)
    (here / "a:b" / "a b" / "a b").chmod(0o400)
    cp("./a:b", "first:")
    cp("pvc/any:team/first/a:b", "back")
    assert content(here / "back") == files
    assert (here / "back" / "empty").is_dir()
    assert {path.stat().st_mode & 0o777 for path in folder.rglob("*")} == {0o664, 0o775}


def test_links_on_the_volume_become_files_and_those_that_leave_it_are_named(
    cp, tmp_path, volume, folder, here
):
    fill(volume, {".cache/blob": "weights"}), fill(tmp_path, {"private": "secret"})
    export = fill(folder / "export", {"config": "c"})
    (export / "linked").symlink_to("../../../.cache/blob")
    (export / "hard").hardlink_to(export / "config")
    for name, target in {"outside": tmp_path / "private", "dangling": "nothing", "loop": "."}.items():
        (export / name).symlink_to(target)
    os.mkfifo(export / "pipe")
    skipped = cp("first:export", ".")["skipped"]
    assert content(here / "export") == {"config": "c", "hard": "c", "linked": "weights"}
    assert not any(path.is_symlink() for path in here.rglob("*"))
    assert [why.split()[0] for why in skipped] == ["dangling", "loop", "outside", "pipe"]


def test_no_link_at_the_destination_leads_a_copy_elsewhere(cp, tmp_path, volume, folder, here):
    fill(here, {"tree/sub/x": "new", "file/x": "new"}), fill(folder, {"tree/y": "", "file/y": ""})
    elsewhere = fill(volume / "elsewhere", {"x": "old"})
    (folder / "tree" / "sub").symlink_to(elsewhere)
    (folder / "file" / "x").symlink_to(elsewhere / "x")
    (folder / "away").symlink_to(tmp_path)
    with pytest.raises(TransferError, match="is a link"):
        cp("tree", "first:")
    with pytest.raises(TransferError, match="leads off the volume"):
        cp("tree", "first:away")
    cp("file", "first:")
    assert (content(elsewhere), (folder / "file" / "x").read_text()) == ({"x": "old"}, "new")


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "a//x"])
def test_a_name_cannot_leave_the_destination(here, name):
    receiver = Receiver(
        Peer(io.BytesIO(), io.BytesIO()), here / "to", Observer(), force=True, is_shared=False
    )
    with pytest.raises(TransferError, match="no path below"):
        receiver.receive({"entries": [["", 0, 0o40755], [name, 1, 0o100644]]})
    assert not list(here.iterdir())


def test_a_stream_that_is_cut_anywhere_leaves_the_destination_as_it_was(tmp_path, here):
    sent = io.BytesIO()
    source = fill(tmp_path / "source", {"a": "new", "b/c": "new"})
    Sender(Peer(io.BytesIO(b"{}\n{}\n"), sent), source, tmp_path, Observer()).send()
    fill(here, {"a": "old"})

    def receive(data):
        peer = Peer(io.BytesIO(data), io.BytesIO())
        Receiver(peer, here, Observer(), force=False, is_shared=False).receive(peer.hear())

    for length in range(len(sent.getvalue())):
        with pytest.raises(ConnectionError):
            receive(sent.getvalue()[:length])
        assert (list(here.iterdir()), content(here)) == ([here / "a"], {"a": "old"})
    receive(sent.getvalue())
    assert content(here) == content(source)


def test_an_interrupted_upload_leaves_nothing(cp, here, folder):
    def interrupt():
        raise KeyboardInterrupt

    fill(here, {"large": "x" * 2 * CHUNK_BYTES})
    with suppress(KeyboardInterrupt):
        cp("large", "first:", observer=Meddler(interrupt))
    assert list(folder.iterdir()) == []


def test_a_checkpoint_that_is_pruned_meanwhile_is_never_copied_in_part(cp, folder, here):
    files = RUN | {"checkpoints/step-1/a-large": "x" * 4 * CHUNK_BYTES}

    def pruning():
        fill(folder, files)
        return Meddler(lambda: shutil.rmtree(folder / "checkpoints" / "step-1"))

    with pytest.raises(TransferError, match="step-1 was removed or replaced"):
        cp("first:checkpoints/step-1", ".", observer=pruning())
    assert list(here.iterdir()) == []
    assert cp("first:", ".", observer=pruning())["removed"] == ["checkpoints/step-1"]
    assert content(here) == {"first/run.json": "{}"}


@pytest.mark.parametrize(
    "words",
    [
        ("checkpoints", "first:"),
        (".", "first:"),
        ("run.json", "first:"),
        ("run.json", "first:checkpoints"),
        ("run.json", "first:latest/weights"),
        ("run.json", "pvc/any:team/first/checkpoints/step-2/new"),
    ],
    ids=" ".join,
)
def test_what_a_run_has_written_is_changed_only_by_force(cp, folder, here, words):
    fill(folder, RUN), fill(here, dict.fromkeys(RUN, "new"))
    (folder / "latest").symlink_to("checkpoints/step-1")
    with pytest.raises(TransferError, match="which a run has written"):
        cp(*words)
    assert content(folder) == RUN
    cp(*words, force=True)
    assert content(folder) != RUN


def test_a_missing_path_is_told_with_what_is_there(cp, folder):
    fill(folder, RUN)
    with pytest.raises(TransferError, match=r"first holds checkpoints, run\.json"):
        cp("first:export/model", ".")


@pytest.mark.parametrize(
    ("word", "path"),
    [
        ("first:", "team/first"),
        ("ktr/first:a/../b", "team/first/b"),
        ("first:/runs/team/second/export", "team/second/export"),
        ("pvc/runs:/a:b", "a:b"),
        ("pvc/runs:", "."),
    ],
)
def test_a_remote_path_is_taken_from_the_claims_root(word, path):
    assert RemotePath.parse(word).on_claim("team/first") == path


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["first:x"], "give FROM and TO"),
        (["a", "b"], "both sides are on this machine"),
        (["a:x", "b:x"], "one side must be on this machine"),
        (["a:x", "b:x", "."], "several runs"),
        (["s3://bucket/x", "first:"], "is a URL"),
        (["first:/etc", "."], "not on the run's volume"),
        (["first:../../..", "."], "leads off the volume"),
    ],
)
def test_bad_arguments_are_refused(words, message):
    with pytest.raises(UsageError, match=message):
        CopyRequest.parse(words, force=False).remote[0].on_claim("team/first")


def test_event_files_are_mirrored_as_they_grow(volume, folder, here):
    with serving(volume) as peer:
        for files in (
            {},
            {"events.out.tfevents.1": "a"},
            {"events.out.tfevents.1": "ab", "x.tfevents.2": "c"},
        ):
            fill(folder / "tensorboard", files)
            fetch_events(peer, "team/first", here)
            assert content(here) == files


def test_a_survey_tells_what_a_removal_would_take_and_leave(volume, folder):
    fill(
        folder,
        RUN | {"inner/run.json": "{}", "init-from/run.json": "{}", "run.json": json.dumps({"uid": "1"})},
    )
    fill(volume, {"team/corpus": "text"})
    with serving(volume) as peer:
        peer.tell(do="survey", path="team/first")
        survey = peer.hear()
        peer.tell(do="erase", path="team/first")
        peer.hear()
    assert (survey["checkpoints"], survey["runs"]) == (1, ["team/first/inner"])
    assert (survey["beside"], survey["texts"]) == (["team/corpus", "other"], {"run.json": '{"uid": "1"}'})
    assert content(volume) == {"other": "", "team/corpus": "text"}
