"""The entry point."""

import os
from dataclasses import dataclass
from pathlib import Path

from lakerun.calls.maintaining import Maintaining
from lakerun.calls.piping import Piping
from lakerun.calls.reading import Reading
from lakerun.calls.tables import Tables
from lakerun.calls.writing import Writing
from lakerun.connection import Connection
from lakerun.credentials import SecretFile

File = str | os.PathLike[str] | None


def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    token_file: File = None,
    ca_file: File = None,
    cert_file: File = None,
    key_file: File = None,
    retry_seconds: float = 60,
) -> "Lake":
    """Names a server, and makes no call. What is not given comes from the command line's `LAKERUN_*` variables.

    Args:
        url: `grpc://host:port` or `grpc+tls://host:port`. By default `LAKERUN_SERVER`, else `grpc://127.0.0.1:50051`.
        token: A bearer token.
        token_file: A file that holds one. Like the files below, it is read again for every call.
        ca_file: The certificate authorities to trust.
        cert_file: This client's certificate.
        key_file: The private key of that certificate.
        retry_seconds: For how long a call is repeated during an outage, where that is safe.
    """
    if token and token_file:
        raise ValueError("give `token` or `token_file`, not both")
    tokens = None if token else _secret(token_file, "LAKERUN_TOKEN_FILE")
    token = token or (tokens and tokens.last_read.decode()) or os.environ.get("LAKERUN_TOKEN", "")
    authorities = _secret(ca_file, "LAKERUN_CA_FILE")
    certificate = _secret(cert_file, "LAKERUN_CERT_FILE")
    key = _secret(key_file, "LAKERUN_KEY_FILE")
    url = url or os.environ.get("LAKERUN_SERVER") or "grpc://127.0.0.1:50051"
    if (authorities or certificate or key) and not url.startswith("grpc+tls://"):
        raise ValueError("certificates need an address that starts with grpc+tls://")
    if (certificate is None) != (key is None):
        raise ValueError("`cert_file` and `key_file` need each other")
    connection = Connection(
        url,
        token=token.strip() or None,
        authorities=authorities.last_read if authorities else None,
        certificate=certificate.last_read if certificate else None,
        key=key.last_read if key else None,
        retry_seconds=retry_seconds,
        token_file=tokens,
        ca_file=authorities,
        cert_file=certificate,
        key_file=key,
    )
    return Lake(connection)


def _secret(file: File, variable: str) -> SecretFile | None:
    file = file or os.environ.get(variable)
    # Links are not resolved, since Kubernetes rotates a secret by moving one.
    return SecretFile(Path(file).absolute(), Path(file).read_bytes()) if file else None


@dataclass(frozen=True)
class Lake(Writing, Reading, Tables, Maintaining, Piping):
    """A server. It holds no socket, so it is safe to share between threads and to pickle.

    A table is `[catalog.]namespace.table`, a saved table, or a path on the server: anything with a `/` in it.
    """

    connection: Connection
