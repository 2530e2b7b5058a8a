"""Checkpoints of the first release have no checksums, but their archives have a CRC-32 for each tensor."""

import json
import pickle
import random
import subprocess
from contextlib import suppress

import pytest

from kubetron_trainer.checkpoints.index import CheckpointIndex
from kubetron_trainer.checkpoints.verify import verify
from kubetron_trainer.storage.checkpoint_store import read_checkpoint
from kubetron_trainer.storage.damage import DamagedContentError
from tests.stored import replay
from tests.support.damage import flip, pickle_that_makes, place_of_values


@pytest.fixture
def checkpoint(tmp_path):
    return replay.unpack(tmp_path) / "pretraining/checkpoints/step-00000005-gen-2"


def values_in(path):
    index = CheckpointIndex(read_checkpoint(path))
    index.check_the_rest()
    found = {}
    for chunk in index.chunks():
        storage, *layout = index.read_chunk(chunk, memoryview(bytearray(chunk.archive.length)))
        found[chunk[:4]] = bytes(storage), layout
    return found


def test_every_stored_checkpoint_is_whole_and_verify_says_what_it_cannot_cover(checkpoint, tmp_path):
    found = [verify(path) for path in tmp_path.glob("*/checkpoints/*")]
    assert [each.status for each in found] == ["whole"] * 6
    assert all("saved without checksums" in str(each) for each in found)


def test_the_command_names_the_file_of_a_flipped_value(checkpoint):
    file, offset = place_of_values(checkpoint, file="__1_")
    flip(file, offset + 3, 7)
    command = replay.command("verify", checkpoint.parents[1], "-o", "json")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    newest, older = json.loads(done.stdout)["checkpoints"]
    assert (done.returncode, newest["status"], older["status"]) == (1, "damaged", "whole")
    assert [problem["file"] for problem in newest["damaged"]] == [str(file)]
    with pytest.raises(DamagedContentError, match=f"{file} .*CRC-32"):
        values_in(checkpoint)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_a_flipped_bit_is_damage_or_changes_no_value(name, checkpoint):
    whole, draw, unnoticed = values_in(checkpoint), random.Random(0), 0
    for offset in draw.sample(range((checkpoint / name).stat().st_size), 30):
        flip(checkpoint / name, offset, bit := draw.randrange(8))
        with suppress(DamagedContentError):
            assert values_in(checkpoint) == whole
            unnoticed += 1
        flip(checkpoint / name, offset, bit)
    assert unnoticed < 30


def test_a_wrong_length_in_the_index_is_blamed_on_the_index(checkpoint):
    index, length = checkpoint / ".metadata", (3113).to_bytes(2, "little")
    flip(index, index.read_bytes().index(pickle.BININT2 + length) + 1, 1)
    assert [problem.file for problem in verify(checkpoint).damaged] == [str(index)]


def test_a_pickle_in_the_index_is_not_run(checkpoint, tmp_path):
    index, marker = checkpoint / ".metadata", replay.read_json(checkpoint / "kubetron.json")
    index.write_bytes(pickle_that_makes(tmp_path / "ran")[:-1] + pickle.POP + index.read_bytes())
    marker["files"][".metadata"] = index.stat().st_size
    (checkpoint / "kubetron.json").write_text(json.dumps(marker))
    assert "posix.mkdir, which is never loaded" in str(verify(checkpoint))
    assert not (tmp_path / "ran").exists()
