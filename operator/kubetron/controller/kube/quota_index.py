"""The ResourceQuotas and LimitRanges that the watches have seen, by namespace."""

from collections import defaultdict

from kubetron.objects.quota import Quota
from kubetron.recipe.base import Json


class QuotaIndex:
    """Each namespace's quotas, and the LimitRanges that fill in what those count."""

    def __init__(self) -> None:
        self._quotas: defaultdict[str, dict[str, Quota]] = defaultdict(dict)
        self._limit_ranges: defaultdict[str, dict[str, Json]] = defaultdict(dict)

    def quotas(self, namespace: str) -> list[Quota]:
        return [quota for _, quota in sorted(self._quotas.get(namespace, {}).items())]

    def limit_ranges(self, namespace: str) -> list[Json]:
        return list(self._limit_ranges.get(namespace, {}).values())

    def set_quota(self, namespace: str, name: str, quota: Quota | None) -> bool:
        """Returns whether the namespace's quotas now count other things."""
        before = _set(self._quotas, namespace, name, quota)
        return (before and before.hard.keys()) != (quota and quota.hard.keys())

    def set_limit_range(self, namespace: str, name: str, spec: Json | None) -> bool:
        """Returns whether that is a change."""
        return _set(self._limit_ranges, namespace, name, spec) != spec


def _set[T](records: defaultdict[str, dict[str, T]], namespace: str, name: str, record: T | None) -> T | None:
    before = records[namespace].pop(name, None)
    if record is not None:
        records[namespace][name] = record
    elif not records[namespace]:
        del records[namespace]
    return before
