"""The command in the hands of someone who has one role, by default view, in one namespace."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.cluster import command, kubectl
from tests.support.waiting import wait_for

KUBETRON = Path(sys.executable).with_name("kubetron")


class Viewer:
    def __init__(self, namespace, folder, role="view"):
        namespace.kubectl("create", "serviceaccount", "viewer")
        account = f"{namespace.name}:viewer"
        namespace.kubectl(
            "create", "rolebinding", "viewer", f"--clusterrole={role}", f"--serviceaccount={account}"
        )
        config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-o", "json").stdout)
        config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "viewer").stdout.strip()}
        config["contexts"][0]["context"]["namespace"] = namespace.name
        self.kubeconfig = folder / "viewer"
        self.kubeconfig.write_text(json.dumps(config))
        wait_for(lambda: kubectl("--kubeconfig", self.kubeconfig, "get", "pods", check=False).returncode == 0)

    def words(self, *words):
        return [KUBETRON, *words, "--kubeconfig", self.kubeconfig]

    def ask(self, *words, check=True):
        return command(*self.words(*words), check=check)

    @contextmanager
    def following(self, *words):
        """Gives the file of its output. It must end by itself, with 0, soon after the block."""
        output = self.kubeconfig.with_name(words[0])
        with output.open("w") as file, subprocess.Popen(self.words(*words), stdout=file) as process:
            try:
                yield output
                assert process.wait(60) == 0
            finally:
                process.kill()
