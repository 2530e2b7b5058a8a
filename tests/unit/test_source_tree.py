"""What docs/architecture.md says of the source tree. import-linter holds the layers."""

import ast
import re
from collections import Counter, defaultdict

import pytest

from kubetron.recipe.families import FAMILY_TRAITS
from tests.support.recipes import ROOT

PACKAGES = (ROOT / "operator" / "kubetron", ROOT / "trainer_image" / "kubetron_trainer")
NAMED_AFTER_A_FAMILY = re.compile(f"is_({'|'.join(FAMILY_TRAITS)})")


@pytest.fixture(scope="module")
def modules():
    return {
        path.relative_to(package.parent): ast.parse(path.read_bytes())
        for package in PACKAGES
        for path in package.rglob("*.py")
    }


def asks_for_the_family(tree):
    """Whether it reads a model's `family`, compares something with a family's name, or has an `is_bert`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(
                attr="family", value=ast.Name(id="model" | "self") | ast.Attribute(attr="model")
            ):
                return True
            case ast.Attribute(attr=name) | ast.Name(id=name) if NAMED_AFTER_A_FAMILY.fullmatch(name):
                return True
            case ast.Compare(left=ast.Attribute(attr="name" | "family"), comparators=others):
                constants = (each for other in others for each in ast.walk(other))
                if any(isinstance(each, ast.Constant) and each.value in FAMILY_TRAITS for each in constants):
                    return True
    return False


@pytest.mark.parametrize(
    ("code", "asks"),
    [
        ("TABLE[recipe.model.family]", True),
        ("model.traits.name in ('gpt', 'retro')", True),
        ("shapes.is_bert", True),
        ("model.traits.is_causal", False),
    ],
)
def test_each_way_of_asking_for_the_family_is_seen(code, asks):
    assert asks_for_the_family(ast.parse(code)) == asks


def test_at_most_ten_files_ask_which_family_a_model_is(modules):
    asking = [str(path) for path, tree in modules.items() if asks_for_the_family(tree)]
    assert 0 < len(asking) <= 10, f"ask `model.traits` or the family's table instead: {asking}"


def test_no_folder_has_over_twenty_modules(modules):
    assert [folder for folder, count in Counter(path.parent for path in modules).items() if count > 20] == []


def test_a_class_name_has_one_meaning(modules):
    homes = defaultdict(list)
    for path, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", (ROOT / "docs" / "architecture.md").read_text())
    sources = [path.as_posix() for package in PACKAGES for path in package.rglob("*.py")]
    files = [name for name in named if name.endswith(".py") and not name.startswith("tests/")]
    assert files
    assert [name for name in files if not any(path.endswith(f"/{name}") for path in sources)] == []
