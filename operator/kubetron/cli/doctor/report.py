"""The doctor's report, as plain text that can be pasted into a bug, and as JSON."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from kubetron import __version__
from kubetron.cli.doctor.verdicts import Verdict
from kubetron.cli.doctor.visit import Visit
from kubetron.cli.views.status import printable
from kubetron.recipe.base import Json

WIDTH = 120


def has_passed(verdicts: list[Verdict]) -> bool:
    return all(verdict.status != "failed" for verdict in verdicts)


def as_json(visit: Visit, verdicts: list[Verdict], seconds: float) -> Json:
    return {
        "passed": has_passed(verdicts),
        "seconds": round(seconds),
        "subject": visit.subject,
        "versions": _versions(visit),
        "checks": [verdict.to_json() for verdict in verdicts],
        "measurements": visit.measurements.to_json(),
    }


def as_text(visit: Visit, verdicts: list[Verdict], seconds: float) -> str:
    facts = visit.subject | _versions(visit)
    margin = max(map(len, facts)) + 2
    counts = Counter(verdict.status for verdict in verdicts)
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    lines = [
        *(f"{name:<{margin}}{value}" for name, value in facts.items()),
        "",
        *_rows(verdicts),
        "",
        f"{'Passed' if has_passed(verdicts) else 'FAILED'} in {seconds:.0f} s: {summary}",
    ]
    return "\n".join(map(printable, lines))


def _rows(verdicts: list[Verdict]) -> Iterator[str]:
    margin = max(len(verdict.name) for verdict in verdicts) + 2
    for verdict in verdicts:
        head = f"{verdict.status.upper() if verdict.status == 'failed' else verdict.status:<9}"
        head += f"{verdict.name:<{margin}}"
        advice = [f"To change: {verdict.advice}"] if verdict.advice else []
        for text in (verdict.measured, *advice):
            for line in textwrap.wrap(
                text, WIDTH - len(head), break_long_words=False, break_on_hyphens=False
            ):
                yield head + line
                head = " " * len(head)


def _versions(visit: Visit) -> dict[str, str]:
    """The command's, and each that a node has."""
    found: dict[str, dict[str, None]] = {}
    for machine in visit.measurements.machines:
        for name, version in (
            machine.versions | ({"driver": machine.driver} if machine.driver else {})
        ).items():
            found.setdefault(name, {})[version] = None
    return {"kubetron": __version__} | {name: ", ".join(versions) for name, versions in found.items()}
