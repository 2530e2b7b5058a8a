"""kopf, cut down to its watches."""

from typing import Any

import kopf

from kubetron.controller.api import PAGE_SIZE

SILENCE_SECONDS = 70  # a watch that lives gets a bookmark every minute


class NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each object three times an event, for a diff that `on.event` never sees."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return kopf.BodyEssence()

    def fetch(self, **_: Any) -> None:
        return None


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # its log lines are not events worth keeping
    settings.scanning.disabled = True  # it would need to list every CRD and namespace
    settings.persistence.diffbase_storage = NoDiffs()
    settings.queueing.idle_timeout = 0.1  # until then a task for each object holds its whole body
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.server_timeout = 300
    settings.watching.connect_timeout = 30
    settings.watching.inactivity_timeout = SILENCE_SECONDS
    return settings
