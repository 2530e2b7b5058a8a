"""Whether the scheduler would let a pod onto a node, whatever runs there."""

import operator
from collections.abc import Mapping
from copy import copy
from typing import NamedTuple, Self

from kubetron.placement.cluster import Node, Taint
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import items_at, required_terms

COMPARISONS = {"Gt": operator.gt, "Lt": operator.lt}


class _Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]


class NodeFilter:
    """A pod's nodeSelector, required node affinity and tolerations, as a test of nodes."""

    def __init__(self, pod_spec: Json) -> None:
        self._selector = {**(pod_spec.get("nodeSelector") or {})}
        self._tolerations = items_at(pod_spec, "tolerations")
        self._terms = [
            (_requirements(term, "matchExpressions"), _requirements(term, "matchFields"))
            for term in required_terms(pod_spec)
        ]
        self._tolerated: dict[Taint, bool] = {}
        self.key = repr((self._selector, self._tolerations, self._terms))

    def selects(self, node: Node) -> bool:
        """Whether the node's labels suit the pod, whatever state the node is in."""
        is_in_affinity = not self._terms or any(_meets(node, *term) for term in self._terms)
        return is_in_affinity and self._selector.items() <= node.labels.items()

    def tolerating(self, taint: Taint) -> Self:
        """The filter of a pod that tolerates that taint too."""
        other = copy(self)
        other._tolerated, other.key = self._tolerated | {taint: True}, f"{self.key}{taint}"
        return other

    def why_not(self, node: Node) -> str | None:
        """Why the pod cannot go on that node, in words that follow a count of nodes; None if it can."""
        if not self._selector.items() <= node.labels.items():
            return "outside the nodeSelector"
        if self._terms and not any(_meets(node, *term) for term in self._terms):
            return "outside the node affinity"
        if not node.is_ready:
            return "not ready"
        if node.is_cordoned:
            return "cordoned"
        for taint in node.taints:
            if taint not in self._tolerated:
                is_soft = taint.effect == "PreferNoSchedule"
                self._tolerated[taint] = is_soft or any(_tolerates(t, taint) for t in self._tolerations)
            if not self._tolerated[taint]:
                return f"tainted {taint.key}"
        return None


def _requirements(term: Json, kind: str) -> list[_Requirement]:
    return [
        _Requirement(
            str(found.get("key")), str(found.get("operator")), tuple(map(str, found.get("values") or []))
        )
        for found in items_at(term, kind)
    ]


def _meets(node: Node, expressions: list[_Requirement], fields: list[_Requirement]) -> bool:
    for expression in expressions:  # plain loops, since this runs for every node of every survey
        if not _holds(expression, node.labels):
            return False
    for field in fields:
        if not _holds(field, {"metadata.name": node.name}):
            return False
    return bool(expressions or fields)  # an empty term matches no node


def _holds(requirement: _Requirement, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(requirement.key), requirement.values
    match requirement.operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case other:
            return len(values) == 1 and _compares(value, other, values[0])


def _tolerates(toleration: Json, taint: Taint) -> bool:
    if (toleration.get("effect") or taint.effect) != taint.effect:
        return False
    if (toleration.get("key") or taint.key) != taint.key:
        return False
    kind, value = str(toleration.get("operator") or "Equal"), str(toleration.get("value") or "")
    return kind == "Exists" or (
        value == taint.value if kind == "Equal" else _compares(taint.value, kind, value)
    )


def _compares(value: str | None, kind: str, bound: str) -> bool:
    try:
        return kind in COMPARISONS and bool(COMPARISONS[kind](int(value or ""), int(bound)))
    except ValueError:
        return False
