"""A launch in a folder as `kubetron run` makes it: the leader's checks, and then forked ranks."""

import json
from uuid import uuid4

from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.ownership import take_run_dir
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.recipes import launch_of
from tests.training.harness import TINY, RankError, run_recipe


def resolved(*changes, name="first", uid=None):
    """With no knowledge of the folder, as on a cluster."""
    spec = merge(TINY, {"model": {"layers": 1}, "resources": {"devicesPerNode": 1}}) | {"schedule": {}}
    for change in changes:
        spec = merge(spec, change)
    return launch_of(spec, owner=Owner(name=name, namespace="team", uid=uid or str(uuid4())))


def launch(folder, *changes, name="first", uid=None, **options):
    """Raises RankError."""
    wanted = resolved(*changes, name=name, uid=uid)
    folder.mkdir(exist_ok=True)
    try:
        take_run_dir(RunDir(folder), wanted)
    except TrainingError as error:
        raise RankError(None, error.cause, str(error)) from None
    return run_recipe(folder, wanted, wanted.recipe.resources.devices, **options)


def steps(count):
    return {"training": {"steps": count}}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def history_in(folder):
    """The first step of each entry, its recipe's name, and the new value of each field that it changed."""
    entries = json.loads((folder / "history.json").read_bytes())["entries"]
    return [
        (entry["firstStep"], entry["name"], {change["field"]: change["after"] for change in entry["changes"]})
        for entry in entries
    ]
