"""Certificate authorities that last for one test run."""

import hashlib
import ipaddress
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from harness import files
from harness.address import HOST
from harness.credentials import KeyPair

PEM = serialization.Encoding.PEM
DAY = timedelta(days=1)
SERVER_NAME = "server.example.org"
ATTRIBUTES = {
    "DC": NameOID.DOMAIN_COMPONENT,
    "OU": NameOID.ORGANIZATIONAL_UNIT_NAME,
    "CN": NameOID.COMMON_NAME,
}
# RFC 3820's ProxyCertInfo, with the policy "inherit all".
PROXY_INFO = x509.UnrecognizedExtension(
    x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14"), bytes.fromhex("300c300a06082b06010505071501")
)

Signer = tuple[x509.Name, ec.EllipticCurvePrivateKey]
Extensions = list[tuple[x509.ExtensionType, bool]]  # Each with whether it is critical.


class Authority:
    """Subjects are written as `/DC=org/CN=Name`, with `\\/` for a slash inside a value."""

    def __init__(self, folder: Path, subject: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        extensions: Extensions = [(x509.BasicConstraints(ca=True, path_length=None), True)]
        pair = _sign(folder, _name(subject), None, DAY, extensions)
        self.certificate = pair.certificate
        self._signer = _signer(pair)

    def issue(self, subject: str, lifetime: timedelta = DAY) -> KeyPair:
        """For a client, or a server on loopback. A negative lifetime gives an expired one."""
        names = [x509.DNSName(SERVER_NAME), x509.IPAddress(ipaddress.ip_address(HOST))]
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        extensions: Extensions = [
            (x509.BasicConstraints(ca=False, path_length=None), True),
            (x509.SubjectAlternativeName(names), False),
            (x509.ExtendedKeyUsage(uses), False),
        ]
        return _sign(self._folder, _name(subject), self._signer, lifetime, extensions)

    def install(self, folder: Path, revoked: list[KeyPair] | None = None) -> Path:
        """Adds this CA to a folder laid out as on the grid, with a revocation list if given."""
        folder.mkdir(exist_ok=True)
        stem = folder / hashlib.sha256(self._signer[0].public_bytes()).hexdigest()[:8]
        pem = stem.with_suffix(".pem")
        if not pem.exists():
            files.replace(pem, self.certificate.read_bytes())
            stem.with_suffix(".0").symlink_to(pem.name)
            stem.with_suffix(".signing_policy").write_text("pos_rights globus CA:sign\n")
            stem.with_suffix(".namespaces").write_text('TO Issuer SELF PERMIT Subject ".*"\n')
            stem.with_suffix(".crl_url").write_text("http://ca.example.org/ca.crl\n")
        if revoked is not None:
            files.replace(stem.with_suffix(".r0"), self._revocation_list(revoked))
        return folder

    def _revocation_list(self, revoked: list[KeyPair]) -> bytes:
        name, key = self._signer
        now = datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder(name, now - DAY, now + DAY)
        builder = builder.add_extension(x509.CRLNumber(len(revoked) + 1), critical=False)
        for pair in revoked:
            entry = x509.RevokedCertificateBuilder(_certificate(pair).serial_number, now - DAY)
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(key, hashes.SHA256()).public_bytes(PEM)


def grid_proxy(user: KeyPair) -> KeyPair:
    """An RFC 3820 proxy certificate, followed by the user's own, which signed it."""
    signer = _signer(user)
    subject = x509.Name([*signer[0], x509.NameAttribute(NameOID.COMMON_NAME, "1234567")])
    proxy = _sign(user.key.parent, subject, signer, DAY, [(PROXY_INFO, True)])
    proxy.certificate.write_bytes(proxy.certificate.read_bytes() + user.certificate.read_bytes())
    return proxy


def _name(subject: str) -> x509.Name:
    parts = (part.replace("\\/", "/").partition("=") for part in re.split(r"(?<!\\)/", subject)[1:])
    return x509.Name([x509.NameAttribute(ATTRIBUTES[kind], value) for kind, _, value in parts])


def _certificate(pair: KeyPair) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pair.certificate.read_bytes())


def _signer(pair: KeyPair) -> Signer:
    key = serialization.load_pem_private_key(pair.key.read_bytes(), password=None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return _certificate(pair).subject, key


def _sign(
    folder: Path,
    subject: x509.Name,
    signer: Signer | None,
    lifetime: timedelta,
    extensions: Extensions,
) -> KeyPair:
    """Without a signer, it signs itself."""
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    issuer, issuer_key = signer or (subject, key)
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, now - 7 * DAY, now + lifetime
    )
    for extension, critical in extensions:
        builder = builder.add_extension(extension, critical)
    pair = KeyPair(folder / f"{serial:x}.pem", folder / f"{serial:x}.key")
    pair.certificate.write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM))
    pair.key.write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return pair
