import json
import re
import tomllib
from collections.abc import Iterator

import pytest
import yaml

from tests.chart.helm import CHART, ROOT, Chart, Object, RefusedError


def test_the_chart_passes_strict_lint(chart: Chart) -> None:
    chart.helm("lint", "--strict")


def test_the_values_of_the_demo_pass_strict_lint(chart: Chart) -> None:
    chart.helm("lint", "--strict", values=yaml.safe_load((ROOT / "hack/demo-values.yaml").read_text()))


def test_the_default_image_tag_is_the_version_of_the_package(chart: Chart) -> None:
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart.pod()["containers"][0]["image"] == f"kubetron-operator:{version}"
    assert chart.profile_defaults() == {"image": f"kubetron-trainer:{version}"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"nodeselector": {}}, "nodeselector"),
        ({"image": {"repo": "operator"}}, "repo"),
        ({"image": {"pullPolicy": "Sometimes"}}, "pullPolicy"),
        ({"trainerImage": {"tag": 26.10}}, "tag"),
        ({"resources": {"limit": {"cpu": 1}}}, "limit"),
        ({"profile": {"default": {}}}, "default"),
    ],
)
def test_a_wrong_value_is_refused_by_name(chart: Chart, values: Object, named: str) -> None:
    with pytest.raises(RefusedError, match=rf"[/']{re.escape(named)}\b"):
        chart.render(values)


def undescribed(schema: Object, path: str) -> Iterator[str]:
    if not schema.get("description"):
        yield path
    for name, field in schema.get("properties", {}).items():
        yield from undescribed(field, f"{path}.{name}")
    if "items" in schema:
        yield from undescribed(schema["items"], f"{path}[]")


def test_every_value_has_a_description() -> None:
    assert not list(undescribed(json.loads((CHART / "values.schema.json").read_text()), "values"))
