import errno
from unittest.mock import Mock

import pytest

from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.atomic import retry_transient


def test_a_stale_handle_is_tried_again_and_a_full_volume_is_not():
    assert retry_transient(Mock(side_effect=[OSError(errno.ESTALE, "stale"), 7])) == 7
    with pytest.raises(OSError, match="full"):
        retry_transient(Mock(side_effect=[OSError(errno.ENOSPC, "full"), 7]))


def make_file(path):
    path.write_text("new")


def make_folder(path):
    path.mkdir()
    (path / "part").write_text("new")


@pytest.mark.parametrize("make", [make_file, make_folder])
def test_a_draft_takes_its_name_only_after_all_of_it_is_synced(tmp_path, monkeypatch, make):
    path, synced = tmp_path / "made", []
    monkeypatch.setattr(atomic, "sync", lambda each: synced.append((each, path.exists())))
    with atomic.drafting(path) as draft:
        make(draft)
        parts = [*draft.glob("*"), draft]
    assert synced == [*((part, False) for part in parts), (tmp_path, True)]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("make", [make_file, make_folder])
def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, make):
    (path := tmp_path / "made").write_text("old")

    def fail_midway():
        with atomic.drafting(path) as draft:
            make(draft)
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        fail_midway()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_draft_can_give_way_to_what_another_writer_made(tmp_path):
    with atomic.drafting(path := tmp_path / "made", replace=False) as draft:
        make_file(draft)
        path.write_text("theirs")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "theirs")


def test_a_draft_takes_its_name_only_once_it_is_synced(tmp_path, monkeypatch):
    make_folder(draft := tmp_path / "draft")
    monkeypatch.setattr(atomic, "sync", Mock(side_effect=OSError(errno.EIO, "I/O error")))
    with pytest.raises(OSError, match="I/O"):
        atomic.publish(draft, tmp_path / "made")
    assert list(tmp_path.iterdir()) == [draft]


def test_a_file_that_is_set_aside_replaces_no_other(tmp_path):
    for text in "abc":
        (tmp_path / "notes").write_text(text)
        atomic.set_aside(tmp_path / "notes", tmp_path / "kept")
    assert [path.read_text() for path in sorted(tmp_path.glob("kept/*"))] == list("abc")


def test_a_users_file_that_is_named_like_a_draft_stays(tmp_path):
    (tmp_path / ".draft-of-my-paper").touch()
    atomic.remove_drafts(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
