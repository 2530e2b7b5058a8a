"""Kubernetes' arithmetic of resources."""

from collections import Counter
from collections.abc import Mapping

from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import items_at
from kubetron.recipe.quantities import ONE, thousandths

type Amounts = Mapping[str, int]
"""Every resource in thousandths."""

HOST_PORT = "host port "  # begins the name of a resource of which each node has one


def amounts(quantities: Json | None) -> dict[str, int]:
    return {name: thousandths(str(quantity)) for name, quantity in (quantities or {}).items()}


def pod_requests(pod_spec: Json) -> Amounts:
    """What the scheduler sets aside for the pod. Raises ValueError for a malformed quantity."""
    on_host = bool(pod_spec.get("hostNetwork"))
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in items_at(pod_spec, "initContainers"):
        if container.get("restartPolicy") == "Always":  # a sidecar stays, beside all that start after it
            running += _requests(container) + _host_ports(container, on_host)
        else:
            peak |= running + _requests(container)
    for container in items_at(pod_spec, "containers"):
        running += _requests(container) + _host_ports(container, on_host)
    own = pod_spec.get("resources") or {}
    total = Counter(amounts(own.get("limits")) | dict(running | peak) | amounts(own.get("requests")))
    total += Counter(amounts(pod_spec.get("overhead")) | {"pods": ONE})
    return {name: ONE if name.startswith(HOST_PORT) else amount for name, amount in total.items()}


def _requests(container: Json) -> Counter[str]:
    resources = container.get("resources") or {}
    return Counter(amounts(resources.get("limits")) | amounts(resources.get("requests")))


def _host_ports(container: Json, on_host: bool) -> Counter[str]:
    return Counter(
        f"{HOST_PORT}{number}/{port.get('protocol') or 'TCP'}"
        for port in items_at(container, "ports")
        if (number := port.get("hostPort") or (on_host and port.get("containerPort")))
    )
