"""What the pods of a live workload are doing. Pure."""

from datetime import timedelta

from kubetron.controller.diagnose import why_not_scheduled, why_not_started
from kubetron.controller.losses import silent_pods
from kubetron.controller.observation import Observation
from kubetron.controller.pod_records import Pod
from kubetron.controller.reasons import Reason, Why
from kubetron.controller.state import State
from kubetron.controller.status import Phase
from kubetron.manifests.names import service_name
from kubetron.recipe.launch import Launch
from kubetron.report import Activity, Report

LAUNCHER_START_TIME = timedelta(seconds=60)
STEPPING = (Activity.TRAINING, Activity.EVALUATING, Activity.SAVING)
ACTIVITY_WORDS = {
    Activity.STARTING: "the workers are starting",
    Activity.DOWNLOADING: "downloading the first weights",
    Activity.PREPARING_DATA: "preparing the data",
    Activity.LOADING: "loading a checkpoint",
}


def active_state(seen: Observation, launch: Launch) -> State:
    nodes, previous = launch.recipe.resources.nodes, seen.resource.status.phase
    has_trained = previous in ("Running", "Recovering")
    if why := why_not_scheduled(seen.gang, nodes, seen.clues):
        return State("Recovering" if has_trained else "Pending", seen.shortage or why, is_incomplete=True)
    waiting: Phase = "Recovering" if has_trained else "Starting"
    if why := why_not_started(seen.gang, seen.clues) or _silence(seen, launch):
        return State(waiting, why, is_scheduled=True, is_incomplete=True)
    report = seen.leader_report
    if report is None or report.identity != launch.identity:
        return _unheard(seen, previous if has_trained else "Starting")
    if report.activity in STEPPING:
        return State("Running", Why(Reason.TRAINING, f"training on {nodes} pod(s)"), is_scheduled=True)
    if report.activity is Activity.EXPORTING:
        return State("Running", Why(Reason.EXPORTING, "writing the export"), is_scheduled=True)
    return _before_a_step(seen, launch, report, waiting)


def _silence(seen: Observation, launch: Launch) -> Why | None:
    for pod, _ in silent_pods(seen):
        patience = launch.recipe.recovery.node_loss_seconds
        message = (
            f"pod {pod.name} on {pod.node} has fallen silent, and is replaced after {patience} s of that"
        )
        return Why(Reason.POD_SILENT, message)
    return None


def _before_a_step(seen: Observation, launch: Launch, report: Report, waiting: Phase) -> State:
    nodes = launch.recipe.resources.nodes
    doing = ACTIVITY_WORDS.get(report.activity, f"{report.joined} of {nodes} launchers have joined")
    is_incomplete = report.activity is Activity.JOINING and report.joined < nodes
    if (
        is_incomplete
        and report.joined
        and _have_had_time(seen, seen.gang)
        and not _has_just_failed(seen, report)
    ):
        message = f"{doing}; check that the other pods can resolve {service_name(launch.owner)} and reach it"
        why = Why(Reason.LAUNCHERS_MISSING, message)
    elif report.recovering:
        waiting, why = "Recovering", Why(Reason.RECOVERING, doing)
    else:
        why = Why(Reason.STARTING, doing)
    return State(waiting, why, is_scheduled=True, is_incomplete=is_incomplete)


def _unheard(seen: Observation, phase: Phase) -> State:
    """Never incomplete: behind a network policy, training may be going well."""
    leader = seen.gang[0]
    if _have_had_time(seen, [leader]):
        message = f"pod {leader.name} does not answer; check that network policies let the operator reach it"
        return State(phase, Why(Reason.LEADER_UNREACHABLE, message), is_scheduled=True)
    waiting: Phase = "Starting" if phase == "Starting" else "Recovering"
    return State(waiting, Why(Reason.STARTING, "the launchers are starting"), is_scheduled=True)


def _have_had_time(seen: Observation, pods: list[Pod]) -> bool:
    return all(pod.running_since and seen.now - pod.running_since > LAUNCHER_START_TIME for pod in pods)


def _has_just_failed(seen: Observation, report: Report) -> bool:
    return report.restarts.last is not None and seen.now - report.restarts.last.time <= LAUNCHER_START_TIME
