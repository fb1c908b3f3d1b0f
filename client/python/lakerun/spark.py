"""A PySpark data source. The cluster needs this package, and neither table jars nor storage credentials.

lakerun.spark.register(spark)
frame.write.format("lakerun").option("server", url).mode("append").save("db.orders")
"""

import contextlib
import datetime
import decimal
import inspect
import itertools
import json
import operator
import re
import uuid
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
from lakerun.feed import FIRST_OFFSET, Feed, Part
from lakerun.reads import Split
from lakerun.runs import Receipt, Run, replay_warning

try:
    from pyspark.sql.streaming.datasource import SupportsTriggerAvailableNow
except ImportError:
    # Spark 4.1 runs that trigger as a single batch.
    class SupportsTriggerAvailableNow: ...  # type: ignore[no-redef]


# No process of the driver lives to renew a lease, and tasks may wait long for their turn.
LEASE_SECONDS = 6 * 3600
DEFAULT_SPLITS = 16
_OVERWRITE_SETTING = "spark.sql.sources.partitionOverwriteMode"
_AGREEING_MODES = {("static", "overwrite"), ("dynamic", "overwrite_partitions")}
_SPARKS_OWN = {"path", "checkpointlocation", "queryname"}
_CONNECTION = {
    "server": "url",
    "token": "token",
    "token_file": "token_file",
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
    "share_commit",
    "sort_rows",
    "ignore_late_rows",
}
_MERGE = {"keys", "operation_column", "order_column", "unsent_column", "previous_key_column", "staging_location"}
_MERGE |= {"when_matched", "when_not_matched", "when_not_matched_by_source", "ignore_late_rows"}
_STARTS = {"after_version", "after_timestamp"}
_COMPARISONS: dict[type, str] = {ds.EqualTo: "=", ds.GreaterThan: ">", ds.GreaterThanOrEqual: ">="}
_COMPARISONS |= {ds.LessThan: "<", ds.LessThanOrEqual: "<="}


def register(spark: SparkSession) -> None:
    """Makes the format `lakerun` known to a session, and lets it be given filters."""
    spark.conf.set("spark.sql.python.filterPushdown.enabled", "true")
    spark.dataSource.register(LakerunDataSource)


def _arrow(schema: StructType) -> pa.Schema:
    # Spark 4.1 has no such parameter, and always uses UTC.
    has_zone = "timezone" in inspect.signature(to_arrow_schema).parameters
    return to_arrow_schema(schema, timezone="UTC") if has_zone else to_arrow_schema(schema)


def _struct(schema: pa.Schema) -> StructType:
    return from_arrow_schema(schema, prefer_timestamp_ntz=True)


def _choice(options: dict[str, Any], name: str, *choices: str) -> str | None:
    """Takes out an option that the server never sees."""
    text = options.pop(name.lower(), None)
    if text is not None and text.lower() not in choices:
        raise ValueError(f"the option {name} is {' or '.join(choices)}, not {text!r}")
    return text and text.lower()


