"""`status --watch`, through faults."""

import json
import sys

import pytest

from tests.support.terminal import CTRL_C, on_terminal
from tests.unit.cli.cluster import stories
from tests.unit.cli.cluster.api_server import GONE, RECIPES, Answer, body_of, refusal

RUN = f"{RECIPES}/first"
MAIN = "from kubetron.cli.app import main; main()"
EXPIRED = json.dumps({"type": "ERROR", "object": {"kind": "Status", "code": 410}}).encode() + b"\n"


def watch(api, ask, *answers, stream=None):
    api.answers = {RUN: list(answers), "watch": [stream or Answer(b'{"type": "MODIFIED"}\n', then="hang")]}
    return ask("status", "first", "--watch")


def test_a_pipe_gets_a_line_for_each_change_and_then_the_page(api, ask):
    runs = [stories.queued(), stories.running(), stories.running(), stories.recovering(), stories.succeeded()]
    done = watch(api, ask, *map(body_of, runs))
    story, page = done.stdout.split("\n\n", 1)
    assert [line.split("  ", 1)[1] for line in story.splitlines()] == [
        "Queued  WaitingForNodes: 1 of 2 are free",
        "Running  Training: training on 2 pods",
        "step 40/100  loss 2.5000  1 h 12 min left",
        "Recovering  Recovering: loading a checkpoint",
        "restart 1  WorkerError: rank 3 on n1: it broke",
        "step 40/100",
        "Succeeded  Completed: trained 100 steps",
        "step 100/100",
    ]
    assert page.startswith("team/first  Succeeded")
    assert (done.returncode, done.stderr, "\x1b" in done.stdout, " \n" in done.stdout) == (
        0,
        "",
        False,
        False,
    )


@pytest.mark.parametrize(
    "stream",
    [Answer(), Answer(b'{"ty', then="cut"), Answer(then="hang"), Answer(EXPIRED), refusal(503)],
    ids=["closed", "cut", "swallowed", "expired", "unavailable"],
)
def test_it_survives_a_dropped_watch(api, ask, stream):
    done = watch(api, ask, body_of(stories.running()), body_of(stories.succeeded()), stream=stream)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_outage_is_told_once_and_waited_out(api, ask):
    outage = [refusal(503, "etcd is down"), Answer(b"{", then="cut"), refusal(429)]
    done = watch(api, ask, body_of(stories.running()), *outage, body_of(stories.succeeded()))
    assert (done.returncode, done.stderr.count("still trying"), "etcd is down" in done.stderr) == (0, 1, True)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (lambda: body_of(stories.failed()), 1),
        (lambda: body_of(stories.refused()), 1),
        (lambda: body_of(stories.succeeded_before_a_refused_edit()), 1),
        (lambda: refusal(403, "forbidden"), 1),
        (lambda: GONE, 3),
        (lambda: body_of(stories.succeeded(), uid="another"), 3),
    ],
    ids=["failed", "invalid", "refused edit", "forbidden", "deleted", "made again"],
)
def test_the_exit_code_says_how_it_ended(api, ask, ending, code):
    assert watch(api, ask, body_of(stories.suspended()), ending()).returncode == code


def test_a_terminal_gets_the_page_drawn_again_and_ctrl_c_leaves(api):
    api.answers = {RUN: [body_of(stories.queued()), body_of(stories.running())], "watch": [Answer()]}
    with on_terminal(sys.executable, "-c", MAIN, "status", "first", "-w") as terminal:
        terminal.wait_for("(?s)team/first  Queued.*team/first  Running.*█+░+  40/100")
        terminal.press(CTRL_C)
        assert terminal.exit_code() == 130
    assert "Traceback" not in terminal.text


def test_just_after_a_retry_the_old_failure_does_not_end_it(api, ask):
    retried = stories.failed()
    retried.edit(attempt=1)
    assert watch(api, ask, body_of(retried), body_of(stories.succeeded())).returncode == 0


def test_without_watch_a_failed_run_is_only_shown(api, ask):
    api.answers = {RUN: [body_of(stories.failed())]}
    assert ask("status", "trainingrecipe.kubetron.dev/first").returncode == 0
