"""The chart's files for monitoring, and the real programs that read them."""

import json
import re
import shutil

import yaml

from tests.support.cluster import command
from tests.support.recipes import ROOT

FILES = ROOT / "helm" / "kubetron" / "files"
ALERTS_FILE = FILES / "alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())

# What Argo CD does: a global `obj`, and of the libraries only base, table and a part of os.
ARGO_CD = """
local check = assert(loadfile(%s))
setfenv(check, {obj = %s, ipairs = ipairs, pairs = pairs, tostring = tostring, type = type, table = table})
getmetatable("").__index = nil
local health = check()
io.write(health.status, "\\n", health.message)
"""


def program(name):
    found = shutil.which(name, path=ROOT / ".tools" / "bin") or shutil.which(name)
    assert found, f"{name} is not on PATH; `hack/setup.sh monitoring` installs it"
    return found


def panel_queries(namespace=".+"):
    """By the panel's title and the query's letter, with Grafana's variables filled in."""
    variables = {"$namespace": namespace, "$recipe": ".+", "$__rate_interval": "1m"}
    return {
        (panel["title"], target["refId"]): re.sub(r"\$\w+", lambda name: variables[name[0]], target["expr"])
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", [])
    }


def metrics_named(text):
    return set(re.findall(r"\b(?:kubetron|process)_\w+", text))


def argo_health(body):
    """The health of a TrainingRecipe, and its message."""
    script = ARGO_CD % (_lua(str(FILES / "argocd-health.lua")), _lua(body))
    return tuple(command(program("lua"), "-e", "assert(loadfile())()", stdin=script).stdout.split("\n", 1))


def _lua(value):
    match value:
        case dict():
            return "{" + ", ".join(f"[{_lua(key)}] = {_lua(item)}" for key, item in value.items()) + "}"
        case list():
            return "{" + ", ".join(map(_lua, value)) + "}"
        case str():
            return '"' + "".join(f"\\{byte}" for byte in value.encode()) + '"'
    return "nil" if value is None else json.dumps(value)
