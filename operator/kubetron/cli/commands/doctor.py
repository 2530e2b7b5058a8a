"""`kubetron doctor`: proves a cluster, or this machine, before a real run."""

import json
import re
import signal
import time
from pathlib import Path
from secrets import token_hex
from typing import Annotated

import typer

from kubetron.cli.options import (
    ClusterTarget,
    Context,
    Kubeconfig,
    Namespace,
    Output,
    OutputFormat,
    Overrides,
    UsageError,
)

MAX_NODES = 256
WAIT_SECONDS = 300
FOR_A_CLUSTER = ("profile", "nodes", "node_names", "queue", "wait")

Local = Annotated[bool, typer.Option("--local", help="Check this machine, and no cluster.")]
Folder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="With --local: where runs will be kept. Default: here.")
]
ProfileName = Annotated[str | None, typer.Option(metavar="NAME", help="The TrainingProfile to check.")]
Nodes = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=MAX_NODES, help="How many nodes. Default: 2, if it has.")
]
NodeNames = Annotated[
    list[str] | None, typer.Option("--node", metavar="NAME", help="A node to check. Give it for each.")
]
Queue = Annotated[str | None, typer.Option(metavar="NAME", help="The Kueue queue to go through.")]
Wait = Annotated[
    int | None,
    typer.Option(
        metavar="SECONDS", min=1, help=f"How long the pods may take to start. Default: {WAIT_SECONDS}."
    ),
]


def doctor(
    invocation: typer.Context,
    local: Local = False,
    folder: Folder = None,
    profile: ProfileName = None,
    nodes: Nodes = None,
    node_names: NodeNames = None,
    queue: Queue = None,
    wait: Wait = None,
    overrides: Overrides = None,
    output: Output = OutputFormat.TABLE,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Prove a cluster's GPUs, network and volume with short real pods."""
    from kubetron.cli.cluster.client import ClusterClient
    from kubetron.cli.doctor import report
    from kubetron.cli.doctor.cluster import ClusterRequest, examine_cluster
    from kubetron.cli.doctor.local import examine_machine
    from kubetron.cli.doctor.verdicts import judge
    from kubetron.cli.doctor.visit import Visit, check_settable, say, treat_signals_as_ctrl_c
    from kubetron.cli.inputs.overrides import combine_overrides
    from kubetron.recipe.schema.spec import DEFAULT_PROFILE

    target, values = ClusterTarget.of(invocation), combine_overrides(overrides or [])
    _refuse_misplaced_options(invocation, target)
    check_settable(values)
    visit, name, began = Visit(), f"doctor-{token_hex(4)}", time.monotonic()
    treat_signals_as_ctrl_c()
    try:
        if local:
            examine_machine(visit, name, folder or Path(), values)
        else:
            chosen = _chosen_nodes(node_names or [], nodes)
            request = ClusterRequest(
                profile or DEFAULT_PROFILE, nodes, chosen, queue, wait or WAIT_SECONDS, values
            )
            examine_cluster(visit, name, ClusterClient(target), request)
    except KeyboardInterrupt:
        say(f"interrupted; {visit.leftovers or 'nothing is left behind'}")
        raise typer.Exit(128 + signal.SIGINT) from None
    verdicts, seconds = judge(visit), time.monotonic() - began
    if output is OutputFormat.JSON:
        print(json.dumps(report.as_json(visit, verdicts, seconds), indent=2))
    else:
        print(report.as_text(visit, verdicts, seconds))
    raise typer.Exit(0 if report.has_passed(verdicts) else 1)


def _refuse_misplaced_options(invocation: typer.Context, target: ClusterTarget) -> None:
    given = [option for option in invocation.command.params if invocation.params.get(option.name or "")]
    for_a_cluster = [option.opts[0] for option in given if option.name in FOR_A_CLUSTER] + target.words
    if invocation.params["local"] and for_a_cluster:
        raise UsageError(f"{for_a_cluster[0]} is for a cluster; leave it out, or leave out --local")
    if invocation.params["folder"] and not invocation.params["local"]:
        raise UsageError("--folder is for this machine; add --local, or use --set storage.claimName=NAME")


def _chosen_nodes(given: list[str], count: int | None) -> list[str]:
    """The names, which may have commas between them or be as `kubectl get -o name` prints them."""
    words = (word.removeprefix("node/") for text in given for word in re.findall(r"[^,\s]+", text))
    names = list(dict.fromkeys(words))
    if given and not 0 < len(names) <= MAX_NODES:
        raise UsageError(f"--node names {len(names)} nodes; name 1 to {MAX_NODES}")
    if names and count and count > len(names):
        raise UsageError(f"--nodes {count} is more than the {len(names)} that --node names; leave it out")
    return names
