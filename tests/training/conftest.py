import pytest

from tests.training.harness import run


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    """An unbroken run on one rank, made once for each set of changes."""
    runs = {}

    def run_once(*changes):
        if repr(changes) not in runs:
            runs[repr(changes)] = run(tmp_path_factory.mktemp("baseline"), *changes)
        return runs[repr(changes)]

    return run_once
