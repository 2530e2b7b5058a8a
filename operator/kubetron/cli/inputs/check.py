"""From files to checked launches, by the path that the operator takes."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kubetron.cli.inputs import files
from kubetron.cli.inputs.chains import FileChain, refuse_without_a_cluster, why_incomplete
from kubetron.cli.options import UsageError
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.registry import placer_for, placer_labels, warnings_of
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.env import token_warnings
from kubetron.recipe.launch import Launch
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import stage_settings, validate_profile
from kubetron.recipe.schema.spec import DEFAULT_PROFILE, PROFILE_KIND, RECIPE_KIND
from kubetron.recipe.schema.stages import StageSettings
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

    `profiles` are the cluster's, whose limits hold too. A recipe whose parent is not given has no launch.
    """
    _check_profiles(documents)
    launches, errors = [], []
    for document in documents.recipes:
        chain = FileChain(document, documents)
        for note in chain.notes():
            print(f"warning: {note}", file=sys.stderr)
        try:
            if chain.absent_ancestor:
                chain.check_own_fields()
                continue
            launch = _prepare(chain, history, nodes)
            _require_allowed(launch, document, {**(profiles or {}), **documents.profiles})
            launches.append(launch)
        except RecipeError as error:
            errors.append(f"{document.source}: {document.owner.name} is not valid:\n{error}")
    for launch in launches:
        whose = f"{launch.owner.name}: " if len(documents.recipes) > 1 else ""
        for warning in launch.warnings:
            print(f"warning: {whose}{warning}", file=sys.stderr)
    if errors:
        raise UsageError("\n".join(errors))
    return launches


def check_one(path: str, overrides: list[str], history: History = NO_HISTORY) -> Launch:
    """The launch of a file's one recipe, for a command that works with no cluster."""
    return check_one_with_stages(path, overrides, history)[0]


def check_one_with_stages(path: str, overrides: list[str], history: History) -> tuple[Launch, StageSettings]:
    """Also its `stages`, which are no part of a launch."""
    documents = files.read([path], overrides)
    refuse_without_a_cluster(documents)
    if len(documents.recipes) != 1:
        raise UsageError(f"{path}: it holds {len(documents.recipes)} {RECIPE_KIND}s; give a file with one")
    return check_all(documents, history)[0], _context(documents.recipes[0], documents).stages


def check_labelled(
    path: str, overrides: list[str], dump: "ClusterDump | None" = None, namespace: str | None = None
) -> list[tuple[Launch, PlacerContext]]:
    """Each recipe's launch and metadata. A profile in the file counts before one in the `dump`."""
    documents = files.read([path], overrides, namespace)
    if not documents.recipes:
        raise UsageError(f"{path}: it holds 0 {RECIPE_KIND}s; give a file with one")
    for document in documents.recipes:
        if dump and (name := str(document.spec.get("profile") or DEFAULT_PROFILE)) in dump.profiles:
            documents.profiles.setdefault(name, dump.profiles[name])
        if absent := FileChain(document, documents).absent_ancestor:
            raise UsageError(f"{document.source}: {why_incomplete(document, absent)}")
    nodes, profiles = (dump.node_labels, dump.profiles) if dump else ((), None)
    launches = check_all(documents, NO_HISTORY, nodes, profiles)
    return [
        (launch, _context(each, documents)) for launch, each in zip(launches, documents.recipes, strict=True)
    ]


def _check_profiles(documents: files.Documents) -> None:
    errors = []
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


def _context(document: files.RecipeDocument, documents: files.Documents) -> PlacerContext:
    return PlacerContext(
        placer_labels(document.labels, document.annotations),
        recipe_annotations=document.annotations,
        stages=stage_settings(document.spec, documents.profile_of(document)),
    )


def _prepare(chain: FileChain, history: History, nodes: NodeLabels) -> Launch:
    document = chain.document
    launch = prepare_launch(
        document.owner,
        document.spec,
        chain.basis(),
        history=history,
        node_labels=nodes,
        claims=chain.claims(),
    )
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
