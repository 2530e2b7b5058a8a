"""The layout of a run's folder. docs/run-folder.md says what its files hold."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kubetron.recipe.pod_contract import (
    CHECKPOINTS_FOLDER,
    EXPORT_FOLDER,
    HF_HOME_FOLDER,
    RECIPE_FILE,
    STORAGE_MOUNT,
)
from kubetron.report import Identity, Report
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.checkpoint_store import CheckpointStore
from kubetron_trainer.storage.damage import DamageNote
from kubetron_trainer.storage.fence import Fence
from kubetron_trainer.storage.records import RecordError, read_record


@dataclass(frozen=True)
class RunDir:
    """A run's folder, and the one place that knows the paths in it."""

    path: Path
    known_damage: tuple[DamageNote, ...] = ()
    """What a process that only reads the folder has found, and so cannot note in it."""
    other_origin: Path | None = None
    """Stands in for `origin/`, for a process that must not change it."""

    def __str__(self) -> str:
        return str(self.path)

    def absolute(self) -> Self:
        return type(self)(self.path.absolute(), other_origin=self.other_origin)

    @property
    def is_on_pvc(self) -> bool:
        """Whether it is on a pod's volume, which other runs may share."""
        return self.path.is_relative_to(STORAGE_MOUNT)

    @property
    def root(self) -> Path:
        """Where the recipe's relative paths begin."""
        return Path(STORAGE_MOUNT) if self.is_on_pvc else Path.cwd()

    @property
    def fence(self) -> Fence:
        return Fence(self.path / "generations")

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(
            self.path / CHECKPOINTS_FOLDER, self.fence, self.path / "damage", self.known_damage
        )

    def checkpoints_of(self, other: Path) -> CheckpointStore:
        """Those of the run in the folder `other`, with the damage that this run has found in them."""
        return RunDir(other, tuple(self.checkpoints.damage_notes())).checkpoints

    @property
    def marker(self) -> Path:
        return self.path / "run.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def recipe(self) -> Path:
        return self.path / RECIPE_FILE

    @property
    def history(self) -> Path:
        return self.path / "history.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def faults(self) -> Path:
        return self.path / "faults.json"

    @property
    def roster(self) -> Path:
        return self.path / "roster.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def data_cache(self) -> Path:
        return self.path / "data"

    @property
    def hf_home(self) -> Path:
        return self.path / HF_HOME_FOLDER

    @property
    def origin(self) -> Path:
        return self.other_origin or self.path / "origin"

    @property
    def base(self) -> "RunDir":
        """Has the run's own copy of the checkpoint of `initFrom`, laid out as a run's folder."""
        return RunDir(self.path / "init-from")

    @property
    def export(self) -> Path:
        return self.path / EXPORT_FOLDER

    @property
    def copy(self) -> Path:
        """Has what the run knows of `checkpoint.copyTo`, and the work that its pods share."""
        return self.path / "copy"

    def key(self, key_id: str) -> Path:
        return self.path / f".key-{key_id}"

    def keys(self) -> list[Path]:
        return list(self.path.glob(self.key("[0-9a-f]" * 64).name))

    def traceback(self, generation: int) -> Path:
        return self.fence.folder_of(generation) / "traceback.txt"

    def flight_recorder(self, generation: int) -> Path:
        return self.fence.folder_of(generation) / "flight-recorder"

    def read_result(self, identity: Identity) -> Report | None:
        """The outcome of this very launch, if it has one."""
        result = self.last_result()
        return result if result and result.identity == identity else None

    def last_result(self) -> Report | None:
        with suppress(OSError, RecordError):
            return read_record(Report, self.result)
        return None

    def write_result(self, result: Report) -> None:
        write_atomically(self.result, result.model_dump_json(indent=2, exclude_none=True) + "\n")
