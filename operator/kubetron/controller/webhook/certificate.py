"""The webhook's self-signed certificate, in the form of a TLS Secret's data."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=3650)
RENEW_BEFORE = timedelta(days=365)
CLOCK_SKEW = timedelta(days=1)
CERTIFICATE_KEY, PRIVATE_KEY = "tls.crt", "tls.key"


@dataclass(frozen=True)
class Certificate:
    """Both in PEM."""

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
        return cls(b64decode(data.get(CERTIFICATE_KEY, "")), b64decode(data.get(PRIVATE_KEY, "")))

    @property
    def bundle(self) -> str:
        """What the API server must trust."""
        return b64encode(self.public).decode()

    @property
    def data(self) -> dict[str, str]:
        return {CERTIFICATE_KEY: self.bundle, PRIVATE_KEY: b64encode(self.private).decode()}

    def serves(self, host: str, now: datetime) -> bool:
        """And will for a good while."""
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
