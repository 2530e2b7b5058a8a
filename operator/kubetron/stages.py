"""What the pods of the prepare and export stages agree on with the operator and with Slurm.

A stage is work that needs no GPU. Pod 0 answers for it, and its report is the stage's result. Any other pod
only takes parts of the tokenizing from a list on the volume, so it may come late, die or never start.

A pod exits 0 once it has a result, whatever that says, and leaves a `StageReport` as its termination message.
Any other exit is tried again. An image that has no stages exits 0 with no report, and its training pods then
do the work. The trainer can always do all of it itself.
"""

from enum import StrEnum
from pathlib import PurePosixPath

from pydantic import Field

from kubetron.recipe.base import Json
from kubetron.recipe.launch import digest
from kubetron.recipe.schema.data import Data
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.report import Activity, CopyStatus, Fault, Identity, VersionedRecord

MODULE = "kubetron_trainer.stages"

INDEX_VARIABLE = "KUBETRON_STAGE_INDEX"  # default: 0
PODS_VARIABLE = "KUBETRON_STAGE_PODS"  # without it, pod 0 may end at once to ask for more pods
WORKERS_VARIABLE = "KUBETRON_STAGE_WORKERS"  # processes that tokenize. Default: one for each usable core
EXPORT_VARIABLE = "KUBETRON_EXPORT_STAGE"  # in a training pod, 1 leaves the export to its stage

MAX_PODS = 32
FAILED_EXIT_CODE = 1  # outside a pod, where nothing reads a termination message
RETRY_EXIT_CODE = 75
NEEDS_PODS_EXIT_CODE = 80  # plus `StageReport.pods`

_RUN_IF_PRESENT = (
    "import importlib.util as u, runpy; "
    f"u.find_spec('{MODULE}') and runpy.run_module('{MODULE}', run_name='__main__')"
)


class StageName(StrEnum):
    """The stages that run before and after training."""

    PREPARE = "prepare"
    EXPORT = "export"
    UPLOAD = "upload"
    """Finishes `checkpoint.copyTo` for a run that is suspended or has failed."""

    @property
    def section(self) -> str:
        """The part of `spec.stages` that sizes its pods."""
        return StageName.EXPORT.value if self is StageName.UPLOAD else self.value


class StageOutcome(StrEnum):
    """How a stage's pod has ended."""

    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    """Another try would end the same way."""
    NEEDS_PODS = "NeedsPods"
    """Start the stage again with 1 to `StageReport.pods` pods, and with their count in the environment."""


class StageReport(VersionedRecord):
    """Pod 0's account of its stage: at the launcher's port and path while it runs, and when it ends."""

    identity: Identity
    stage: StageName
    outcome: StageOutcome | None = None
    activity: Activity = Activity.STARTING
    done_bytes: int = 0
    total_bytes: int = 0
    """Of the text that all pods tokenize, or of the export. 0 while it is not known."""
    pods: int = 1
    """How many the work deserves."""
    summary: str | None = None
    """What it has made, as a phrase for a status."""
    fault: Fault | None = None
    """Why it has failed. With no outcome, it is the passing error for which the pod is tried again."""
    warnings: list[str] = Field([])
    export: str | None = None
    """The folder of the finished export."""
    copy_status: CopyStatus | None = Field(None, alias="copy")


def stage_command(stage: StageName, launch_file: str, output: str | None = None) -> list[str]:
    """The command of each of a stage's pods. `output` is the run's folder, outside a pod."""
    return [
        "python",
        "-c",
        _RUN_IF_PRESENT,
        stage.value,
        launch_file,
        *(["--output", output] if output else []),
    ]


def needs_prepare(recipe: Recipe) -> bool:
    """Whether there may be something to fetch or to tokenize, as far as the recipe shows."""
    data = recipe.data
    # Only a pod can read a blend file, which may name URLs.
    may_name_urls = bool(data.blend_file and recipe.object_store) or any(map(is_url, _paths_of(data)))
    return (
        bool(recipe.checkpoint.copy_to)
        or has_corpus(recipe)
        or (data.traits.has_sources and may_name_urls)
        or _fetches_weights(recipe)
    )


def has_corpus(recipe: Recipe) -> bool:
    """Whether the run has files to tokenize, so that more than one pod may be of use."""
    data = recipe.data
    return (data.traits.is_text or data.is_sft) and (any(_paths_of(data)) or data.is_on_the_hub)


def needs_export(recipe: Recipe) -> bool:
    """Whether there is an export to write, or a copy to finish."""
    return recipe.export.format != "none" or bool(recipe.checkpoint.copy_to)


def prepare_digest(recipe: Recipe) -> str:
    """A hash of what preparing depends on. While it stays the same, a stage that succeeded is not run again.

    `attempt` counts, since files may have been mended, and so does `image`, which may read them otherwise.
    Defaults are left out, so that a new field changes no digest.
    """
    inputs: Json = {
        **dict.fromkeys(("data", "model", "peft", "init_from", "volumes", "attempt", "image"), True),
        "training": {"sequence_length", "seed"},
        "megatron": {"dataset"},
        "storage": {"claim_name", "path"},
        "object_store": {"endpoint"},
        "checkpoint": {"copy_to"},
    }
    dump = recipe.model_dump(
        mode="json", exclude_defaults=True, include=inputs, exclude={"data": {"document_mask"}}
    )
    splits = [bool(recipe.evaluation.every_steps), bool(recipe.evaluation.test_batches)]
    return digest([{name: value for name, value in dump.items() if value}, splits])


def _paths_of(data: Data) -> list[str | None]:
    sources = (each for some in (data.sources, *data.lists.values()) for each in some)
    return [
        data.blend_file,
        *(path for each in sources for path in (each.path, each.knn_map, each.retrieval_set)),
    ]


def _fetches_weights(recipe: Recipe) -> bool:
    """From a hub, from a store, or from another claim, whose files cannot be linked."""
    model, checkpoint = recipe.init_from.huggingface, recipe.init_from.checkpoint
    is_mounted = any(
        PurePosixPath(checkpoint or "").is_relative_to(each.mount_path) for each in recipe.volumes
    )
    return bool(model and not model.startswith(("/", "."))) or is_url(checkpoint) or is_mounted
