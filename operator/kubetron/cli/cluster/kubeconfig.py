"""Finds the server, the credentials and the namespace where kubectl would."""

import os
from pathlib import Path

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config, load_kube_config
from kubernetes.config.kube_config import KubeConfigMerger

from kubetron.cli.cluster.target import Target
from kubetron.cli.errors import UsageError
from kubetron.recipe.problems import suggest

DEFAULT_FILE = "~/.kube/config"
POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
MALFORMED = (ConfigException, yaml.YAMLError, OSError, ValueError, LookupError, TypeError, AttributeError)


def load(target: Target) -> tuple[Configuration, str]:
    """With the namespace."""
    files = target.kubeconfig or os.environ.get("KUBECONFIG") or DEFAULT_FILE
    configuration = Configuration()
    try:
        present = [path for path in files.split(os.pathsep) if _has_content(Path(path).expanduser())]
        if present:
            namespace = _from_files(os.pathsep.join(present), target.context, configuration)
        elif "KUBERNETES_SERVICE_HOST" in os.environ and not (target.kubeconfig or target.context):
            load_incluster_config(configuration)
            namespace = POD_NAMESPACE_FILE.read_text(encoding="utf-8").strip()
        else:
            raise UsageError(f"there is no cluster in {files}; set KUBECONFIG, or give --kubeconfig FILE")
    except MALFORMED as error:
        # The parser's own message would quote a line of the file, which holds credentials.
        problem = "it is not YAML" if isinstance(error, yaml.YAMLError) else " ".join(str(error).split())
        raise UsageError(f"cannot use {files}: {problem}; check it with `kubectl config view`") from None
    return configuration, target.namespace or namespace or "default"


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _from_files(files: str, name: str | None, configuration: Configuration) -> str:
    merged = KubeConfigMerger(files)
    contexts = {entry["name"]: entry.value.get("context") or {} for entry in merged.config.value["contexts"]}
    # kubectl takes the first file's current context, where the Python client would take the last one's.
    current = (content.get("current-context") for content in merged.config_files.values())
    name = name or next(filter(None, current), None)
    if not contexts:
        raise UsageError(f"there is no context in {files}; set KUBECONFIG, or give --kubeconfig FILE")
    if name is None:
        raise UsageError(f"{files} has no current context; give --context, and {suggest('', contexts)}")
    if name not in contexts:
        raise UsageError(f"there is no context {name!r} in {files}; {suggest(name, contexts)}")
    configuration.host = ""  # or with no server named, it would ask localhost
    load_kube_config(files, name, configuration)
    if not configuration.host:
        raise ConfigException(f"the cluster of the context {name} names no server")
    return str(contexts[name].get("namespace") or "")
