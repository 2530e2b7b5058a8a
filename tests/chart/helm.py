"""Runs helm on the chart, with no cluster."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/kubetron"

Object = dict[str, Any]


class RefusedError(Exception):
    """Helm failed; the message is what it printed."""


@dataclass(frozen=True)
class Chart:
    scratch: Path

    def helm(self, *arguments: str, values: Object | None = None) -> str:
        program = shutil.which("helm") or shutil.which("helm", path=ROOT / ".tools/bin")
        assert program, "helm is not on PATH; `make setup` installs it"
        values_file = self.scratch / "values.json"
        values_file.write_text(json.dumps(values or {}))
        command = [program, *arguments, str(CHART), "--values", str(values_file)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RefusedError(result.stdout + result.stderr)
        return result.stdout

    def render(self, values: Object | None = None, namespace: str = "kubetron") -> list[Object]:
        manifests = self.helm("template", "--namespace", namespace, "release", values=values)
        return [document for document in yaml.load_all(manifests, yaml.CSafeLoader) if document]

    def one(self, kind: str, values: Object | None = None) -> Object:
        (found,) = (document for document in self.render(values) if document["kind"] == kind)
        return found

    def pod(self, values: Object | None = None) -> Object:
        return self.one("Deployment", values)["spec"]["template"]["spec"]

    def profile_defaults(self, values: Object | None = None) -> Object:
        return self.one("TrainingProfile", values)["spec"]["defaults"]
