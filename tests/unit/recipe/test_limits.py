"""One recipe cannot keep the operator busy. Nothing here is timed: without its limit, a case takes hours."""

import json
import re
import tracemalloc
from functools import reduce

import pytest
import yaml

from kubetron.generate.crds import recipe_definition, schema_in
from kubetron.planning import search_budget
from kubetron.recipe import limits, yaml_io
from kubetron.recipe.layout_string import MAX_EXPANDED_LENGTH
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from tests.support.recipes import ROOT, at_path, launch_of, problems_of, recipe_of, resource, tiny

FIELDS = [(fields[0], most) for fields, most in limits.MAXIMA.items() if len(fields) == 1]


@pytest.mark.parametrize(("field", "most"), FIELDS)
def test_a_number_above_its_limit_is_refused_in_words(field, most):
    assert problems_of(merge(tiny(parallelism={"pipeline": 2}), at_path(field, most + 1))) == [
        f"spec.{field}: {most + 1:,} is above Kubetron's limit of {most:,}; use at most {most:,}"
    ]


def limits_in_the_manual():
    rows = re.findall(
        r"^\| `([\w.]+)` \| ([0-9,]+) \|$", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE
    )
    return {field: int(most.replace(",", "")) for field, most in rows if field in dict(FIELDS)}


@pytest.mark.parametrize("field", dict(FIELDS))
@pytest.mark.parametrize("factor", [10, 1000, 2**32])
def test_however_far_above_it_a_number_is_the_error_names_the_manuals_limit(field, factor):
    most = limits_in_the_manual()[field]
    (problem,) = problems_of(merge(tiny(parallelism={"pipeline": 2}), at_path(field, most * factor)))
    assert problem.endswith(f"is above Kubetron's limit of {most:,}; use at most {most:,}")


def test_the_api_server_refuses_by_the_manuals_limits():
    spec = schema_in(recipe_definition())["properties"]["spec"]
    for field, most in limits_in_the_manual().items():
        if not field.startswith("megatron."):  # whose fields the CRD does not spell out
            assert (
                reduce(lambda node, name: node["properties"][name], field.split("."), spec)["maximum"] == most
            )


def test_a_product_above_its_limit_is_refused_with_its_factors():
    assert problems_of(tiny(resources={"nodes": 10_000, "devicesPerNode": 16})) == [
        "spec.resources.nodes: nodes x devicesPerNode = 10000 x 16 = 160,000"
        " is above Kubetron's limit of 131,072; use at most 8,192"
    ]


def test_the_manual_states_every_limit():
    page = (ROOT / "docs" / "recipes.md").read_text()
    for fields, most in limits.MAXIMA.items():
        assert f"| {' x '.join(f'`{field}`' for field in fields)} | {most:,} |" in page
    sizes = [f"{limits.MAX_FILE_BYTES >> 20} MiB", f"{limits.MAX_SPEC_BYTES >> 10} KiB"]
    counts = [f"{limits.MAX_SPEC_VALUES:,} values", f"{MAX_EXPANDED_LENGTH:,} characters"]
    depths = [f"{limits.MAX_FILE_DEPTH} levels", f"{limits.MAX_SPEC_DEPTH} levels"]
    counts.append(f"{limits.MAX_NODE_CONDITIONS} in all")
    counts += [f"{limits.MAX_OBJECT_NODES:,} keys and values", f"{limits.MAX_FILE_OBJECTS:,} recipes"]
    assert [words for words in sizes + counts + depths if words not in page] == []


def variables(count, length):
    return [{"name": f"V{number}", "value": "x" * length} for number in range(count)]


