"""The manual keeps up with the code."""

import json
import re
import tomllib
from itertools import pairwise

import pytest
from jsonschema import Draft7Validator
from typer.main import get_command

from kubetron import __version__
from kubetron.cli.app import app
from kubetron.cli.inputs import check, files
from kubetron.cli.inputs.overrides import combine_overrides
from kubetron.objects.status import Reason
from kubetron.recipe import presets, yaml_io
from kubetron.recipe.merge import merge
from kubetron.recipe.parsing import parse_section
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from tests.support.manual import PAGES, blocks, commands
from tests.support.recipes import ROOT, at_path, example_spec, launch_of, tiny

CHART = ROOT / "helm" / "kubetron"
EDITOR = Draft7Validator(json.loads((ROOT / "schema" / "kubetron.json").read_text()))
YAML = {path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.yaml"))} | blocks("yaml")
RESOURCES = [name for name, text in YAML.items() if re.search("^apiVersion: kubetron", text, re.MULTILINE)]
# A part of a spec must suit at least one of these.
HOSTS = [
    example_spec(),
    {"preset": "llama3_8b", "task": "finetune"},
    *({"preset": name} for name in presets.names()),
]
PLACEHOLDER = re.compile(r"[A-Z_]+|.*(\.\.\.|[$<]).*")


@pytest.mark.parametrize("name", RESOURCES)
def test_the_example_is_valid_with_no_warning(name, tmp_path):
    (tmp_path / "example.yaml").write_text(YAML[name])
    checked = check.check_all(files.read([str(tmp_path / "example.yaml")], []))
    assert [warning for launch in checked for warning in launch.warnings] == []
    for document in yaml_io.load_all(YAML[name]):
        EDITOR.validate(document)


@pytest.mark.parametrize("name", [name for name in YAML if name not in RESOURCES])
def test_other_yaml_is_part_of_a_spec_a_preset_the_charts_values_or_a_whole_object(name):
    for document in yaml_io.load_all(YAML[name]):
        if "kind" in document:
            assert document["apiVersion"]
            assert document["metadata"]["name"]
        elif "extends" in document:
            assert launch_of(merge(presets.load(document["extends"]).spec, document["spec"]))
        elif (refusal := refusal_in_every_host(document.get("spec", document))) is not None:
            assert chart_errors(document) == [], refusal


def refusal_in_every_host(part):
    levels = [{"name": name, "nodeLabel": f"example.com/{name}"} for name in ("spine", "leaf", "nvlink")]
    refusals = []
    for host in [*HOSTS, {}]:
        try:
            launch_of(merge(host, part), {"topology": levels})
        except RecipeError as error:
            refusals.append(str(error))
        else:
            return None
    return min(refusals, key=len)


def chart_errors(values):
    def laid_over(base, override):
        if not (isinstance(base, dict) and isinstance(override, dict)):
            return override
        return base | {key: laid_over(base.get(key), value) for key, value in override.items()}

    (defaults,) = yaml_io.load_all((CHART / "values.yaml").read_bytes())
    schema = Draft7Validator(json.loads((CHART / "values.schema.json").read_text()))
    return list(schema.iter_errors(laid_over(defaults, values)))


@pytest.mark.parametrize("words", commands("kubetron|kubectl[- ]kubetron"), ids=" ".join)
def test_a_command_has_the_flags_choices_and_fields_that_are_shown(words):
    command, rest = get_command(app), [word.strip("[]") if "=" not in word else word for word in words]
    while True:
        context = command.context_class(command, help_option_names=["-h", "--help"])
        # A sentence may end with a flag, and leave out its value.
        rest += ["VALUE"] * takes_a_value(command, rest[-1:])
        given, rest, parameters = command.make_parser(context).parse_args(rest)
        for parameter in parameters:
            check_value(parameter, given.get(parameter.name))
        if not (rest and hasattr(command, "commands")):
            break
        if PLACEHOLDER.fullmatch(rest[0]):
            return
        command, rest = command.commands[rest[0]], rest[1:]
    assert rest == []


def takes_a_value(command, flags):
    options = (option for option in command.params if not getattr(option, "is_flag", True))
    return any(flag in option.opts for option in options for flag in flags)


def check_value(parameter, value):
    choices = parameter.type_descriptor.choices
    if choices and isinstance(value, str) and not PLACEHOLDER.fullmatch(value):
        assert value in choices
    if "--set" in parameter.opts:
        shown = [text for text in value or () if not PLACEHOLDER.fullmatch(text.rpartition("=")[2])]
        parse_section(
            Recipe, merge(tiny(), combine_overrides([text for text in shown if text != "path=value"]))
        )


@pytest.mark.parametrize("words", [w for w in commands("helm") if "helm/kubetron" in w], ids=" ".join)
def test_the_values_that_a_helm_command_sets_are_the_charts(words):
    for flag, setting in pairwise(words):
        if flag == "--set":
            path, _, text = setting.partition("=")
            value = text.strip("{}").split(",") if text[:1] == "{" else yaml_io.load_all(f"- {text}")[0][0]
            assert chart_errors(at_path(path, value)) == []


def test_every_reason_has_an_entry_for_the_person_on_call():
    page = (ROOT / "docs" / "failures.md").read_text()
    assert [reason for reason in [*Reason, *Cause] if f"`{reason}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_package_and_the_chart_have_one_version():
    (chart,) = yaml_io.load_all((CHART / "Chart.yaml").read_bytes())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == chart["appVersion"] == __version__


def test_the_fields_that_the_guide_for_nemo_users_names_exist():
    fields = set(re.findall(r"^\| `([\w.]+)`", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE))
    answers = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs" / "from-nemo.md").read_text(), re.MULTILINE)
    named = set(re.findall(r"`(\w+\.[\w.]+)`", " ".join(answers)))
    assert len(named) > 40
    assert named - fields == {"metadata.name"}
