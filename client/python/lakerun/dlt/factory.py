"""The destination as a pipeline names it, and what it tells dlt that it can do."""

from collections.abc import Mapping
from typing import Any

from dlt.common.arithmetics import DEFAULT_NUMERIC_PRECISION, DEFAULT_NUMERIC_SCALE
from dlt.common.destination import Destination, DestinationCapabilitiesContext
from dlt.common.destination.configuration import ParquetFormatConfiguration

from lakerun.dlt.client import Client
from lakerun.dlt.configuration import Configuration, TableFormat


# dlt takes the name of the configuration's section from the name of this class.
class lakerun(Destination[Configuration, Client]):
    def __init__(
        self,
        credentials: str | Mapping[str, str] | None = None,
        *,
        catalog: str | None = None,
        table_format: TableFormat | None = None,
        parallel_streams: int | None = None,
        truncate_timestamps: bool | None = None,
        purge: bool | None = None,
        retry_seconds: float | None = None,
        destination_name: str | None = None,
        environment: str | None = None,
        **capabilities: Any,
    ) -> None:
        """Loads into Iceberg or Delta tables. What is not given comes from dlt's `[destination.lakerun]`.

        Args:
            credentials: The server's address, or a dict of `url`, `token`, `token_file`, `ca_file`, `cert_file` and
                `key_file`.
            catalog: The server's catalog in which the dataset is a namespace.
            table_format: The format of new tables whose resource names none. Iceberg by default.
            parallel_streams: How many files are sent at once. Four by default.
            truncate_timestamps: Rounds nanoseconds down to microseconds, where they would fail the load.
            purge: Drops tables with `PURGE`, so that a catalog also deletes their files.
            retry_seconds: How long a call is repeated during an outage. A minute by default.
            destination_name: Another name for the section of dlt's configuration.
            environment: dlt's label for the destination's environment.
            capabilities: Overrides of dlt's capabilities, such as `naming_convention`.
        """
        super().__init__(
            credentials=credentials,
            catalog=catalog,
            table_format=table_format,
            parallel_streams=parallel_streams,
            truncate_timestamps=truncate_timestamps,
            purge=purge,
            retry_seconds=retry_seconds,
            destination_name=destination_name,
            environment=environment,
            **capabilities,
        )

    @property
    def spec(self) -> type[Configuration]:
        return Configuration

    @property
    def client_class(self) -> type[Client]:
        return Client

    def _raw_capabilities(self) -> DestinationCapabilitiesContext:
        capabilities = DestinationCapabilitiesContext.generic_capabilities("parquet")
        capabilities.supported_loader_file_formats = ["parquet"]
        capabilities.recommended_file_size = 128 << 20
        capabilities.supported_table_formats = ["iceberg", "delta"]
        capabilities.supported_merge_strategies = ["delete-insert", "upsert", "insert-only"]
        capabilities.supported_replace_strategies = ["insert-from-staging", "staging-optimized", "truncate-and-insert"]
        capabilities.supports_nested_types = True
        # The server then refuses nanoseconds, or cuts them with `truncate_timestamps`.
        capabilities.max_timestamp_precision = 9
        capabilities.parquet_format = ParquetFormatConfiguration(version="2.6")
        capabilities.supports_ddl_transactions = False
        capabilities.enforces_nulls_on_alter = False
        capabilities.has_case_sensitive_identifiers = False
        capabilities.decimal_precision = (DEFAULT_NUMERIC_PRECISION, DEFAULT_NUMERIC_SCALE)
        capabilities.wei_precision = (DEFAULT_NUMERIC_PRECISION, 0)
        # A table's name is a folder's name, to which a catalog may add a UUID.
        capabilities.max_identifier_length = 200
        capabilities.max_column_identifier_length = 200
        return capabilities
