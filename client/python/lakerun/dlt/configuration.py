"""What dlt reads from `[destination.lakerun]`, from its environment variables, or from the destination's arguments."""

import dataclasses
from typing import Any, Literal

from dlt.common.configuration import configspec
from dlt.common.configuration.specs import CredentialsConfiguration
from dlt.common.destination.client import DestinationClientDwhConfiguration
from dlt.common.typing import TSecretStrValue

from lakerun.client import Lake, connect

TableFormat = Literal["iceberg", "delta"]


@configspec
class Credentials(CredentialsConfiguration):
    """The arguments of `lakerun.connect`. What is not given comes from the `LAKERUN_*` variables."""

    url: str | None = None
    token: TSecretStrValue | None = dataclasses.field(default=None, repr=False)
    token_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def parse_native_representation(self, native_value: Any) -> None:
        if not isinstance(native_value, str):
            raise ValueError("lakerun's credentials are an address such as grpc://host:50051, or a dict with `url`")
        self.url = native_value

    def __str__(self) -> str:
        return self.url or "the default lakerun server"


@configspec
class Configuration(DestinationClientDwhConfiguration):
    destination_type: str = dataclasses.field(default="lakerun", init=False, repr=False, compare=False)
    credentials: Credentials = dataclasses.field(default_factory=Credentials)
    catalog: str | None = None
    table_format: TableFormat | None = None
    parallel_streams: int = 4
    truncate_timestamps: bool = False
    purge: bool = False
    retry_seconds: float = 60

    def on_resolved(self) -> None:
        if self.parallel_streams < 1:
            raise ValueError(f"`parallel_streams` is at least 1, not {self.parallel_streams}")

    def connect(self) -> Lake:
        given = self.credentials
        return connect(
            given.url,
            token=given.token,
            token_file=given.token_file,
            ca_file=given.ca_file,
            cert_file=given.cert_file,
            key_file=given.key_file,
            retry_seconds=self.retry_seconds,
        )
