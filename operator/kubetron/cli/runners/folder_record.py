"""What a run's folder says of its newest checkpoint, read before a launch with no cluster.

It only spares a wait and settles defaults. What cannot be read here is left for the launcher to judge.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kubetron.cli.options import UsageError
from kubetron.recipe.base import Json
from kubetron.recipe.continuation import continuation_problems, decay_of, recorded_spec
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.launch import Launch, spec_of
from kubetron.recipe.pod_contract import DIVERGED_NOTE, RECIPE_FILE
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Outcome, Report
from kubetron.slurm.login import CHECKPOINT_MARKERS, RESULT_FILE

UNREADABLE = (LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class FinishedRun:
    """A run that has succeeded, and whose last checkpoint is the folder's newest."""

    uid: str
    spec: Json

    def differs_only_in_export(self, launch: Launch) -> bool:
        spec: Json = launch.as_resource()["spec"]
        return self.spec | {"export": None} == spec | {"export": None}


@dataclass(frozen=True)
class FolderRecord:
    """The recipe of a folder's checkpoints. The default is that of a folder with none."""

    recipe: Recipe | None = None
    step: int = 0
    """The newest checkpoint's, if `recipe` is from its marker, and so surely the one that trained it."""
    finished: FinishedRun | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        with suppress(OSError):
            sound = (
                path for path in folder.glob(CHECKPOINT_MARKERS) if not path.with_name(DIVERGED_NOTE).exists()
            )
            if marker := max(sound, key=_step_and_generation, default=None):
                files = (marker, folder / RECIPE_FILE, folder / RESULT_FILE)
                return cls.parse(*(file.read_bytes() if file.exists() else "" for file in files))
        return cls()

    @classmethod
    def parse(cls, marker: str | bytes, stored_recipe: str | bytes, result: str | bytes = "") -> Self:
        record = cls._parse_recipe(marker, stored_recipe)
        with suppress(*UNREADABLE):
            report = Report.model_validate_json(result)
            last_step = report.checkpoint.step if report.checkpoint else None
            if report.outcome is Outcome.SUCCEEDED and last_step == record.step:
                return replace(record, finished=FinishedRun(report.identity.uid, spec_of(stored_recipe)))
        return record

    @classmethod
    def _parse_recipe(cls, marker: str | bytes, stored_recipe: str | bytes) -> Self:
        """From a checkpoint's marker or, since those of release 0.1.0 have no recipe, from recipe.yaml."""
        with suppress(*UNREADABLE):
            position = json.loads(marker)["position"]
            if position["recipe"]:
                return cls(Recipe.model_validate(position["recipe"]), int(position["step"]))
        with suppress(*UNREADABLE):
            return cls(Recipe.model_validate(spec_of(stored_recipe)))
        return cls()

    @property
    def history(self) -> History:
        """The decay schedule and the chosen layout, which a run keeps as it does in a cluster."""
        if self.recipe is None:
            return NO_HISTORY
        return History(decay_steps=decay_of(recorded_spec(self.recipe)), stored=self.recipe)

    def ensure_continues(self, launch: Launch) -> None:
        """Raises UsageError if the launcher would refuse to go on from the checkpoint."""
        if not (self.recipe and self.step):
            return
        recipe = launch.recipe
        steps = recipe.training.given_steps
        found = continuation_problems(recorded_spec(self.recipe), self.step, recipe, steps, on_cluster=False)
        if problems := list(found):
            heading = f"{launch.owner.name} cannot go on in that folder, and was not submitted:"
            raise UsageError("\n".join([heading, *map(str, problems)]))


def _step_and_generation(marker: Path) -> list[int]:
    return list(map(int, re.findall("[0-9]+", marker.parent.name)))
