from contextlib import closing

import pytest

from tests.launcher.gang import Gang


@pytest.fixture
def gang(tmp_path):
    with closing(Gang(tmp_path)) as made:
        yield made
