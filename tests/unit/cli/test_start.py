"""What a shell asks of the command between keystrokes: help and completion."""

import os
import subprocess
import sys
from pathlib import Path

import typer

from kubetron.cli.app import app
from tests.support.recipes import ROOT

HEAVY = {"aiohttp", "huggingface_hub", "kopf", "kubernetes", "numpy", "rich", "torch", "yaml"}
HELPS = """
import contextlib, sys
from kubetron.cli.app import app
for words in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        app([*words.split(), "--help"])
print(*sys.modules, file=sys.stderr)
"""


def command_lines(command, prefix=""):
    yield prefix
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, f"{prefix} {name}")


def test_no_commands_help_loads_a_heavy_library():
    lines = list(command_lines(typer.main.get_command(app)))
    done = subprocess.run([sys.executable, "-c", HELPS, *lines], capture_output=True, text=True, check=True)
    assert done.stdout.count("Usage: ") == len(lines) > 10
    loaded = set(done.stderr.split())
    assert HEAVY & loaded == set()
    assert {name.split(".")[1] for name in loaded if name.startswith("kubetron.")} == {"cli"}


def test_the_manual_has_every_command():
    page = (ROOT / "docs" / "command.md").read_text()
    lines = command_lines(typer.main.get_command(app))
    assert [line for line in lines if f"\n| `{line.strip()}" not in page] == []


def test_kubectl_completes_the_plugins_words(tmp_path):
    folders = [Path(sys.executable).parent, ROOT / ".tools" / "bin"]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    (tmp_path / "config").touch()

    def offered(*words):
        command = ["kubectl", "__complete", "kubetron", *words]
        variables = {"PATH": path, "KUBECONFIG": str(tmp_path / "config"), "HOME": str(tmp_path)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        return [line for line in done.stdout.split() if not line.startswith(":")]

    assert offered("new", "llama31_4") == ["llama31_405b"]
    assert {"status", "logs"} < set(offered(""))
