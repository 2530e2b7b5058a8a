"""A run to inflict faults on. It has no end in sight, and is slow so that an unbroken one soon catches up."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from kubetron.recipe.merge import merge
from kubetron.recipe.pod_contract import STORAGE_MOUNT
from tests.support.cluster import Run, pod_index
from tests.support.metrics import read_curve, read_log
from tests.support.recipes import resource, tiny

CLAIM = "runs"
STEP_DELAY_SECONDS = 0.25
SLOW_STEP_DELAY_SECONDS = 1
PATIENCE_SECONDS = 480  # less than a pod's grace period, and than the default of stallSeconds
NODE_LOSS_SECONDS = 10  # at the least, a machine that is busy with something else would lose nodes by itself
ENDLESS = tiny(
    resources={"nodes": 2},
    model={"layers": 2, "hiddenDropout": 0.1, "attentionDropout": 0.1},
    training={"steps": 1_000_000, "globalBatchSize": 6},
    optimizer={"lr": 1e-3},
    schedule={"warmupSteps": 10, "decaySteps": 2000},
    data={"format": "text", "sources": [{"sample": "pydoc"}], "tokenizer": {"type": "bytes"}},
    checkpoint={"everySteps": 7},
    recovery={"nodeLossSeconds": NODE_LOSS_SECONDS},
    storage={"claimName": CLAIM},
)


class EndlessRun(Run):
    """A run whose pods load fault_injection/sitecustomize.py, which lists what `inject` takes."""

    def __init__(self, namespace, name="first", **sections):
        super().__init__(namespace, name)
        self._volume = namespace.claim(CLAIM)
        self._injected = self._volume / f"faults-{name}"
        shutil.copytree(Path(__file__).parent / "fault_injection", self._injected, dirs_exist_ok=True)
        self._injected.chmod(0o777)
        self.speed_up()
        path = {"name": "PYTHONPATH", "value": f"{STORAGE_MOUNT}/{self._injected.name}"}
        self.spec = merge(ENDLESS, sections)
        self.spec["env"] = [*self.spec.get("env", []), path]

    def start(self):
        """Applies the recipe."""
        self.namespace.apply(resource(self.spec, self.name))
        conditions = self.wait(lambda: self.status.get("conditions"))
        assert ("Validated", "True") in [(each["type"], each["status"]) for each in conditions], conditions
        return self

    def inject(self, name, text=""):
        (self._injected / name).write_text(str(text))

    def clear(self, name):
        (self._injected / name).unlink()

    def slow_down(self):
        """For a long wait, since each step that the run makes meanwhile is one more for the unbroken run."""
        self.inject("step-delay", SLOW_STEP_DELAY_SECONDS)

    def speed_up(self):
        self.inject("step-delay", STEP_DELAY_SECONDS)

    @property
    def folder(self):
        return self._volume / self.namespace.name / self.name

    @property
    def curve(self):
        return read_curve(self.folder)

    @property
    def step(self):
        """The furthest that it has come."""
        return max((record["step"] for record in read_log(self.folder)), default=0)

    @property
    def repeated_steps(self):
        steps = [record["step"] for record in read_log(self.folder)]
        return len(steps) - len(set(steps))

    @property
    def generation(self):
        return max((int(path.name) for path in self.folder.glob("generations/[0-9]*")), default=0)

    @property
    def gang(self):
        """The pods that are there to stay, by index."""
        return sorted(
            (pod for pod in self.live_pods if "deletionTimestamp" not in pod["metadata"]), key=pod_index
        )

    @property
    def restarts(self):
        return self.status["restarts"]

    def wait(self, look, seconds=PATIENCE_SECONDS, interval=0.25):
        return super().wait(look, seconds, interval)

    def wait_for_condition(self, kind, status="True", reason=None, seconds=PATIENCE_SECONDS):
        return super().wait_for_condition(kind, status, reason, seconds)

    def advance(self, steps=3):
        target = self.step + steps
        self.wait(lambda: self.step >= target, interval=0.05)
        return self

    def wait_for_restart(self, generation):
        """Until workers later than those of `generation` have made a step that none made before."""
        self.wait(lambda: self.generation > generation, interval=0.02)
        self.advance(1)

    @contextmanager
    def restarting(self):
        generation = self.generation
        yield
        self.wait_for_restart(generation)

    def finish(self):
        """Brings the end near by an edit, and waits for it."""
        self.edit(training={"steps": self.step + 40})
        self.wait(lambda: not self.gang or self.status["phase"] != "Running")
        self.clear("step-delay")
        self.wait_for_condition("Succeeded")


def train_unbroken(namespace, steps, name="unbroken", **sections):
    """The curve of an EndlessRun of these sections that meets no fault."""
    quick = {"training": {"steps": steps}, "checkpoint": {"everySteps": 0}}
    run = EndlessRun(namespace, name, **merge(sections, quick))
    run.clear("step-delay")
    run.start().wait_for_condition("Succeeded", seconds=PATIENCE_SECONDS + steps)
    assert run.restarts["count"] == 0, run.describe()
    return run.curve
