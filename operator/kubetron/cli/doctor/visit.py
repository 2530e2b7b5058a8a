"""What a cluster's doctor and a machine's share: the recipe, the watch on the stages, and the outcome."""

import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field

from kubetron.cli.options import UsageError
from kubetron.cli.views.status import printable
from kubetron.measurements import JOINING, STAGE_SECONDS, Measurements
from kubetron.recipe.base import Json
from kubetron.recipe.problems import either
from kubetron.recipe.schema.spec import Platform

JOIN_SECONDS = 60
ENDING_SECONDS = 30  # for the trainer to remove its files
SILENT_SECONDS = STAGE_SECONDS + 60  # the pods keep the time themselves, and name the node, unless they hang
FILES_LEFT = "the volume does not answer, so a folder doctor-* may remain on it"
SETTABLE = ("resources", *(info.alias or name for name, info in Platform.model_fields.items()))

# No pod trains this. It is what the operator needs to make pods, with a batch that suits any usual node.
BATCH_PER_NODE = 1680
PLACEHOLDER: Json = {
    "model": {"layers": 1, "hiddenSize": 64, "ffnHiddenSize": 64, "attentionHeads": 1, "vocabSize": 128},
    "training": {"steps": 1, "globalBatchSize": BATCH_PER_NODE, "microBatchSize": 1, "sequenceLength": 16},
    "data": {"format": "mock"},
}


@dataclass
class Visit:
    """All that the doctor has found out. It is filled in as it goes, so that an early end keeps the rest."""

    subject: dict[str, str] = field(default_factory=dict)
    """What was checked: the namespace, the profile, the image and so on."""
    measurements: Measurements = field(default_factory=Measurements)
    start_error: str | None = None
    fewer: str | None = None
    """Why it has fewer nodes or GPUs than it asked for at first."""
    leftovers: str | None = None


def check_settable(overrides: Json) -> None:
    """The model is the doctor's own, and so is the folder, which it removes."""
    for name in overrides.keys() - SETTABLE:
        raise UsageError(f"--set {name}: doctor trains a model of its own; set {either(SETTABLE)}")
    for section, name, fix in (("storage", "path", "remove it"), ("resources", "nodes", "use --nodes")):
        if not isinstance(values := overrides.get(section, {}), dict):
            raise UsageError(f"--set {section}: it is not a map; set one of its fields")
        if name in values:
            raise UsageError(f"--set {section}.{name}: doctor chooses it; {fix}")


class StageWatch:
    """Says which stage has begun, and gives up on one that does not end."""

    def __init__(self) -> None:
        self._seen, self._since = Measurements(), time.monotonic()

    def judge(self, found: Measurements) -> Measurements:
        """The measurements, which are over if the stage has hung."""
        if found.stage != self._seen.stage:
            say(found.stage)
        if (found.stage, found.error) != (self._seen.stage, self._seen.error):
            self._seen, self._since = found, time.monotonic()
        limit = ENDING_SECONDS if found.error else JOIN_SECONDS if found.stage == JOINING else SILENT_SECONDS
        if found.is_over or time.monotonic() - self._since < limit:
            return found
        if found.error:
            found = found.model_copy(update={"files_left": FILES_LEFT})
        return ended_by(found, f"it has not ended in {limit} s")


def ended_by(measurements: Measurements, error: str) -> Measurements:
    return measurements.model_copy(update={"error": measurements.error or error, "is_over": True})


def say(news: str) -> None:
    """Progress goes to standard error, so that standard output holds only the report."""
    with suppress(OSError):  # a closed terminal must not stop the clean-up
        print(printable(f"kubetron: {news}"), file=sys.stderr, flush=True)


def treat_signals_as_ctrl_c() -> None:
    """So that a CI job's time limit, or a terminal that closes, leaves nothing behind either."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
