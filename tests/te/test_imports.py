"""What importing the trainer does where Transformer Engine is installed."""

import re
import subprocess
import sys

from tests.support.recipes import ROOT

# Every use of a GPU from Python starts with `_lazy_init`.
WAITING_WORKER = """
import sys, torch
from kubetron_trainer.worker import warm_up

torch.cuda.is_available = lambda: not sys._getframe(1).f_globals["__name__"].startswith("torch.")
torch.cuda._lazy_init = lambda: sys.exit("an import has started CUDA")
warm_up(on_gpu=True)
assert "transformer_engine.pytorch" in sys.modules
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_a_waiting_worker_gets_no_cuda_context():
    done = python("-c", WAITING_WORKER)
    assert done.returncode == 0, done.stderr


def test_the_images_check_passes_the_tested_release_and_no_other():
    release = re.search(r"ARG TRANSFORMER_ENGINE=(.*)", (ROOT / "trainer_image/Dockerfile").read_text())[1]
    same, other = (python(ROOT / "hack/images/check_trainer.py", each) for each in (release, "2.16"))
    assert same.returncode == 0, same.stderr
    assert (other.returncode, "TRANSFORMER_ENGINE=any" in other.stderr) == (1, True)
