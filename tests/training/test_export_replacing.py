"""A new export in place of an earlier one, beside a user's files. The drafts are made up."""

import json
import os
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from kubetron.report import now
from tests.training.harness import in_worker, recipe_of

OLD = {
    "config.json": "old config",
    "tokenizer.json": "same",
    "generation_config.json": "old generation",
    "model-00001-of-00002.safetensors": "old shard 1",
    "model-00002-of-00002.safetensors": "old shard 2",
    "model.safetensors.index.json": "old index",
}
NEW = {
    "config.json": "new config",
    "tokenizer.json": "same",
    "generation_config.json": "new generation",
    "model.safetensors": "new weights",
    "chat_template.jinja": "new template",
}
OWN = {"README.md": "my card", "evals/results.json": "my results", "model-q4.safetensors": "my weights"}
IN_THE_WAY = {
    "generation_config.json": "my generation",
    "model-00002-of-00002.safetensors": "my shard 22",  # of the same size
    "chat_template.jinja": "my template",
}


class Killed(BaseException):
    pass


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "kubetron.json")
    return {str(path.relative_to(folder)): path.read_text() for path in files if path.name[0] != "."}


def export(target, step, files):
    from kubetron_trainer.export import folder

    checkpoint = SimpleNamespace(step=step, marker=SimpleNamespace(time=now()))
    plan = SimpleNamespace(recipe=recipe_of(), checkpoint=checkpoint, draft=folder.draft_for(target, "gen-1"))
    folder.remove_drafts(target, "gen-[0-9]+")
    write(plan.draft, files)
    folder.publish(plan, target, (warnings := []).append)
    assert folder.holds(target, plan)
    return warnings


def used_export(target, kind):
    target.mkdir(parents=True)
    export(target, 4, OLD)
    if kind == "unlisted":
        marker = json.loads((target / "kubetron.json").read_text())
        del marker["files"], marker["isWhole"]
        (target / "kubetron.json").write_text(json.dumps(marker))
    write(target, OWN | IN_THE_WAY)
    for name in OWN | IN_THE_WAY:
        os.utime(target / name, (later := (target / name).stat().st_mtime + 60, later))


def dying_at(call):
    """Raises in place of that change to a folder."""
    stack, calls = ExitStack(), count(1)

    def deadly(original, *args, **kwargs):
        if next(calls) >= call:
            raise Killed
        return original(*args, **kwargs)

    for name in ("rename", "replace", "unlink"):
        stack.enter_context(patch.object(os, name, partial(deadly, getattr(os, name))))
    return stack


def replace_with_a_kill_at_every_point(root, kind):
    from kubetron_trainer.export import folder

    if kind == "large":
        patch.object(folder, "MAX_HASHED_BYTES", 0).start()
    for call in count(1):
        target, warnings = Path(root, str(call), "export"), None
        used_export(target, kind)
        before = read(target)
        with suppress(Killed), dying_at(call):
            warnings = export(target, 6, NEW)
        left = read(target)
        assert left.items() >= OWN.items()
        assert set(left.values()) >= set(IN_THE_WAY.values())
        assert "config.json" not in left or left == before or left.items() >= NEW.items()
        if warnings is None:
            export(target, 6, NEW)
        found = read(target)
        kept = {text for name, text in found.items() if name.startswith("kept-from-step-4/")}
        assert {name: text for name, text in found.items() if not name.startswith("kept-")} == NEW | OWN
        assert kept - ({"old config", "same"} if kind == "unlisted" else set()) == set(IN_THE_WAY.values())
        if warnings is not None:
            break
    return call, warnings


@pytest.mark.parametrize("kind", ["listed", "large", "unlisted"])
def test_a_users_files_and_edits_outlive_a_replacement_and_a_kill_at_any_point_of_it(kind, tmp_path):
    points, (warning,) = in_worker(replace_with_a_kill_at_every_point, tmp_path, kind)
    assert points > len(OLD) + len(NEW)
    assert "kept-from-step-4: " in warning
    assert all(name in warning for name in IN_THE_WAY)


def test_a_marker_cannot_name_a_file_outside_its_folder(tmp_path):
    target = tmp_path / "export"
    in_worker(export, target, 4, OLD)
    marker = json.loads((target / "kubetron.json").read_text())
    marker["files"]["../notes"] = marker["files"]["config.json"]
    write(tmp_path, {"notes": OLD["config.json"], "export/kubetron.json": json.dumps(marker)})
    (tmp_path / ".export-draft-gen-1-replaced").mkdir()  # where release 0.1.0 put a user's files, if killed
    assert in_worker(export, target, 6, NEW) == []
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".export-draft-gen-1-replaced",
        "export",
        "notes",
    ]
    assert read(target) == NEW
