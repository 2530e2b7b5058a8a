"""`kubetron run`, as a user starts it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import psutil

from kubetron.recipe.merge import merge
from kubetron.report import Report
from tests.support.waiting import wait_for
from tests.training.harness import read_metrics
from tests.training.miniatures import DEEPSEEK

DEVICE = os.environ.get("KUBETRON_TEST_DEVICE", "gpu")
KUBETRON = Path(sys.executable).with_name("kubetron")
PATIENCE_SECONDS = 300

# Heads are wide enough for the attention kernels that real models get.
SMALL = {
    "data": {"format": "mock"},
    "resources": {"device": DEVICE},
    "model": {
        "layers": 2,
        "hiddenSize": 256,
        "ffnHiddenSize": 512,
        "attentionHeads": 4,
        "kvHeads": 2,
        "vocabSize": 1000,
    },
    "training": {
        "steps": 6,
        "globalBatchSize": 4,
        "microBatchSize": 2,
        "sequenceLength": 128,
        "kernels": "torch",
    },
    "optimizer": {"lr": 1e-3},
    "schedule": {"decaySteps": 10},
    "evaluation": {"everySteps": 3, "batches": 1},
    "logging": {"tensorboard": False},
}
WIDER = {
    "mla": {"qRank": 96, "kvRank": 64, "ropeHeadDim": 32, "valueHeadDim": 64},
    "moe": {"ffnHiddenSize": 64, "sharedFfnHiddenSize": 128},
}
MODELS = {
    "llama": {},
    "deepseek": merge(DEEPSEEK, {"model": WIDER}),
    "bert": {
        "model": {"family": "bert", "kvHeads": 4, "bert": {"style": "huggingface"}},
        "megatron": {"dataset": {"short_sequence_probability": 0.5}},
    },
    "retro": {"model": {"family": "retro", "retro": {"chunkSize": 16, "encoderLayers": 2}}},
}


def training(**settings):
    return {"training": settings}


class Run:
    def __init__(self, folder, *changes):
        self.folder, self.log = folder, folder.with_suffix(".log")
        recipe = {"apiVersion": "kubetron.dev/v1alpha1", "kind": "TrainingRecipe", "metadata": {"name": "a"}}
        self.file = folder.with_suffix(".json")
        self.file.write_text(json.dumps(recipe | {"spec": reduce(merge, changes, SMALL)}))

    @contextmanager
    def going(self, exit_code=0):
        """Yields the launcher, and then waits for it."""
        command = [shutil.which("kubetron") or KUBETRON, "run", self.file, "--output", self.folder]
        with (
            self.log.open("w") as log,
            psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT) as launcher,
        ):
            try:
                yield launcher
                assert launcher.wait(PATIENCE_SECONDS) == exit_code
            finally:
                if launcher.poll() is None:
                    launcher.kill()
                print(self.log.read_text()[-3000:])

    def finish(self, exit_code=0):
        with self.going(exit_code):
            return self

    def wait_for_words(self, words, launcher):
        wait_for(lambda: words in self.log.read_text() or launcher.poll() is not None, PATIENCE_SECONDS, 0.02)

    @property
    def metrics(self):
        return read_metrics(self.folder)

    @property
    def result(self):
        return Report.model_validate_json((self.folder / "result.json").read_bytes())


def largest_gap(run, reference):
    """Relative, in the losses and gradient norms of the steps that `run` made."""
    theirs = {line["step"]: line for line in reference.metrics}
    return max(
        abs(line[name] / theirs[line["step"]][name] - 1)
        for line in run.metrics
        for name in ("loss", "gradNorm", "validationLoss", "mtpLoss")
        if name in theirs[line["step"]]
    )
