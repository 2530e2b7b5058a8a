import pytest

from tests.training.harness import in_worker, run
from tests.training.published import CONFIGS, Published, publish_all
from tests.training.served import logits_in_transformers


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    """An unbroken run on one rank, made once for each set of changes."""
    runs = {}

    def run_once(*changes):
        if repr(changes) not in runs:
            runs[repr(changes)] = run(tmp_path_factory.mktemp("baseline"), *changes)
        return runs[repr(changes)]

    return run_once


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny model of each family, in a folder that transformers wrote."""
    root = tmp_path_factory.mktemp("published")
    in_worker(publish_all, root)
    return {kind: Published(root / kind) for kind in CONFIGS}


@pytest.fixture(scope="session")
def published_logits(published):
    logits = in_worker(logits_in_transformers, *(model.expected for model in published.values()))
    return dict(zip(published, logits, strict=True))
