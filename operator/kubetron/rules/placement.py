"""What a recipe asks of its placer. Unlike other rules, these need the profile's topology."""

from collections.abc import Sequence

from kubetron.parallelism.groups import (
    blocks,
    in_one_layer,
    kept_within,
    pod_groups,
    required_subgroups,
    slice_sizes,
)
from kubetron.recipe.pod_template import PREFERRED, REQUIRED, channel_claims, items_at, map_at
from kubetron.recipe.problems import Problem, suggest
from kubetron.recipe.schema.runtime import (
    CLUSTER,
    GROUPINGS,
    HOSTNAME_LABEL,
    NODE,
    SCHEDULER_NAMES,
    Level,
    PlacerName,
    level_names,
)
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems


def placement_problems(recipe: Recipe, levels: Sequence[Level]) -> Problems:
    """Checks keepWithin and the pod's constraints, for a recipe that has passed the other rules."""
    placer = recipe.scheduling.placer
    yield from _settings_for_another_placer(recipe)
    if errors := list(_limits_can_be_kept(recipe, levels)):
        yield from errors
    elif recipe.scheduling.grouping == "consecutive":
        yield from limits_that_kueue_tightens(recipe, levels)
    elif placer in SCHEDULER_NAMES:
        yield from subgroup_problems(recipe, levels, placer)
    elif recipe.scheduling.is_placed_by_kubetron:
        yield from _constraints_that_are_not_weighed(recipe)


def _settings_for_another_placer(recipe: Recipe) -> Problems:
    scheduling = recipe.scheduling
    if scheduling.queue and scheduling.placer == "auto":  # the run would be outside every quota
        fix = "set scheduling.placer to kueue, volcano or kai"
        yield Problem("scheduling.queue", "it does not tell whose queue that is", fix)
    elif scheduling.queue and scheduling.placer in ("kubetron", "scheduler"):
        message = (
            f"scheduling.placer {scheduling.placer} has no queues, so the run is not in {scheduling.queue}"
        )
        yield Problem(
            "scheduling.queue", message, "set scheduling.placer to kueue, volcano or kai", is_warning=True
        )
    for placer, name in SCHEDULER_NAMES.items():
        if map_at(recipe.pod_template, "spec").get("schedulerName") == name and scheduling.placer != placer:
            message = f"by itself it does not have {name} schedule all of the pods or none"
            fix = f"set scheduling.placer to {placer}"
            yield Problem("podTemplate.spec.schedulerName", message, fix, is_warning=True)


def _limits_can_be_kept(recipe: Recipe, levels: Sequence[Level]) -> Problems:
    names = level_names(levels)
    for axis, level in recipe.scheduling.keep_within.limits.items():
        field = f"scheduling.keepWithin.{axis}"
        if level not in names:
            fix = suggest(level, names)
            if not levels:
                fix = f"give the TrainingProfile a topology (for the command, put it in the file), or {fix}"
            yield Problem(field, f"the profile {recipe.profile} has no level {level!r}", fix)
        elif recipe.scheduling.grouping == "none" and pod_groups(recipe, axis):
            message = "the scheduler places one pod at a time, and cannot keep a group together"
            yield Problem(field, message, f"set it to {CLUSTER}, or scheduling.placer to kubetron or kueue")


def limits_that_kueue_tightens(recipe: Recipe, levels: Sequence[Level]) -> Problems:
    """Warnings where slices of consecutive pods keep more together than keepWithin asks for."""
    pods, limits, names = recipe.resources.nodes, kept_within(recipe, levels), level_names(levels)
    sizes = slice_sizes(recipe, levels, limits)
    for axis, depth in limits:
        groups = (group for other, at in limits if at >= depth for group in pod_groups(recipe, other))
        if pod_groups(recipe, axis) and (needed := len(blocks(pods, groups)[0])) < sizes[depth]:
            message = (
                f"Kueue keeps only consecutive pods together, so {sizes[depth]} must share a {names[depth]}"
                f" where {needed} would do"
            )
            fix = "if the run then waits, widen the limit or set scheduling.placer to kubetron"
            yield Problem(f"scheduling.keepWithin.{axis}", message, fix, is_warning=True)


def subgroup_problems(recipe: Recipe, levels: Sequence[Level], placer: PlacerName) -> Problems:
    """Where Volcano or KAI cannot keep together just what keepWithin asks for."""
    layers, names = required_subgroups(recipe, levels), level_names(levels)
    if not layers:
        return
    if GROUPINGS[placer] == "nested":
        if not recipe.scheduling.kai_topology:
            message = f"it is not set, so the run waits for a Topology of KAI that is named {recipe.profile}"
            fix = "set it, best in the profile, to one from `kubectl get topologies.kai.scheduler`"
            yield Problem("scheduling.kaiTopology", message, fix, is_warning=True)
        return
    for axis, level in recipe.scheduling.keep_within.limits.items():
        if level == NODE and pod_groups(recipe, axis):
            message = "its groups span pods, and Volcano cannot keep several pods on one node"
            fix = "widen the limit, or set scheduling.placer to kubetron"
            yield Problem(f"scheduling.keepWithin.{axis}", message, fix)
    if (asked := in_one_layer(layers)[-1]).size > layers[-1].size:
        message = (
            f"Volcano has one layer of subgroups, so {asked.size} pods must share a {names[asked.depth]}"
            f" where {layers[-1].size} would do"
        )
        fix = "if the run then waits, drop a limit or set scheduling.placer to kubetron"
        yield Problem("scheduling.keepWithin", message, fix, is_warning=True)


def _constraints_that_are_not_weighed(recipe: Recipe) -> Problems:
    spec = recipe.pod_template.get("spec") or {}
    spreads = items_at(spec, "topologySpreadConstraints")
    apart = items_at(spec, "affinity", "podAntiAffinity", REQUIRED)
    binding = {
        "affinity.podAffinity": items_at(spec, "affinity", "podAffinity", REQUIRED),
        "affinity.podAntiAffinity": [term for term in apart if term.get("topologyKey") != HOSTNAME_LABEL],
        "topologySpreadConstraints": [
            rule for rule in spreads if rule.get("whenUnsatisfiable") != "ScheduleAnyway"
        ],
        "resourceClaims": [
            each for each in items_at(spec, "resourceClaims") if each not in channel_claims(spec)
        ],
    }
    preferences = {
        f"affinity.{kind}": items_at(spec, "affinity", kind, PREFERRED)
        for kind in ("nodeAffinity", "podAffinity", "podAntiAffinity")
    } | {"topologySpreadConstraints": spreads}
    for field in binding | preferences:
        if binding.get(field):
            message = "Kubetron chooses nodes without regard to it, so the scheduler may refuse them"
        elif preferences.get(field):
            message = "a preference has no effect once Kubetron has chosen the nodes"
        else:
            continue
        fix = "name the suitable nodes with a nodeSelector, or set scheduling.placer to scheduler"
        yield Problem(f"podTemplate.spec.{field}", message, fix, is_warning=True)
