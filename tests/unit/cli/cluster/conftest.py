import sys
from subprocess import CompletedProcess

import pytest

from kubetron.cli.app import main
from kubetron.cli.cluster import client, logs, runs
from tests.unit.cli.cluster.api_server import api_server, kubeconfig


@pytest.fixture
def api(monkeypatch, tmp_path):
    """The current context's server, which is the only one that the command can find."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "QUIET_SECONDS", 0.5)
    for module in (logs, runs):
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.01)
    with api_server() as serving:
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig(tmp_path / "config", serving.url, here="team")))
        yield serving


@pytest.fixture
def ask(api, monkeypatch, capsys):
    """Runs the command against `api`."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["kubetron", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            main()
        code, (out, err) = exited.value.code, capsys.readouterr()
        is_message = isinstance(code, str)
        return CompletedProcess(words, 1 if is_message else code, out, err + code if is_message else err)

    return call
