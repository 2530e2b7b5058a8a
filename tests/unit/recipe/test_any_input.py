"""Whatever comes in, the answer is a result or a message, and never a traceback."""

from functools import reduce

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron.cli.inputs import check, files
from kubetron.cli.inputs.overrides import combine_overrides
from kubetron.cli.options import UsageError
from kubetron.generate.crds import profile_definition, recipe_definition, schema_in
from kubetron.manifests.render import render
from kubetron.planning.plan import make_plan
from kubetron.recipe import layout_string, yaml_io
from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from tests.support.recipes import at_path, launch_of, resource, tiny

TEXT = st.text(st.characters(codec="utf-8"), max_size=6)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
EDGES = st.sampled_from([0, 1, 2, 3, 4, 8, 100, 2**31 - 1])
KEYS = st.sampled_from(["name", "mountPath", "limits", "$patch", "nodeSelectorTerms", "matchExpressions"])
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT | st.sampled_from(["trainer", "delete", "replace"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | TEXT, inner, max_size=3),
    max_leaves=6,
)
POD_PATHS = """metadata.labels metadata.annotations spec.containers spec.initContainers spec.volumes
spec.affinity spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution
spec.schedulingGates spec.tolerations"""
BASES = [tiny(), *({"preset": name} for name in ("llama3_8b", "deepseek_v2_lite", "bert_110m", "retro"))]


def fields_in(schema, prefix=""):
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field
        yield from fields_in(field, f"{prefix}{name}.")


def legal(field):
    """Values that get past the schema, and so reach the rules and the planner."""
    if "enum" in field:
        return st.sampled_from(field["enum"])
    if "items" in field:
        return st.lists(legal(field["items"]), max_size=3)
    if "properties" in field:
        parts = {name: legal(inner) for name, inner in field["properties"].items()}
        return st.fixed_dictionaries(
            {name: parts.pop(name) for name in field.get("required", [])}, optional=parts
        )
    by_type = {"boolean": st.booleans(), "integer": EDGES, "string": TEXT | st.just("/a")}
    return (by_type | {"number": st.sampled_from([0, 1e-320, 0.5, 3, 1e308])}).get(field.get("type"), JSON)


def edits(definition, template):
    fields = dict(fields_in(schema_in(definition)["properties"]["spec"]))
    fields |= {f"{template}.{path}": {} for path in POD_PATHS.split()}
    values = {path: legal(field) for path, field in fields.items()}
    paths = st.sampled_from(list(fields))
    return (
        paths.flatmap(lambda path: values[path].map(lambda value: at_path(path, value))),
        st.builds(at_path, paths, JSON),
    )


LEGAL_EDIT, ANY_EDIT = edits(recipe_definition(), "podTemplate")
PROFILE = st.one_of(edits(profile_definition(), "defaults.podTemplate"))


def launch_or_refuse(spec, profile=None):
    try:
        launch = launch_of(spec, profile)
    except RecipeError as error:
        assert all(problem.message and problem.fix for problem in error.problems)  # noqa: PT017
        return
    assert render(launch)
    assert make_plan(launch.recipe).parameters > 0
    assert Launch.parse(launch.serialize()).hash == launch.hash


@given(st.sampled_from(BASES), ANY_EDIT)
def test_any_value_in_any_field_is_rendered_or_refused_in_words(base, edit):
    launch_or_refuse(merge(base, edit))
    launch_or_refuse(base | edit)  # with its nulls


@given(st.sampled_from(BASES), st.lists(LEGAL_EDIT, min_size=1, max_size=3))
def test_any_recipe_that_the_schema_allows_is_planned_or_refused_in_words(base, changes):
    launch_or_refuse(reduce(merge, changes, base))


@settings(max_examples=60)
@given(PROFILE)
def test_any_profile_is_used_or_refused_in_words(profile):
    launch_or_refuse({"preset": "llama3_8b"}, profile)


@given(st.lists(st.sampled_from([*"EtmL|()*,029 ", "t*4", ")*3", "*999999999", "٣"])).map("".join) | TEXT)
def test_any_layout_string_expands_within_bounds_or_is_refused_in_words(layout):
    try:
        parts = "|".join(layout_string.expand(layout))
    except ValueError:
        parts = ""
    assert set(parts) <= set("EtmL|")
    assert len(parts) <= len(layout) + 2 * layout_string.MAX_EXPANDED_LENGTH
    launch_or_refuse(tiny(resources={"nodes": 2}, parallelism={"pipeline": 2, "pipelineLayout": layout}))


TOKENS = [
    *"{}[],:?|>-#'\"\\%@ \t\n.=",
    ": ",
    "- ",
    "---\n",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!",
    "a",
    "1e",
    "0x",
]
YAML = st.lists(st.sampled_from(TOKENS) | TEXT | st.just("\udc80")).map("".join)


@given(st.binary() | YAML)
def test_any_bytes_are_read_as_json_data_or_refused_with_a_fix(source):
    try:
        documents = yaml_io.load_all(source)
    except yaml.YAMLError as error:
        assert "; " in yaml_io.explain(error)  # noqa: PT017
    else:
        assert yaml_io.load_all(yaml_io.dump_all([[documents]])) == [[documents]]


@given(st.sampled_from(["", "env=", "training.steps=", "a." * 5000 + "a="]), YAML)
def test_any_override_is_read_or_refused_by_name(path, value):
    try:
        assert combine_overrides([path + value])
    except UsageError as error:
        assert str(error).startswith("--set ")  # noqa: PT017


ENVELOPE = "apiVersion kind items spec spec.profile metadata metadata.name metadata.namespace metadata.labels"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("input") / "recipe.yaml"


@given(st.sampled_from([*ENVELOPE.split(), "metadata.annotations"]), JSON)
def test_any_envelope_is_read_or_refused_with_the_files_name(file, path, value):
    file.write_text(yaml_io.dump_all([merge(resource(tiny()), at_path(path, value))]))
    try:
        assert check.check_all(files.read([str(file)], []))
    except UsageError as error:
        assert str(error).startswith(str(file))  # noqa: PT017
