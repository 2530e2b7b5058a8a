"""Whether the ResourceQuotas of a run's namespace would let all of its pods be made. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kubetron.objects.quota import Quota, QuotaCharge
from kubetron.objects.status import Reason, StatusReason
from kubetron.recipe.quantities import quantity_text

type QuotaKey = tuple[str, str]
"""A ResourceQuota's namespace and name."""


@dataclass(frozen=True)
class ChargedRun:
    """A run that is in the queue, or still has a reservation."""

    namespace: str
    charge: QuotaCharge
    pods_made: int = 0
    """Those that exist and have not ended, which a quota's status counts already."""
    is_relaunching: bool = False
    """Whether its old pods have only just gone, so that a quota's status may still count them."""


class QuotaLedger:
    """The quotas of each namespace, and what its runs add to them, for one scheduling cycle."""

    def __init__(
        self,
        quotas: Mapping[str, Sequence[Quota]] | None = None,
        runs: Mapping[str, ChargedRun] | None = None,
    ) -> None:
        """`quotas` is keyed by namespace, and `runs` by the recipe's UID."""
        self._quotas, self._runs = quotas or {}, runs or {}
        self._uids_in: defaultdict[str, set[str]] = defaultdict(set)
        for uid, run in self._runs.items():
            self._uids_in[run.namespace].add(uid)
        self._sums: dict[object, tuple[Counter[str], Counter[str]]] = {}

    def refusal(
        self, uid: str, reserved: Collection[str], leaving: Collection[str] = ()
    ) -> StatusReason | None:
        """Why a quota forbids the run, or None.

        The `reserved` runs count in full, with or without pods. The `leaving` ones count as gone.
        """
        run = self._runs.get(uid)
        if run is None:
            return None
        neighbors = self._uids_in[run.namespace]
        gone = frozenset(neighbors.intersection([*leaving, uid] if run.pods_made else leaving))
        staying = frozenset(neighbors.intersection(reserved) - gone - {uid})
        for quota in self._quotas.get(run.namespace, ()):
            with_others, runs_alone = self._used(run.namespace, quota, staying, gone)
            # The status and the pods come by two watches, so either may be the one that is behind.
            used = runs_alone if run.is_relaunching else with_others | runs_alone
            for message in _objections(quota, run.charge, used):
                return StatusReason(Reason.OVER_QUOTA, message)
        return None

    def quotas_of(self, uid: str) -> list[QuotaKey]:
        """The quotas that count the run's pods."""
        run = self._runs.get(uid)
        if run is None:
            return []
        quotas = self._quotas.get(run.namespace, ())
        return [(run.namespace, quota.name) for quota in quotas if quota.covers(run.charge)]

    def could_allow(self, uid: str) -> bool:
        """Whether its quotas would allow the run with nothing in use."""
        run = self._runs[uid]
        return not quota_refusal(self._quotas.get(run.namespace, ()), run.charge, counts_use=False)

    def _used(
        self, namespace: str, quota: Quota, staying: frozenset[str], gone: frozenset[str]
    ) -> tuple[Counter[str], Counter[str]]:
        """The quota's use once the staying runs have all their pods, and the share of those runs in it."""
        key = namespace, quota.name, staying, gone
        if key not in self._sums:  # a long queue asks the same for each of its runs
            with_others, runs_alone = Counter(quota.used), Counter[str]()
            for uid in staying | gone:
                run = self._runs[uid]
                with_others.subtract(quota.cost(run.charge, run.pods_made))
                if uid in staying:
                    runs_alone.update(quota.whole_cost(run.charge))
            self._sums[key] = with_others + runs_alone, runs_alone
        return self._sums[key]


def quota_refusal(quotas: Sequence[Quota], charge: QuotaCharge, *, counts_use: bool) -> StatusReason | None:
    """Why a quota forbids a run, with no regard to reservations: now, or else even with nothing in use."""
    for quota in quotas:
        for message in _objections(quota, charge, Counter(quota.used if counts_use else ())):
            return StatusReason(Reason.OVER_QUOTA, message)
    return None


def _objections(quota: Quota, charge: QuotaCharge, used: Counter[str]) -> Iterator[str]:
    """The messages for what the quota refuses, those that no waiting will mend first."""
    if not quota.covers(charge):
        return
    for name in sorted(quota.hard.keys() & charge.unstated.keys()):
        field = name if "." in name else f"requests.{name}"
        yield (
            f"ResourceQuota {quota.name} counts {name}, and container {charge.unstated[name]} sets none;"
            f" give it resources.{field} in spec.podTemplate, or give the namespace a LimitRange"
        )
    needs = sorted(quota.whole_cost(charge).items())
    for name, amount in needs:
        if amount > quota.hard[name]:
            yield f"{_comparison(quota, name, amount)} in all; ask for less, or have the quota raised"
    for name, amount in needs:
        if amount + used[name] > quota.hard[name]:
            yield (
                f"{_comparison(quota, name, amount)}, with {quantity_text(used[name])} in use;"
                " it starts when enough of that is free, or the quota is raised"
            )


def _comparison(quota: Quota, name: str, amount: int) -> str:
    allowed = quantity_text(quota.hard[name])
    return f"needs {quantity_text(amount)} of {name}, and ResourceQuota {quota.name} allows {allowed}"
