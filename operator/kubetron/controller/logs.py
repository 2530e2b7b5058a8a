"""The operator's log: one JSON object a line, or text. A line about a run names it."""

import json
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from kubetron.manifests import kinds
from kubetron.recipe.launch import Owner

STYLES = ("json", "text")
LEVELS = ("debug", "info", "warning", "error")
NOISY_LOGGERS = ("kopf.objects", "aiohttp.access")  # a line for every watch event, probe and scrape

_subject: ContextVar[Owner | None] = ContextVar("subject", default=None)

logger = logging.getLogger(__name__)


@contextmanager
def about(owner: Owner | None) -> Iterator[None]:
    """Every line that this task logs meanwhile, also from its threads, names that recipe."""
    token = _subject.set(owner)
    try:
        yield
    finally:
        _subject.reset(token)


def configure_logging(style: str = "json", level: str = "info") -> None:
    """Takes over all that Python would write to standard error, so that every line parses."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
    threshold = logging.getLevelNamesMapping()[level.upper()]
    # At `debug` the Kubernetes client would log the bodies of answers, and the webhook's key is one.
    logging.basicConfig(level=max(threshold, logging.INFO), handlers=[handler], force=True)
    logging.getLogger("kubetron").setLevel(threshold)
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(max(threshold, logging.WARNING))
    # The operator takes the signals itself.
    logging.getLogger("kopf._core.reactor.running").addFilter(
        lambda line: "OS signals" not in line.getMessage()
    )
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logger.critical("The operator has crashed", exc_info=error)
    threading.excepthook = lambda crash: logger.error("A thread has crashed", exc_info=crash.exc_value)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "logger": record.name}
        line |= {"message": record.getMessage(), **_names(record)}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    """Formats a record as text, for a person to read."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        names = "/".join(_names(record).values())
        subject = f" [{names}]" if names else ""
        return f"{_time(record)} {record.levelname} {record.name}{subject}: {record.message}"


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _names(record: logging.LogRecord) -> dict[str, str]:
    """The keys are the metrics' labels. A collector adds the operator's own `namespace`."""
    watched = getattr(record, "k8s_ref", {})  # kopf's
    if watched.get("kind") == kinds.RECIPE.name:
        return {"recipe_namespace": watched["namespace"], "recipe": watched["name"]}
    owner = _subject.get()
    return {"recipe_namespace": owner.namespace, "recipe": owner.name} if owner else {}
