"""`kubetron plan`: the dry run."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from kubetron.cli.options import (
    ClusterTarget,
    File,
    Output,
    OutputFormat,
    Overrides,
    RecipeNamespace,
    UsageError,
)

if TYPE_CHECKING:
    from rich.console import RenderableType

    from kubetron.cli.inputs.cluster_dump import ClusterDump
    from kubetron.manifests.placers.base import Placer, PlacerContext
    from kubetron.placement.preview import Preview
    from kubetron.placement.solver import Shortage
    from kubetron.recipe.base import Json
    from kubetron.recipe.launch import Launch

DUMP_HELP = (
    "Also place it in this cluster: the output of `kubectl get nodes,pods,trainingprofiles -A -o json`."
)
NULL_ON_THE_CPU = ("stepSeconds", "tokensPerSecondPerDevice")
DumpFile = Annotated[str | None, typer.Option("--cluster", metavar="DUMP", help=DUMP_HELP)]
FAILURE_HELP = "The rate of failures that the goodput is predicted for. The default is one in 50,000."
FailureRate = Annotated[int | None, typer.Option(metavar="HOURS", min=1, max=10**12, help=FAILURE_HELP)]


def plan(
    invocation: typer.Context,
    file: File,
    overrides: Overrides = None,
    cluster: DumpFile = None,
    gpu_hours_per_failure: FailureRate = None,
    output: Output = OutputFormat.TABLE,
    namespace: RecipeNamespace = None,
) -> None:
    """Show what each recipe in a file amounts to, without running it."""
    from rich.console import Console, Group

    from kubetron.cli.inputs.check import check_labelled
    from kubetron.cli.inputs.cluster_dump import ClusterDump, read_dump
    from kubetron.placement.solver import Shortage

    if file == cluster == "-":
        raise UsageError("only one of FILE and --cluster can be standard input; save the other to a file")
    dump = ClusterDump() if cluster is None else read_dump(cluster)
    namespace = ClusterTarget.of(invocation).namespace
    plans, shortages = [], []
    for index, (launch, context) in enumerate(check_labelled(file, overrides or [], dump, namespace)):
        placed = None if cluster is None else _place(launch, dump)
        found, view = _plan_of(launch, context, dump, placed, gpu_hours_per_failure)
        plans.append({"name": launch.owner.name} | found)
        if output is not OutputFormat.JSON:
            Console().print(Group("", view) if index else view)
        if isinstance(placed, Shortage):
            shortages.append(f"{launch.owner.name} would wait in this cluster: {placed.message}")
    if output is OutputFormat.JSON:
        print(json.dumps(plans if len(plans) > 1 else plans[0], indent=2))
    if shortages:
        raise UsageError("\n".join(shortages))


def _plan_of(
    launch: "Launch",
    context: "PlacerContext",
    dump: "ClusterDump",
    placed: "Preview | Shortage | None",
    gpu_hours_per_failure: int | None,
) -> "tuple[Json, RenderableType]":
    """One recipe's plan as JSON, and as a page."""
    from rich.console import Group

    from kubetron.cli.views.placement import PlacementView
    from kubetron.cli.views.plan import plan_view
    from kubetron.manifests.placers.registry import placer_for
    from kubetron.manifests.stages import pod_needs, stages_of
    from kubetron.placement.preview import Preview
    from kubetron.planning.plan import make_plan
    from kubetron.planning.time import NetworkPlacement

    placement = None
    if isinstance(placed, Preview):
        labels_by_node = {node.name: node.labels for node in placed.nodes}
        placement = NetworkPlacement.of(launch.levels, labels_by_node, [node.name for node in placed.nodes])
    planned = make_plan(launch.recipe, dump.node_labels, placement, launch.runners_up, gpu_hours_per_failure)
    warnings = (
        _warnings(placed, placer_for(launch, context.recipe_labels)) if isinstance(placed, Preview) else []
    )
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    stages = {
        stage: pod_needs(stage, launch.recipe, context.stages).as_quantities()
        for stage in stages_of(launch.recipe, context.stages)
    }
    found = dict.fromkeys(NULL_ON_THE_CPU) | planned.to_json()
    found |= {
        "warnings": launch.warnings + warnings,
        "spec": launch.recipe.to_json(),
        "cpuStages": stages,
    }
    if placed:
        found["placement"] = placed.to_json() if isinstance(placed, Preview) else {"shortage": placed.message}
    view = plan_view(launch, planned, stages)
    return found, Group(view, "", PlacementView(placed)) if isinstance(placed, Preview) else view


def _place(launch: "Launch", dump: "ClusterDump") -> "Preview | Shortage":
    from kubetron.manifests.render import pod_spec
    from kubetron.placement.demand import Demand
    from kubetron.placement.preview import preview

    try:
        demand = Demand.of(launch.recipe, pod_spec(launch, list(dump.nodes.values())), launch.levels)
    except ValueError as error:
        raise UsageError(f"spec.podTemplate: {error}; write it as in a Pod") from None
    return preview(demand, dump.cluster_for(launch.owner))


def _warnings(placed: "Preview", placer: "Placer") -> list[str]:
    warnings, levels = list(placed.score.warnings), placed.demand.levels
    if not levels and placed.demand.graph.axes:
        warnings.append("no topology is given, so all nodes count as equally near; add the TrainingProfile")
    warnings += [
        f"no node has the label {level.node_label} of the level {level.name}; check the profile's topology"
        for level in levels
        if not level.nvlink and not any(level.node_label in node.labels for node in placed.cluster.nodes)
    ]
    if not placer.uses_operator_queue:
        warnings.append(f"this is the placement of the placer kubetron; {placer.name} will make its own")
    return warnings
