"""Reads and SQL."""

import contextlib
import datetime
import decimal
import json
import numbers
import os
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.flight as fl

from lakerun.connection import Connection, Json, abandon, as_metadata, sending
from lakerun.errors import translated, warn
from lakerun.rows import Data, Source

_WRITE_RESULT = {"run_id", "version", "rows", "skipped", "warnings"}
_CHANGES = ("after_version", "after_timestamp", "keys")


@dataclass(frozen=True)
class Split:
    """One part of a read, pinned to its version. It pickles, and any replica serves it."""

    connection: Connection
    ticket: bytes = field(repr=False)

    def _batches(self) -> Generator[pa.RecordBatch, None, None]:
        with self.connection.flight() as flight, translated():
            reader = flight.do_get(fl.Ticket(self.ticket), self.connection.options())
            try:
                yield from (chunk.data for chunk in reader)
            finally:
                reader.cancel()

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Rows as they arrive. Once one has, a failure is raised and not retried."""

        def start() -> tuple[pa.RecordBatch | None, Iterator[pa.RecordBatch]]:
            batches = self._batches()
            return next(batches, None), batches

        first, rest = self.connection.retrying(start)
        if first is not None:
            yield first
            yield from rest

    def _all(self, limit: int | None = None) -> list[pa.RecordBatch]:
        return self.connection.retrying(lambda: list(_limited(self._batches(), limit)))


def _check_limit(limit: int | None) -> None:
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, numbers.Integral) or limit < 0):
        raise ValueError(f"`limit` is a number of rows, and cannot be {limit!r}")


def _limited(batches: Generator[pa.RecordBatch, None, None], limit: int | None) -> Iterator[pa.RecordBatch]:
    """Cancels the call as soon as it has enough rows."""
    with contextlib.closing(batches):
        if limit is None:
            yield from batches
            return
        while limit and (batch := next(batches, None)) is not None:
            batch = batch.slice(0, min(limit, batch.num_rows))
            limit -= batch.num_rows
            yield batch


@dataclass(frozen=True)
class ReadPlan:
    """Each row is in exactly one split."""

    schema: pa.Schema
    splits: list[Split]

    def to_table(self, limit: int | None = None) -> pa.Table:
        """Fetches the splits side by side, or with a `limit` in turn until it has so many rows."""
        _check_limit(limit)
        if limit is not None:
            batches: list[pa.RecordBatch] = []
            for split in self.splits:
                batches += split._all(limit - sum(map(len, batches)))
            return pa.Table.from_batches(batches, self.schema)
        with ThreadPoolExecutor(min(len(self.splits), 2 * (os.cpu_count() or 1))) as pool:
            return pa.Table.from_batches(
                (batch for part in pool.map(Split._all, self.splits) for batch in part), self.schema
            )

    def to_reader(self, limit: int | None = None) -> pa.RecordBatchReader:
        """The rows as they arrive, up to `limit`."""
        return pa.RecordBatchReader.from_batches(self.schema, self.batches(limit))

    def batches(self, limit: int | None = None) -> Iterator[pa.RecordBatch]:
        """The same, as an iterator."""
        _check_limit(limit)
        return _limited((batch for split in self.splits for batch in split.batches()), limit)


def _read_request(options: Json) -> Json:
    """The protocol's `ReadRequest`, in which the options of the change feed are a message of their own."""
    request = dict(options)
    changes = {name: value for name in _CHANGES if (value := request.pop(name, None)) is not None}
    if keys := changes.pop("keys", ()):
        changes["keys"] = keys
    if changes:
        request["changes"] = (request.get("changes") or {}) | changes
    return request


def plan(connection: Connection, options: Json) -> ReadPlan:
    request = _read_request(options)

    def once() -> ReadPlan:
        with connection.flight() as flight, translated():
            info = flight.get_flight_info(fl.FlightDescriptor.for_command(json.dumps(request)), connection.options())
            return ReadPlan(info.schema, [Split(connection, endpoint.ticket.ticket) for endpoint in info.endpoints])

    return connection.retrying(once)


def parameter(value: Any) -> Any:
    """A value as the protocol binds it."""
    if isinstance(value, datetime.datetime):
        if getattr(value, "nanosecond", 0):
            raise ValueError(f"a parameter holds whole microseconds, and {value!r} has nanoseconds")
        return {"value": value.isoformat(), "type": "timestamp" if value.tzinfo else "timestamp_ntz"}
    if isinstance(value, datetime.date):
        return {"value": value.isoformat(), "type": "date"}
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        # As a JSON number, it would be rounded to a double.
        return parameter(decimal.Decimal(value))
    if isinstance(value, decimal.Decimal):
        text = f"{value:f}"
        return {"value": text, "type": f"decimal(38,{len(text.partition('.')[2])})"}
    return {"value": repr(float(value)), "type": "double"} if isinstance(value, float) else value


def sql(connection: Connection, request: Json, inputs: Mapping[str, Data]) -> pa.Table:
    sources = [Source(data) for data in inputs.values()]
    descriptor = fl.FlightDescriptor.for_command(json.dumps(request | {"inputs": list(inputs)}))

    def once() -> pa.Table:
        with connection.flight() as flight:
            with translated():
                writer, reader = flight.do_exchange(descriptor, connection.options())
            try:
                for source in sources:
                    count = 0
                    for piece, rows in source.ipc():
                        count += rows
                        with sending(writer):
                            writer.write_metadata(pa.py_buffer(piece))
                    with sending(writer):
                        writer.write_metadata(as_metadata(seal={"rows": count}))
                with sending(writer):
                    writer.done_writing()
                    result = reader.read_all()
                    writer.close()
                return result
            finally:
                abandon(writer)

    only_reads = request["sql"].lstrip("( \t\r\n").upper().startswith(("SELECT", "WITH", "VALUES", "EXPLAIN"))
    # Without a key, a statement that writes could write twice.
    is_repeatable = only_reads or bool(request.get("idempotency_key"))
    result = connection.retrying(once, lambda: is_repeatable and all(source.can_repeat() for source in sources))
    if not only_reads and _WRITE_RESULT.issubset(result.column_names):
        warn(line for lines in result["warnings"].drop_null().to_pylist() for line in lines.splitlines())
    return result