class _Job:
    """Spark's options, which are all text, as the protocol's. The server refuses one that it does not know."""

    def __init__(self, given: Mapping[str, str]):
        options: dict[str, Any] = {key.lower(): text for key, text in given.items()}
        self.table: str = options.pop("table", None) or options.get("path", "")
        if not self.table:
            raise ValueError('name the table, as in save("db.orders"), load("db.orders") or option("table", ...)')
        if (options.get("path") or self.table) != self.table:
            errors.warn([f"{options['path']} has no effect, since the option table names {self.table}"])
        if "sequence" in options:
            raise ValueError("sequence is not an option: a batch takes idempotency_key, and a streaming query writer")
        self.lake = connect(**{name: options.pop(key, None) for key, name in _CONNECTION.items()})
        self.pushes_filters = _choice(options, "push_filters", "true", "false") == "true"
        self.overwrite_mode = _choice(options, "partitionOverwriteMode", "static", "dynamic")
        self.options: dict[str, Any] = {}
        for key, value in options.items():
            if key in _LISTS:
                value = [item.strip() for item in re.findall(r"(?:`[^`]*`|\([^)]*\)|[^,])+", value)]
            elif key in _FLAGS or key in ("properties", "table_properties", "checks"):
                value = json.loads(value.lower() if key in _FLAGS else value)
            if key not in _SPARKS_OWN:
                self.options[key] = value

    def to_read(self) -> "_Job":
        changes = _choice(self.options, "changes", "true", "false")
        self.has_start = bool(_STARTS & self.options.keys())
        if changes == "false" and self.has_start:
            raise ValueError("after_version and after_timestamp read changes, so the option changes cannot be false")
        self.reads_changes = changes == "true" or self.has_start
        self.options.setdefault("splits", DEFAULT_SPLITS)
        return self

    def warn_of_unused(self, schema: StructType) -> None:
        if self.overwrite_mode:
            errors.warn(["partitionOverwriteMode has no effect on a read"])
        if {name.lower() for name in self.options.get("columns", schema.names)} != {it.lower() for it in schema.names}:
            errors.warn(["columns has no effect on a read that is given a schema"])

    def feed(self) -> Feed:
        return Feed(self.lake, self.table, self.options)

    def to_write(self, schema: StructType, overwrite: bool) -> "_Job":
        if merge := {key: self.options.pop(key) for key in _MERGE & self.options.keys()}:
            self.options["merge"] = merge
        self.options = {
            "mode": "overwrite" if overwrite else "append",
            "schema": _arrow(schema),
        } | self.options
        self.options.setdefault("lease_seconds", LEASE_SECONDS)
        mode = self.options["mode"].replace("-", "_")
        if self.pushes_filters:
            errors.warn(["push_filters has no effect on a write"])
        if overwrite and mode not in ("overwrite", "overwrite_partitions"):
            errors.warn([f"Spark's mode overwrite has no effect, since the option mode is {mode}"])
        if self.overwrite_mode == "dynamic" and "replace_where" in self.options:
            raise ValueError("give replace_where or a dynamic partitionOverwriteMode, not both")
        if self.overwrite_mode == "dynamic" and mode == "overwrite":
            self.options["mode"] = "overwrite_partitions"
        elif self.overwrite_mode and (self.overwrite_mode, mode) not in _AGREEING_MODES:
            errors.warn([f"partitionOverwriteMode has no effect in the mode {mode}"])
        return self


class LakerunDataSource(ds.DataSource):
    @classmethod
    def name(cls) -> str:
        return "lakerun"

    def schema(self) -> StructType:
        job = _Job(self.options).to_read()
        if job.reads_changes:
            return _struct(job.feed().schema())
        job.options |= {"splits": 1, "filter": "false"}
        return _struct(job.lake.plan(job.table, **job.options).schema)

    def reader(self, schema: StructType) -> ds.DataSourceReader:
        job = _Job(self.options).to_read()
        if job.reads_changes and not job.has_start:
            raise ValueError("a batch read of changes needs after_version or after_timestamp")
        job.warn_of_unused(schema)
        return (_PushingReader if job.pushes_filters else _Reader)(job, schema)

    def streamReader(self, schema: StructType) -> ds.DataSourceStreamReader:
        job = _Job(self.options).to_read()
        if not job.reads_changes:
            raise ValueError("a stream reads the change feed: set changes to true, after_version or after_timestamp")
        if {"version", "timestamp"} & job.options.keys():
            raise ValueError("a stream has no end, so it takes no version or timestamp")
        job.warn_of_unused(schema)
        if job.pushes_filters:
            errors.warn(["push_filters has no effect on a stream"])
        return _StreamReader(job.feed(), schema)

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
    split: Split | Part


