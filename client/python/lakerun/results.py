"""What the server says about tables, runs and pipes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import pyarrow as pa

from lakerun.maintenance import Policy
from lakerun.messages import Message, TableRef
from lakerun.options import RunState


class TableColumn(Message):
    name: str
    type: str
    nullable: bool


class TableReference(Message):
    """An Iceberg branch or tag."""

    name: str
    tag: bool
    version: int


class TableSize(Message):
    """A version's data files."""

    files: int
    bytes: int
    rows: int | None
    """Without those that are marked as deleted. None if the files cannot be read."""
    files_with_deletes: int


class TableInfo(Message):
    """One version of a table."""

    table: TableRef
    location: str
    version: int | None
    """An Iceberg snapshot id or a Delta version. None for an Iceberg table that has no snapshot."""
    columns: list[TableColumn]
    schema: pa.Schema
    partition_by: list[str]
    properties: dict[str, str]
    """Without those that look like secrets."""
    uuid: str
    """A table that is dropped and created again gets another."""
    format_version: str
    """`2` for Iceberg, or `reader 1, writer 2` for Delta."""
    references: list[TableReference]
    size: TableSize | None
    """Only with `measure=True`."""


class Commit(Message):
    """One entry of a table's history."""

    version: int
    committed_at: datetime
    operation: str
    """In the format's own words."""
    run_id: str
    """Empty if another engine made the commit."""
    properties: dict[str, str]
    undone: bool
    """A restore has taken it back. Restoring this version brings it back."""


class Merged(Message):
    """How many of the table's rows a merge has changed."""

    inserted: int
    updated: int
    deleted: int


class Attempt(Message):
    """One try at sending a stream."""

    attempt: int
    state: Literal["open", "sealed", "failed"]
    rows: int
    error: str


class StreamInfo(Message):
    name: str
    attempt: int
    """The attempt that counts, or zero if there is none."""
    rows: int
    attempts: list[Attempt]


class TaskReport(Message):
    """What a run that maintains its table has done."""

    added_files: int
    added_bytes: int
    removed_files: int
    removed_bytes: int
    deleted_rows: int
    rewritten_manifests: int


class RunDetails(Message):
    """Everything that the server says about a run."""

    run_id: str
    state: RunState
    table: TableRef
    location: str
    mode: str
    version: int | None
    rows: int
    files: int
    bytes: int
    skipped: bool
    streams: list[StreamInfo]
    """Empty in a listing."""
    pipeline: str
    idempotency_key: str
    error: str
    """Why the run was aborted, or what last stopped or refused its commit."""
    created_at: datetime
    expires_at: datetime | None
    """When the lease of an open run ends."""
    finished_at: datetime | None
    schema: pa.Schema | None
    """The columns that the streams of an open run must fit."""
    merged: Merged | None
    task: str
    """`compact`, `delete_rows` or `rewrite_manifests` for a run that maintains its table."""
    warnings: list[str]
    replayed: bool
    report: TaskReport | None


class Pipe(Message):
    """A pipe's definition. `Lake.create_pipe` explains the fields."""

    name: str
    mapping: str
    source: str
    mode: str
    excluded_tables: str
    upload_policy: str
    partial_records: bool
    operation_column: str
    time_column: str
    order_column: str
    schema_changes: str
    drop_tables: bool
    dead_letter_table: str
    create_tables: bool | None
    format: str
    table_properties: dict[str, str]
    time_zone: str
    truncate_timestamps: bool
    staging_location: str
    maintenance: Policy | None
    delete_mode: str
    commit_together: bool


class PipeTable(Message):
    """How far one producer has come with one table."""

    name: str
    position: int | None
    committed_events: int
    committed_at: datetime | None
    waiting_events: int
    lag_seconds: float
    """The age of the oldest event that has arrived and is not committed."""
    error: str
    state: Literal["unspecified", "copying", "following", "halted", "gone"]
    """Like the fields below, it is only for a table that mirrors one in PostgreSQL."""
    copied_rows: int
    estimated_rows: int
    copy_reason: str


class ProducerStatus(Message):
    """One producer of a pipe. A pipe with a source has just one, named `source`."""

    name: str
    connected: bool
    seen_at: datetime | None
    position: int | None
    """Every event up to here is committed."""
    received_position: int | None
    ignored_events: int
    replayed_events: int
    dead_letters: int
    error: str
    """What ended the last connection."""
    tables: list[PipeTable]
    backlog: int
    """What a source has not yet sent: bytes of WAL, or Kafka records."""
    retained_wal_bytes: int | None
    lanes: dict[str, int]
    """The last committed offset of each Kafka `topic/partition`."""


class PipeStatus(Message):
    """A pipe, and how far its producers have come."""

    pipe: Pipe
    state: Literal["running", "quiesced", "stopped", "halted"]
    error: str
    """Why it has halted."""
    configured: bool
    """It is defined in the server's configuration, so calls cannot update or delete it."""
    producers: list[ProducerStatus]
    warnings: list[str]


class VerifiedTable(Message):
    name: str
    equal: bool
    source_rows: int
    rows: int
    source_checksum: str
    checksum: str
    error: str
    """Why it was not compared."""


@dataclass(frozen=True)
class Verification:
    """Whether mirrored tables equal their source. It is true only if they all do."""

    equal: bool
    """Every table was compared, and is equal to its source."""
    tables: list[VerifiedTable]

    def __bool__(self) -> bool:
        return self.equal
