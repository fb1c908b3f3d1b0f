"""A PySpark data source. The cluster needs this package, and neither table jars nor storage credentials.

lakerun.spark.register(spark)
frame.write.format("lakerun").option("server", url).mode("append").save("db.orders")
"""

import contextlib
import datetime
import decimal
import itertools
import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import datasource as ds
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from lakerun import errors
from lakerun.client import connect
from lakerun.connection import Json
from lakerun.reads import Split
from lakerun.runs import Receipt, Run

# No process of the driver lives to renew a lease, and tasks may wait long for their turn.
LEASE_SECONDS = 6 * 3600
DEFAULT_SPLITS = 16
_SPARKS_OWN = {"path", "checkpointlocation", "queryname"}
_CONNECTION = {
    "server": "url",
    "token": "token",
    "ca_file": "ca_file",
    "cert_file": "cert_file",
    "key_file": "key_file",
}
_LISTS = {"partition_by", "keys", "columns"}
_FLAGS = {
    "create_table",
    "strict_schema",
    "truncate_timestamps",
    "delta_encodings",
    "overwrite_schema",
    "schema_evolution",
}
_MERGE = {"keys", "operation_column", "order_column", "unsent_column", "previous_key_column", "staging_location"}
_MERGE |= {"when_matched", "when_not_matched", "when_not_matched_by_source"}
_COMPARISONS: dict[type, str] = {ds.EqualTo: "=", ds.GreaterThan: ">", ds.GreaterThanOrEqual: ">="}
_COMPARISONS |= {ds.LessThan: "<", ds.LessThanOrEqual: "<="}


def register(spark: SparkSession) -> None:
    """Makes the format `lakerun` known to a session, and lets it be given filters."""
    spark.conf.set("spark.sql.python.filterPushdown.enabled", "true")
    spark.dataSource.register(LakerunDataSource)


def _arrow(schema: StructType) -> pa.Schema:
    return to_arrow_schema(schema, timezone="UTC")


class _Job:
    """Spark's options, which are all text, as the protocol's. The server refuses one that it does not know."""

    def __init__(self, given: Mapping[str, str]):
        options: dict[str, Any] = {key.lower(): text for key, text in given.items()}
        self.table: str = options.pop("table", None) or options.get("path", "")
        if not self.table:
            raise ValueError('name the table, as in save("db.orders"), load("db.orders") or option("table", ...)')
        self.lake = connect(**{name: options.pop(key, None) for key, name in _CONNECTION.items()})
        self.pushes_filters = options.pop("push_filters", "").lower() == "true"
        self.options: dict[str, Any] = {}
        for key, value in options.items():
            if key in _LISTS:
                value = [item.strip() for item in re.findall(r"(?:`[^`]*`|\([^)]*\)|[^,])+", value)]
            elif key in _FLAGS or key in ("properties", "table_properties", "checks"):
                value = json.loads(value.lower() if key in _FLAGS else value)
            if key not in _SPARKS_OWN:
                (self.options.setdefault("merge", {}) if key in _MERGE else self.options)[key] = value

    def to_write(self, schema: StructType, overwrite: bool) -> "_Job":
        self.options = {
            "mode": "overwrite" if overwrite else "append",
            "schema": _arrow(schema),
        } | self.options
        self.options.setdefault("lease_seconds", LEASE_SECONDS)
        return self


class LakerunDataSource(ds.DataSource):
    @classmethod
    def name(cls) -> str:
        return "lakerun"

    def schema(self) -> StructType:
        job = _Job(self.options)
        job.options |= {"splits": 1, "filter": "false"}
        schema = job.lake.plan(job.table, **job.options).schema
        return from_arrow_schema(schema, prefer_timestamp_ntz=True)

    def reader(self, schema: StructType) -> ds.DataSourceReader:
        job = _Job(self.options)
        return (_PushingReader if job.pushes_filters else _Reader)(job, schema)

    def writer(self, schema: StructType, overwrite: bool) -> ds.DataSourceWriter:
        return _Writer(_Job(self.options).to_write(schema, overwrite))

    def streamWriter(self, schema: StructType, overwrite: bool) -> ds.DataSourceStreamWriter:
        return _StreamWriter(_Job(self.options).to_write(schema, overwrite))


def _literal(value: object) -> str | None:
    """Floats and timestamps are left to Spark, which has its own view of NaN and of the session's zone."""
    if isinstance(value, bool | int | decimal.Decimal):
        return f"{value:f}" if isinstance(value, decimal.Decimal) else str(value)
    if isinstance(value, str) and "${" not in value:
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    return f"DATE '{value}'" if type(value) is datetime.date else None


def _condition(condition: ds.Filter) -> str | None:
    if isinstance(condition, ds.Not):
        return (inner := _condition(condition.child)) and f"NOT ({inner})"
    column = ".".join("`" + step.replace("`", "``") + "`" for step in operator.attrgetter("attribute")(condition))
    if isinstance(condition, ds.IsNull | ds.IsNotNull):
        return f"{column} IS {'NOT ' * isinstance(condition, ds.IsNotNull)}NULL"
    if isinstance(condition, ds.In):
        values = [_literal(value) for value in condition.value]
        return f"{column} IN ({', '.join(map(str, values))})" if values and all(values) else None
    value = _literal(operator.attrgetter("value")(condition))
    if isinstance(condition, ds.StringStartsWith):
        return value and f"starts_with({column}, {value})"
    return f"{column} {_COMPARISONS[type(condition)]} {value}" if value and type(condition) in _COMPARISONS else None


