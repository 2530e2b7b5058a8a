"""What a user asks of Slurm, beside the recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from kubetron.recipe.problems import one_line


class JobError(Exception):
    def __init__(self, subject: str, message: str, fix: str) -> None:
        super().__init__(one_line(f"{subject}: {message}; {fix}"))


@dataclass(frozen=True)
class Job:
    folder: PurePosixPath
    """The run's, at the same path on every node."""
    working_folder: PurePosixPath
    python: str
    time: str
    save_seconds: int | None = None
    requeue: bool = True
    tag: str | None = None
    account: str | None = None
    partition: str | None = None
    sbatch_options: Sequence[str] = ()
    variables: Sequence[str] = ()
    container_image: str | None = None
    container_mounts: Sequence[str] = ()

    @property
    def own_folder(self) -> PurePosixPath:
        """For scripts, frozen recipes and logs."""
        return self.folder / "slurm"
