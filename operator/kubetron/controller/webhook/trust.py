"""Keeps one certificate in the Secret, in this replica and in the webhook's caBundle.

The chart leaves both fields out, so it renders the same every time and no upgrade or sync overwrites them.
"""

import asyncio
import logging
import ssl
from http import HTTPStatus
from tempfile import NamedTemporaryFile

from kubetron.controller.api import Api, ApiError
from kubetron.controller.webhook.certificate import Certificate
from kubetron.manifests import kinds, names
from kubetron.report import now

SECRET_NAME = f"{names.OPERATOR}-webhook"
CHECK_SECONDS = 10
RETRY_SECONDS = 1

logger = logging.getLogger(__name__)


class Trust:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace, self._host = api, namespace, f"{names.OPERATOR}.{namespace}.svc"
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.established = asyncio.Event()
        self._serving = Certificate(b"", b"")

    async def keep(self) -> None:
        """Every replica does. Each write names the version that it read, so they agree."""
        while True:
            pause = CHECK_SECONDS
            try:
                self._serve(await self._stored())
                await self._publish()
                self.established.set()
            except Exception as error:
                if isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT:
                    pause = RETRY_SECONDS
                else:
                    logger.warning("Cannot keep the webhook's certificate: %s", error)
            await asyncio.sleep(pause)

    async def _stored(self) -> Certificate:
        secret = await self._api.get(kinds.SECRET, self._namespace, SECRET_NAME)
        if secret is None:
            raise LookupError(f"there is no Secret {SECRET_NAME}; run `helm upgrade` to make it again")
        stored = Certificate.stored_in(secret.get("data") or {})
        if stored.serves(self._host, now()):
            return stored
        is_fit = self._serving.serves(self._host, now())
        chosen = self._serving if is_fit else Certificate.issue(self._host, now())
        await self._api.replace(secret | {"data": chosen.data})
        return chosen

    def _serve(self, certificate: Certificate) -> None:
        if certificate != self._serving:
            with NamedTemporaryFile(buffering=0) as file:  # `ssl` reads only files
                file.write(certificate.public + b"\n" + certificate.private)
                self.context.load_cert_chain(file.name)
            self._serving = certificate

    async def _publish(self) -> None:
        configuration = await self._api.get(kinds.WEBHOOKS, None, names.OPERATOR) or {}
        clients = [webhook["clientConfig"] for webhook in configuration.get("webhooks", [])]
        if any(client.get("caBundle") != self._serving.bundle for client in clients):
            for client in clients:
                client["caBundle"] = self._serving.bundle
            await self._api.replace(configuration)
