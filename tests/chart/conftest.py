from pathlib import Path

import pytest

from tests.chart.helm import Chart


@pytest.fixture
def chart(tmp_path: Path) -> Chart:
    return Chart(scratch=tmp_path)
