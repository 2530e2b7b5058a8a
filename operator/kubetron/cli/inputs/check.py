"""From files to checked launches, by the path that the operator takes."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kubetron.cli.inputs import files
from kubetron.cli.options import UsageError
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.registry import placer_for, placer_labels, warnings_of
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.env import token_warnings
from kubetron.recipe.launch import Launch
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import find_basis, stage_settings, validate_profile
from kubetron.recipe.schema.spec import DEFAULT_PROFILE, PROFILE_KIND, RECIPE_KIND
from kubetron.rules.profile_limits import ProfileLimits, Profiles, namespace_problems

if TYPE_CHECKING:
    from kubetron.cli.inputs.cluster_dump import ClusterDump

type NodeLabels = Sequence[Mapping[str, str]]


def check_all(
    documents: files.Documents,
    history: History = NO_HISTORY,
    nodes: NodeLabels = (),
    profiles: Profiles | None = None,
) -> list[Launch]:
    """The launch of each recipe. Raises UsageError with the errors of all, and prints their warnings.

    `profiles` are the cluster's, whose limits hold too.
    """
    launches, errors = [], []
    for name, profile in documents.profiles.items():
        try:
            validate_profile(profile)
        except RecipeError as error:
            errors.append(f"{PROFILE_KIND} {name} is not valid:\n{error}")
        else:
            for problem in token_warnings(profile):
                print(f"warning: {PROFILE_KIND} {name}: {problem}", file=sys.stderr)
    if errors:
        raise UsageError("\n".join(errors))
    for document in documents.recipes:
        try:
            launch = _prepare(document, documents.profile_of(document), history, nodes)
            _require_allowed(launch, document, {**(profiles or {}), **documents.profiles})
            launches.append(launch)
        except RecipeError as error:
            errors.append(f"{document.source}: {document.owner.name} is not valid:\n{error}")
    for warning in (warning for launch in launches for warning in launch.warnings):
        print(f"warning: {warning}", file=sys.stderr)
    if errors:
        raise UsageError("\n".join(errors))
    return launches


def check_one(path: str, overrides: list[str], history: History = NO_HISTORY) -> Launch:
    return check_one_labelled(path, overrides, history)[0]


def check_one_labelled(
    path: str,
    overrides: list[str],
    history: History = NO_HISTORY,
    dump: "ClusterDump | None" = None,
    namespace: str | None = None,
) -> tuple[Launch, PlacerContext]:
    """One recipe's launch and metadata. A profile in the file counts before one in the `dump`."""
    documents = files.read([path], overrides, namespace)
    if len(documents.recipes) != 1:
        raise UsageError(f"{path}: it holds {len(documents.recipes)} {RECIPE_KIND}s; give a file with one")
    (document,) = documents.recipes
    if dump and (name := str(document.spec.get("profile") or DEFAULT_PROFILE)) in dump.profiles:
        documents.profiles.setdefault(name, dump.profiles[name])
    nodes, profiles = (dump.node_labels, dump.profiles) if dump else ((), None)
    (launch,) = check_all(documents, history, nodes, profiles)
    return launch, PlacerContext(
        placer_labels(document.labels, document.annotations),
        recipe_annotations=document.annotations,
        stages=stage_settings(document.spec, documents.profile_of(document)),
    )


def _prepare(document: files.RecipeDocument, profile: Json, history: History, nodes: NodeLabels) -> Launch:
    basis = find_basis(document.spec, profile)
    launch = prepare_launch(document.owner, document.spec, basis, history=history, node_labels=nodes)
    warnings = warnings_of(launch, placer_labels(document.labels, document.annotations))
    return launch.model_copy(update={"warnings": warnings})


def _require_allowed(launch: Launch, document: files.RecipeDocument, profiles: Profiles) -> None:
    limits, labels = ProfileLimits.of(launch, profiles), placer_labels(document.labels, document.annotations)
    problems = [*limits.spec_problems(), *limits.label_problems(labels, placer_for(launch, labels).name)]
    problems += limits.stage_problems(document.spec)
    if (namespace := launch.owner.namespace) != "default":  # as it is for a file that leaves it to kubectl
        problems = list(namespace_problems(launch.recipe.profile, namespace, profiles)) or problems
    if problems:
        raise RecipeError(problems)