@pytest.mark.parametrize("env", [variables(2, 100_000), variables(4000, 25)], ids=["long", "many"])
def test_a_recipe_of_200_kb_is_accepted_and_fits_its_config_map(env):
    assert 200_000 < len(launch_of(tiny(env=env)).serialize()) < 2**20


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env": variables(6, 100_000)}, "more than 512 KiB"),
        ({"podTemplate": {"spec": reduce(lambda a, _: [a] * 10, range(20), 0)}}, "more than 50,000 values"),
        ({"podTemplate": reduce(lambda a, _: {"a": a}, range(5000), 0)}, "more than 32 levels deep"),
        ({"attempt": 10**5000}, "more than 64 bits"),
        ({"storage": {"size": "9" * 400}}, "at most 64 characters"),
        ({"parallelism": {"pipelineLayout": "(t*9999|)*999"}}, "expands to more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spec_that_is_too_large_is_refused(changes, words):
    (problem,) = problems_of(tiny() | changes)
    assert words in problem


def test_a_profile_has_the_same_limits():
    (problem,) = problems_of(tiny(), {"defaults": {"env": variables(6, 100_000)}})
    assert problem.startswith("spec.profile: in its spec, it holds more than 512 KiB")


def test_a_refusal_stays_short_and_printable_however_much_is_wrong():
    with pytest.raises(RecipeError) as raised:
        launch_of(tiny(**{f"\x1b{number}" + "x" * 2000: 1 for number in range(200)}))
    assert len(str(raised.value)) < 32_768
    assert "\x1b" not in str(raised.value)
    assert str(raised.value).endswith("there are more problems; mend these first")


def chain(link):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}\n" for n in range(200)
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (chain("[@, @, @, @]"), "with its aliases written out"),
        (chain("{<<: [@, @, @]}"), "with its aliases written out"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "with its aliases written out"),
        (chain("[@]"), "nested more than"),
        ("[" * 1_000_000, "nest"),  # libyaml may say so first
        ('{"a":' * 200 + "1" + "}" * 200, "nested more than"),
        ('{"a":' * 100_000, "nested more than"),
    ],
    ids=["aliases", "merges", "long aliases", "deep aliases", "brackets", "json", "endless json"],
)
def test_a_file_that_would_fill_the_memory_or_the_stack_is_refused(text, words):
    with pytest.raises(yaml.YAMLError, match=re.escape(words)):
        yaml_io.load_all(text)


@pytest.mark.parametrize(
    ("head", "item", "tail"),
    [
        ("", "- 1\n", ""),
        ("kind: TrainingRecipe\nspec: [", "a,", "]"),
        ("", "key@: 1\n", ""),
        ("", "---\n", ""),
        ("", "---\nkind: ConfigMap\n", ""),
        ("", "---\nkind: TrainingRecipe\n", ""),
        ("- &a [1]\n", "- *a\n", ""),
        ('{"kind": "TrainingRecipe", "spec": [', '"a",', "1]}"),
        ("", "{}", ""),
        ("", '{"kind": "TrainingRecipe"}\n', ""),
    ],
)
def test_a_file_of_many_small_things_is_refused_before_it_is_built(head, item, tail, monkeypatch):
    monkeypatch.setattr(yaml_io, "MAX_OBJECT_NODES", 1000)
    monkeypatch.setattr(yaml_io, "MAX_FILE_OBJECTS", 100)
    text = head + "".join(item.replace("@", str(number)) for number in range(50_000)) + tail
    tracemalloc.start()
    try:
        with pytest.raises(yaml.YAMLError, match=r"holds more than (1,000 keys|100 recipes)"):
            yaml_io.load_all(text)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(text) + 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("start", ["", "---\n"], ids=["json", "yaml"])
def test_a_list_of_the_largest_recipes_is_read(start):
    spec = {f"k{number}": 0 for number in range(limits.MAX_SPEC_VALUES)}
    listed = {"kind": "List", "items": 2 * [resource(spec)]}
    assert yaml_io.load_all(start + json.dumps(listed)) == [listed]


def test_a_large_recipe_gets_fewer_tries_at_a_remedy():
    def tries(recipe):
        rewrite = search_budget.with_budget(recipe, lambda _: recipe)
        return sum(rewrite({}) is not None for _ in range(2 * search_budget.MAX_TRIES))

    assert tries(recipe_of({"preset": "llama31_405b"})) > 200
    assert 0 < tries(recipe_of(tiny(env=variables(2000, 1)))) < 20
