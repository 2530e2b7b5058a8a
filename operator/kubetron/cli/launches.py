"""From files to checked launches, by the path that the operator takes."""

import sys

from kubetron.cli import files
from kubetron.cli.errors import UsageError
from kubetron.planning.prepare import prepare
from kubetron.recipe.follow import NO_HISTORY, History
from kubetron.recipe.launch import Launch
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import find_basis, validate_profile
from kubetron.recipe.spec import PROFILE_KIND, RECIPE_KIND


def check_all(documents: files.Documents, history: History = NO_HISTORY) -> list[Launch]:
    """Raises UsageError with the errors of every document. Warnings go to standard error."""
    launches, errors = [], []
    for name, profile in documents.profiles.items():
        try:
            validate_profile(profile)
        except RecipeError as error:
            errors.append(f"{PROFILE_KIND} {name} is not valid:\n{error}")
    for document in [] if errors else documents.recipes:
        try:
            basis = find_basis(document.spec, documents.profile_of(document))
            launches.append(prepare(document.owner, document.spec, basis, history=history))
        except RecipeError as error:
            errors.append(f"{document.source}: {document.owner.name} is not valid:\n{error}")
    for warning in (warning for launch in launches for warning in launch.warnings):
        print(f"warning: {warning}", file=sys.stderr)
    if errors:
        raise UsageError("\n".join(errors))
    return launches


def check_one(path: str, overrides: list[str], history: History = NO_HISTORY) -> Launch:
    documents = files.read([path], overrides)
    if len(documents.recipes) != 1:
        raise UsageError(f"{path}: it holds {len(documents.recipes)} {RECIPE_KIND}s; give a file with one")
    return check_all(documents, history)[0]
