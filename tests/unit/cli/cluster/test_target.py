"""Finding the cluster, the namespace and the run, and saying which is missing."""

import os
import socket

import pytest

from tests.unit.cli.cluster import stories
from tests.unit.cli.cluster.api_server import GONE, RECIPES, Answer, body_of, kubeconfig, refusal

RUN = f"{RECIPES}/first"


def listing(*names):
    return {"items": [{"metadata": {"name": name}} for name in names]}


@pytest.mark.parametrize(
    ("words", "namespace"),
    [
        ("status first", "one"),
        ("status first --context other", "two"),
        ("status first --context bare", "default"),
        ("status first --context other -n three", "three"),
        ("-n three --context other logs first", "three"),
        ("-n three status first --namespace four", "four"),
        ("status first --kubeconfig SECOND", "two"),
    ],
)
def test_the_namespace_is_the_one_that_kubectl_would_take(api, ask, tmp_path, monkeypatch, words, namespace):
    first = kubeconfig(tmp_path / "a", api.url, here="one", bare="")
    second = kubeconfig(tmp_path / "b", api.url, "other", other="two", here="shadowed")
    (tmp_path / "empty").touch()
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "empty", tmp_path / "no", first, second]))
    )
    ask(*(second if word == "SECOND" else word for word in words.split()))
    assert api.requests[0][0] == RUN.replace("team", namespace)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({}, "Kubetron is not installed in the cluster at http://127.0.0.1"),
        ({RUN: [refusal(401)]}, "does not accept your credentials"),
        ({RUN: [refusal(403, 'User "u" cannot get')]}, 'User "u" cannot get; ask for the role view'),
        ({RUN: [Answer(b"<html>")]}, "does not answer as Kubernetes does"),
        (
            {RUN: [GONE], RECIPES: [listing("firs", "b")]},
            "no run 'first' in namespace team; did you mean firs?",
        ),
        ({RUN: [GONE], RECIPES: [listing("a", "b")]}, "in namespace team; use a or b"),
        ({RUN: [GONE], RECIPES: [listing()]}, "choose a namespace with -n"),
        ({RUN: [GONE], RECIPES: [refusal(403)]}, "there is no run 'first'"),
    ],
)
@pytest.mark.parametrize("command", ["status", "logs"])
def test_what_the_server_refuses_is_explained(api, ask, command, answers, expected):
    api.answers = answers
    done = ask(command, "first")
    assert (done.returncode, done.stdout) == (1, "")
    assert expected in done.stderr


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "there is no cluster in"),
        (b"", "there is no cluster in"),
        (b"token: [secret", "it is not YAML"),
        (b"\x80", "cannot use"),
        (b"- a", "cannot use"),
        (b"contexts: null", "there is no context in"),
        (b"contexts: [{name: a}]", "has no current context; give --context, and use a"),
        (b"{contexts: [{name: prod}], current-context: prd}", "did you mean prod?"),
        (b"{contexts: [{name: a, context: {cluster: c}}], current-context: a}", "name c"),
        (
            b"{contexts: [{name: a, context: {cluster: c}}], clusters: [{name: c, cluster: {a: b}}],"
            b" current-context: a}",
            "names no server",
        ),
    ],
)
def test_a_bad_kubeconfig_is_named_and_never_quoted(ask, tmp_path, content, expected):
    path = tmp_path / "given"
    if content is not None:
        path.write_bytes(content)
    message = ask("status", "first", "--kubeconfig", path).stderr
    assert (expected in message, str(path) in message, "secret" in message) == (True, True, False), message


def test_a_server_that_is_down_is_named(ask, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        done = ask("status", "first", "-w", "--kubeconfig", kubeconfig(tmp_path / "down", url, here="team"))
    assert done.stderr.startswith(f"cannot read from {url}: Connection refused; ")


def test_a_name_is_never_a_path(api, ask):
    api.answers = {RECIPES: [listing("first")]}
    assert "did you mean first?" in ask("status", "../first").stderr
    assert "is not a namespace" in ask("status", "first", "-n", "a/b").stderr
    assert [path for path, _ in api.requests] == [RECIPES]


def test_the_status_of_a_newer_operator_asks_for_its_version(api, ask):
    api.answers = {RUN: [body_of(stories.running()) | {"status": {"phase": "Dreaming"}}]}
    assert "cannot read status.phase of first" in ask("status", "first").stderr


def test_a_command_that_uses_no_cluster_does_not_ignore_its_options(ask):
    assert "presets uses no cluster" in ask("-n", "team", "presets").stderr


def test_tab_offers_the_runs_of_the_namespace_and_is_silent_without_a_cluster(api, ask, monkeypatch):
    api.answers = {RECIPES.replace("team", "lab"): [listing("first", "fine", "other")]}
    monkeypatch.setenv("_KUBETRON_COMPLETE", "complete_bash")
    for line, offered in {
        "logs -n lab f": "first\nfine\n",
        "-n lab status o": "other\n",
        "status f": "\n",
    }.items():
        monkeypatch.setenv("COMP_WORDS", f"kubetron {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
        done = ask()
        assert (done.stdout, done.stderr) == (offered, "")
