"""The webhook's self-signed certificate, and its rotation.

The chart leaves out the Secret's data and the webhook's caBundle, so it renders the same every time and no
upgrade or sync overwrites them.
"""

import asyncio
import logging
import ssl
from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import datetime, timedelta
from http import HTTPStatus
from tempfile import NamedTemporaryFile
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kubetron.controller.kube.client import Api, ApiError
from kubetron.manifests import kinds, names
from kubetron.report import now

LIFETIME = timedelta(days=3650)
RENEW_BEFORE = timedelta(days=365)
CLOCK_SKEW = timedelta(days=1)

CERTIFICATE_KEY, PRIVATE_KEY = "tls.crt", "tls.key"
SECRET_NAME = f"{names.OPERATOR}-webhook"
CHECK_SECONDS = 10
RETRY_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Certificate:
    """A self-signed certificate and its private key, both in PEM."""

    public: bytes
    private: bytes

    @classmethod
    def issue(cls, host: str, now: datetime) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Kubetron webhook")])
        signed = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - CLOCK_SKEW)
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(signed.public_bytes(pem), private)

    @classmethod
    def stored_in(cls, data: dict[str, str]) -> Self:
        """The certificate in a TLS Secret's data."""
        return cls(b64decode(data.get(CERTIFICATE_KEY, "")), b64decode(data.get(PRIVATE_KEY, "")))

    @property
    def bundle(self) -> str:
        """The caBundle that makes the API server trust it."""
        return b64encode(self.public).decode()

    @property
    def data(self) -> dict[str, str]:
        """The data of its TLS Secret."""
        return {CERTIFICATE_KEY: self.bundle, PRIVATE_KEY: b64encode(self.private).decode()}

    def is_valid_for(self, host: str, now: datetime) -> bool:
        """Whether it is valid for that host, and not yet due for renewal."""
        try:
            signed = x509.load_pem_x509_certificate(self.public)
            key = serialization.load_pem_private_key(self.private, password=None)
            hosts = signed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (ValueError, TypeError, x509.ExtensionNotFound):
            return False
        return (
            signed.public_key() == key.public_key()
            and host in hosts.get_values_for_type(x509.DNSName)
            and now + RENEW_BEFORE < signed.not_valid_after_utc
        )


class CertRotator:
    """Keeps one certificate in the Secret, in this replica's TLS context and in the webhook's caBundle."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace, self._host = api, namespace, f"{names.OPERATOR}.{namespace}.svc"
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.established = asyncio.Event()
        self._serving = Certificate(b"", b"")

    async def run(self) -> None:
        """Runs for ever, in every replica. Each write names the version that it read, so they agree."""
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
        if stored.is_valid_for(self._host, now()):
            return stored
        is_valid = self._serving.is_valid_for(self._host, now())
        chosen = self._serving if is_valid else Certificate.issue(self._host, now())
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