def _read(partition: ds.InputPartition, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    assert isinstance(partition, _Partition)
    for batch in partition.split.batches():
        yield batch.cast(schema)


class _Reader(ds.DataSourceReader):
    def __init__(self, job: _Job, schema: StructType):
        self.job, self.schema = job, _arrow(schema)
        self.conditions = [job.options["filter"]] if "filter" in job.options else []

    def partitions(self) -> list[_Partition]:
        options: Json = self.job.options | {"columns": self.schema.names}
        options["filter"] = " AND ".join(f"({condition})" for condition in self.conditions)
        return [_Partition(split) for split in self.job.lake.plan(self.job.table, **options).splits]

    def read(self, partition: ds.InputPartition) -> Iterator[pa.RecordBatch]:
        return _read(partition, self.schema)


class _PushingReader(_Reader):
    """Spark keeps one plan for each `load`, so filters that one query pushes also cut the rows of every other."""

    def pushFilters(self, filters: list[ds.Filter]) -> list[ds.Filter]:
        self.conditions += filter(None, map(_condition, filters))
        # Spark applies them again, so it alone decides what they mean.
        return filters


class _StreamReader(ds.DataSourceStreamReader, SupportsTriggerAvailableNow):
    """A batch has the changes between two versions, so one that Spark repeats has the same rows."""

    def __init__(self, feed: Feed, schema: StructType):
        self.feed = feed
        self.schema = schema
        self.last_offset: Json | None = None
        """Where a query with the trigger `availableNow` ends."""

    def initialOffset(self) -> Json:
        return FIRST_OFFSET

    def prepareForTriggerAvailableNow(self) -> None:
        self.last_offset = self.feed.latest_offset()

    def latestOffset(self, start: Json | None = None, limit: object = None) -> Json:
        """Spark 4.1 passes no arguments."""
        return self.last_offset or self.feed.latest_offset()

    def _fits(self, schema: pa.Schema) -> bool:
        """A cast would round a column that was widened, or fill a renamed member of a struct with nulls."""
        return _struct(schema).simpleString() == self.schema.simpleString()

    def partitions(self, start: Json, end: Json) -> list[_Partition]:
        return [_Partition(part) for part in self.feed.parts(start, end, self.schema.names, self._fits)]

    def read(self, partition: ds.InputPartition) -> Iterator[pa.RecordBatch]:
        return _read(partition, _arrow(self.schema))


@dataclass
class _Written(ds.WriterCommitMessage):
    """A task with no rows has no receipt."""

    receipt: Receipt | None
    query_id: str | None = None
    is_dynamic: bool = False
    """The session overwrites only the partitions that are written to."""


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
        self.job = job
        job.options["idempotency_key"] = job.options.get("idempotency_key") or uuid.uuid4().hex
        self.run = job.lake.run(job.table, **job.options)
        replaces_all = job.options["mode"] == "overwrite" and "replace_where" not in job.options
        self.follows_session = replaces_all and not job.overwrite_mode and not self.run.is_done
        if self.run.is_done:
            errors.warn([replay_warning(self.run)])

    def _dynamic_run(self) -> Run:
        """Spark shows the session's settings only to tasks, by when the run has begun as a whole overwrite.

        So that run is aborted, which frees its idempotency key, and the key leads every task to the same new run.
        """
        # A long job may outlast the ledger's memory of the aborted run.
        with contextlib.suppress(errors.RunNotFound):
            self.run.abort(f"replaced, since {_OVERWRITE_SETTING} is dynamic")
        options: Json = self.job.options | {"mode": "overwrite_partitions"}
        return self.job.lake.run(self.job.table, **options)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Written:
        is_dynamic = self.follows_session and (_task().getLocalProperty(_OVERWRITE_SETTING) or "").lower() == "dynamic"
        if (rows := _unless_empty(iterator)) is None:
            return _Written(None, is_dynamic=is_dynamic)
        run = self._dynamic_run() if is_dynamic else self.run
        return _Written(run.stream(f"task-{_task().partitionId()}").write(rows), is_dynamic=is_dynamic)

    def commit(self, messages: list[ds.WriterCommitMessage | None]) -> None:
        is_dynamic = any(isinstance(it, _Written) and it.is_dynamic for it in messages)
        run = self._dynamic_run() if is_dynamic else self.run
        run.add(receipts := _receipts(messages))
        run.finish(len(receipts))

    def abort(self, messages: list[ds.WriterCommitMessage | None]) -> None:
        # Spark also calls this after a commit that has failed. The server refuses if that may have landed.
        self.run.abandon("the Spark job failed")
        if self.follows_session:
            # A task that has failed leaves no message to say that it began another run.
            with contextlib.suppress(errors.LakerunError):
                for run in self.job.lake.runs(self.job.table, state="open"):
                    if run.details["idempotency_key"] == self.job.options["idempotency_key"]:
                        self.job.lake.attach(run.run_id).abandon("the Spark job failed")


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
        creation: Json = options | {"mode": "ignore", "schema": schema, "merge": None, "replace_where": None}
        lake.run(table, **creation).finish(0)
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
