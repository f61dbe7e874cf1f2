"""The coordinator's certificate, and the keys by which sites are known."""

import ipaddress
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedloom.errors import InputError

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


def public_key_of(private: bytes) -> bytes | None:
    """``None`` if it is not the kind of key that a site needs."""
    try:
        key = serialization.load_ssh_private_key(private, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        return None
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def as_flower_lists_it(public: bytes) -> bytes:
    with suppress(UnsupportedAlgorithm):
        if isinstance(key := serialization.load_ssh_public_key(public), ec.EllipticCurvePublicKey):
            return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    raise ValueError("it is not an ECDSA key")


def check_server_files(host: str, authority: Path, certificate: Path, key: Path) -> None:
    """By the handshake that a site will make, here in memory."""
    server, there, back = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        server.load_cert_chain(certificate, key, password=b"")
        client = ssl.create_default_context(cafile=authority)
        ends = [
            client.wrap_bio(back, there, server_hostname=host),
            server.wrap_bio(there, back, server_side=True),
        ]
        for end in ends * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"Sites would refuse {certificate} for {host} under the authority {authority}: "
            f"{error.verify_message.rstrip('.')}."
        ) from None
    except OSError as error:
        raise InputError(
            f"{authority}, {certificate} and {key} must be PEM files: an authority's certificate, "
            f"the coordinator's, and its key with no passphrase. They are not: {error.strerror}"
        ) from None


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
