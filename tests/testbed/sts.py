"""A fake of AWS's web-identity exchange. Clients insist on TLS for it."""

import datetime
import ipaddress
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from testbed.stores import Minio
from testbed.web import Reply, Request, Server


class WebIdentity(Server):
    """Trades one token for real temporary MinIO credentials. `certificate` is the file that a client must trust."""

    token = "web-identity-dummy-token"

    def __init__(self, minio: Minio, folder: Path):
        self._minio = minio
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "testbed")])
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        self.certificate, private = folder / "sts.crt", folder / "sts.key"
        self.certificate.write_bytes(certificate.public_bytes(pem))
        private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate, private)
        super().__init__(tls)

    def serve(self, request: Request) -> Reply:
        fields = request.query | request.form
        if fields.get("Action") != "AssumeRoleWithWebIdentity" or fields.get("WebIdentityToken") != self.token:
            return Reply(400, b"<Error><Code>InvalidIdentityToken</Code></Error>")
        session = self._minio.session()
        session["Expiration"] = session["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ")
        body = "".join(f"<{name}>{value}</{name}>" for name, value in session.items())
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
            body = f"<{tag}>{body}</{tag}>"
        return Reply(200, body.encode())
