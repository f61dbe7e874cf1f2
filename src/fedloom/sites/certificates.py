"""A deployment's own certificate authority, and the keys by which sites are known."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

VALID_DAYS = 825


def server_files(host: str) -> tuple[bytes, bytes, bytes]:
    """The authority's certificate, the server's, and the server's key. No other key is kept."""
    signer, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    now = datetime.now(UTC)

    def signed(name: str, own: ec.EllipticCurvePrivateKey, *extras: x509.ExtensionType) -> bytes:
        issuer, subject = (
            x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"fedloom {each}")])
            for each in ("authority", name)
        )
        dates = now - timedelta(days=1), now + timedelta(days=VALID_DAYS)
        serial, public = x509.random_serial_number(), own.public_key()
        builder = x509.CertificateBuilder(issuer, subject, public, serial, *dates)
        builder = builder.add_extension(x509.BasicConstraints(own is signer, None), critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *extras,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    hosts = x509.SubjectAlternativeName(map(_name, dict.fromkeys([host, "localhost", "127.0.0.1"])))
    return (
        signed("authority", signer, signs_certificates),
        signed("coordinator", key, hosts),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def node_keys() -> tuple[bytes, bytes]:
    """A private and a public key, as Flower reads them."""
    key = ec.generate_private_key(ec.SECP384R1())
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    )


def is_node_key(private: bytes) -> bool:
    try:
        key = serialization.load_ssh_private_key(private, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return False
    return isinstance(key, ec.EllipticCurvePrivateKey)


def as_flower_lists_it(public: bytes) -> str:
    key = serialization.load_ssh_public_key(public)
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