@dataclass
class _Partition(ds.InputPartition):
    split: Split


class _Reader(ds.DataSourceReader):
    def __init__(self, job: _Job, schema: StructType):
        self.job, self.schema = job, _arrow(schema)
        self.conditions = [job.options["filter"]] if "filter" in job.options else []

    def partitions(self) -> list[_Partition]:
        options: Json = {"splits": DEFAULT_SPLITS} | self.job.options | {"columns": self.schema.names}
        options["filter"] = " AND ".join(f"({condition})" for condition in self.conditions)
        return [_Partition(split) for split in self.job.lake.plan(self.job.table, **options).splits]

    def read(self, partition: ds.InputPartition) -> Iterator[pa.RecordBatch]:
        assert isinstance(partition, _Partition)
        for batch in partition.split.batches():
            yield batch.cast(self.schema)


class _PushingReader(_Reader):
    """Spark keeps one plan for each `load`, so filters that one query pushes also cut the rows of every other."""

    def pushFilters(self, filters: list[ds.Filter]) -> list[ds.Filter]:
        self.conditions += filter(None, map(_condition, filters))
        # Spark applies them again, so it alone decides what they mean.
        return filters


@dataclass
class _Written(ds.WriterCommitMessage):
    """A task with no rows has no receipt."""

    receipt: Receipt | None
    query_id: str | None = None


def _receipts(messages: Sequence[ds.WriterCommitMessage | None]) -> list[Receipt]:
    return [it.receipt for it in messages if isinstance(it, _Written) and it.receipt]


def _unless_empty(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch] | None:
    first = next((batch for batch in batches if batch.num_rows), None)
    return None if first is None else itertools.chain([first], batches)


def _task() -> TaskContext:
    if (task := TaskContext.get()) is None:
        raise RuntimeError("rows are written only by Spark's tasks")
    return task


class _Writer(ds.DataSourceArrowWriter):
    """Each task is a stream. The driver commits the receipts that Spark chose, so a repeated task counts once."""

    def __init__(self, job: _Job):
        self.run = job.lake.run(job.table, **job.options)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Written:
        rows = _unless_empty(iterator)
        return _Written(rows and self.run.stream(f"task-{_task().partitionId()}").write(rows))

    def commit(self, messages: list[ds.WriterCommitMessage | None]) -> None:
        self.run.add(receipts := _receipts(messages))
        self.run.finish(len(receipts))

    def abort(self, messages: list[ds.WriterCommitMessage | None]) -> None:
        # Spark also calls this after a commit that has failed. The server refuses if that may have landed.
        self.run.abandon("the Spark job failed")


class _StreamWriter(ds.DataSourceStreamArrowWriter):
    """A task is not told its batch, so it writes into a run of its own. The batch's commit adopts those receipts."""

    def __init__(self, job: _Job):
        self.job = job
        self.checks, self.writer = job.options.pop("checks", ()), job.options.pop("writer", None)
        if (
            job.options["mode"] not in ("append", "overwrite", "overwrite_partitions", "merge")
            or "idempotency_key" in job.options
        ):
            raise ValueError("a streaming query can append, overwrite or merge, and takes no idempotency_key")

    def _begin(self, **more: Any) -> Run:
        """Runs that each defined a new table would not agree on it, so it is created first, with no rows."""
        lake, table, options = self.job.lake, self.job.table, self.job.options
        existing: Json = options | more | {"create_table": False}
        try:
            return lake.run(table, **existing)
        except errors.TableNotFound:
            if options.get("create_table") is False:
                raise
        markers = [options.get("merge", {}).get(f"{it}_column") for it in ("operation", "unsent", "previous_key")]
        schema = pa.schema(field for field in options["schema"] if field.name not in markers)
        lake.run(table, **options | {"mode": "ignore", "schema": schema, "merge": None}).finish(0)
        return lake.run(table, **existing)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Written:
        query_id = _task().getLocalProperty("sql.streaming.queryId")
        if (rows := _unless_empty(iterator)) is None:
            return _Written(None, query_id)
        run = self._begin()
        try:
            return _Written(run.stream(f"task-{_task().partitionId()}").write(rows), query_id)
        except BaseException as error:
            run.abandon(error)
            raise

    def commit(self, messages: list[ds.WriterCommitMessage | None], batchId: int) -> None:
        receipts, query_ids = _receipts(messages), {it.query_id for it in messages if isinstance(it, _Written)}
        if not receipts and (self.job.options["mode"] != "overwrite" or not messages):
            return
        # The query's id is kept in its checkpoint, so it lasts exactly as long as its batch numbers do.
        writer = self.writer or next((f"spark/{it}" for it in query_ids if it), None)
        if writer is None:
            raise ValueError(
                'Spark has given no query id: set option("writer", NAME), for as long as the checkpoint lasts'
            )
        run = self._begin(checks=self.checks, sequence=(writer, batchId))
        run.add(receipts)
        run.finish(len(receipts))

    def abort(self, messages: list[ds.WriterCommitMessage | None], batchId: int) -> None:
        for receipt in _receipts(messages):
            with contextlib.suppress(errors.LakerunError):
                self.job.lake.attach(receipt.run_id).abort("the Spark batch failed")
