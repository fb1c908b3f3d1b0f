"""Where a server is and who is calling. It pickles, so it can travel to a worker."""

import contextlib
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.flight as fl

from lakerun import forks
from lakerun.credentials import SecretFile
from lakerun.errors import FROM_PYARROW, LakerunError, Unauthenticated, Unavailable, translated
from lakerun.trailers import Trailers

T = TypeVar("T")
Json = dict[str, Any]
Table = str | os.PathLike[str]

LONGEST_WAIT_SECONDS = 5


def table_ref(table: Table, format: str | None = None) -> Json:
    """A table with a `/` in it is a path on the server."""
    text = os.fspath(table)
    return {"path" if "/" in text else "name": text, "format": format}


@dataclass(frozen=True)
class Connection:
    url: str
    token: str | None = field(default=None, repr=False)
    authorities: bytes | None = field(default=None, repr=False)
    certificate: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    retry_seconds: float = 60
    token_file: SecretFile | None = None
    """Like each file below, it is read for every call, and outranks the value above."""
    ca_file: SecretFile | None = None
    cert_file: SecretFile | None = None
    key_file: SecretFile | None = None

    @contextlib.contextmanager
    def flight(self, trailers: Trailers | None = None) -> Iterator[fl.FlightClient]:
        """A channel of its own, so that streams spread over replicas and none inherits another's backoff."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.keepalive_time_ms", 60_000)]
        options += [("grpc.keepalive_timeout_ms", 240_000), ("grpc.http2.max_pings_without_data", 0)]
        trailers = trailers or Trailers()
        client = forks.connect(
            self.url,
            generic_options=options,
            tls_root_certs=self.ca_file.read() if self.ca_file else self.authorities,
            cert_chain=self.cert_file.read() if self.cert_file else self.certificate,
            private_key=self.key_file.read() if self.key_file else self.key,
            middleware=[trailers],
        )
        try:
            with trailers.attached():
                yield client
        finally:
            client.close()

    def options(self) -> fl.FlightCallOptions:
        token = self._current_token()
        return fl.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())] if token else [])

    def _current_token(self) -> str | None:
        return (self.token_file and self.token_file.read().decode().strip()) or self.token

    def retrying(self, once: Callable[[], T], is_safe: Callable[[], bool] = lambda: True) -> T:
        """Repeats `once` for up to `retry_seconds` after its first passing failure."""
        deadline = None
        wait = 0.1
        while True:
            token = self._current_token()
            try:
                return once()
            except LakerunError as error:
                deadline = deadline or time.monotonic() + self.retry_seconds
                was_rotated = isinstance(error, Unauthenticated) and self._current_token() != token
                if not ((error.retryable or was_rotated) and is_safe()) or time.monotonic() >= deadline:
                    raise
            time.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    def call(self, action: str, /, **body: Any) -> Json:
        """For an action that has one result, and is safe to repeat."""

        def once() -> Json:
            with self.flight() as flight, translated():
                (result,) = flight.do_action((action, json.dumps(body).encode()), self.options())
                return dict(json.loads(result.body.to_pybytes()))

        return self.retrying(once)


@contextlib.contextmanager
def sending(writer: fl.FlightStreamWriter) -> Iterator[None]:
    """Once the server has hung up, a write fails with no reason. Only closing fetches it."""
    with translated():
        try:
            yield
        except FROM_PYARROW:
            writer.close()
            raise


def ended(writer: fl.FlightStreamWriter) -> LakerunError:
    """Why a call has given no answer."""
    with translated():
        writer.close()
    return Unavailable("UNAVAILABLE: the call ended with no answer")


def abandon(writer: fl.FlightStreamWriter) -> None:
    with contextlib.suppress(*FROM_PYARROW):
        writer.close()


def as_metadata(**content: Any) -> pa.Buffer:
    return pa.py_buffer(json.dumps(content).encode())
