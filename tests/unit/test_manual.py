"""The manual keeps up with the code."""

import re
import tomllib

import pytest

from kubetron import __version__
from kubetron.cli import files, launches
from kubetron.controller.reasons import Reason
from kubetron.recipe import yaml_io
from kubetron.report import Cause
from tests.support.recipes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RESOURCES = {path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.yaml"))} | {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"```yaml\n(apiVersion: kubetron.*?)```", page.read_text(), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", RESOURCES)
def test_the_example_is_valid_with_no_warning(name, tmp_path):
    (tmp_path / "example.yaml").write_text(RESOURCES[name])
    checked = launches.check_all(files.read([str(tmp_path / "example.yaml")], []))
    assert [warning for launch in checked for warning in launch.warnings] == []


def test_every_reason_has_an_entry_for_the_person_on_call():
    page = (ROOT / "docs" / "failures.md").read_text()
    assert [reason for reason in [*Reason, *Cause] if f"`{reason}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_package_and_the_chart_have_one_version():
    (chart,) = yaml_io.load_all((ROOT / "helm" / "kubetron" / "Chart.yaml").read_bytes())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == chart["appVersion"] == __version__


def test_the_fields_that_the_guide_for_nemo_users_names_exist():
    fields = set(re.findall(r"^\| `([\w.]+)`", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE))
    answers = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs" / "from-nemo.md").read_text(), re.MULTILINE)
    named = set(re.findall(r"`(\w+\.[\w.]+)`", " ".join(answers)))
    assert len(named) > 40
    assert named - fields == {"metadata.name"}
