"""Runs, their streams and their receipts."""

import base64
import contextlib
import json
import logging
import threading
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from types import TracebackType
from typing import Any, Self

import pyarrow as pa
import pyarrow.flight as fl

from lakerun import errors
from lakerun.connection import Connection, Json, Table, abandon, as_metadata, ended, sending, table_ref
from lakerun.options import Texts, as_list
from lakerun.progress import Sent, Watcher, WriteProgress, watcher
from lakerun.results import Merged, RunDetails
from lakerun.rows import Data, Source

DEFAULT_LEASE_SECONDS = 3600
# After these, the same commit can be made again with nothing sent twice.
MENDABLE = (errors.Unavailable, errors.PermissionDenied, errors.RequestRefused, errors.ResourceExhausted)
_log = logging.getLogger("lakerun")


@dataclass(frozen=True)
class Receipt:
    """The server's word that one attempt of a stream is durable."""

    run_id: str
    stream: str
    attempt: int
    rows: int

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["run_id"], fields["stream"], int(fields["attempt"]), int(fields["rows"]))


@dataclass(frozen=True)
class RunInfo:
    """A run as the server describes it. `details` has the rest, such as its files, streams and error."""

    run_id: str
    state: str
    version: int | None
    """The Iceberg snapshot id or Delta version that it made, if it made one."""
    rows: int
    skipped: bool
    """It is committed and changed nothing, because of the mode `ignore` or its `sequence`."""
    merged: Merged | None
    details: RunDetails = field(repr=False)
    replayed: bool = False
    """The idempotency key returned an earlier run, so this call wrote nothing."""
    warnings: list[str] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, run: Json) -> Self:
        merged = run["merged"] and Merged({key: int(count) for key, count in run["merged"].items()})
        version = None if run["version"] is None else int(run["version"])
        return cls(
            run_id=run["run_id"],
            state=run["state"],
            version=version,
            rows=int(run["rows"]),
            skipped=run["skipped"],
            merged=merged,
            details=RunDetails(run),
            replayed=run.get("replayed", False),
            warnings=run.get("warnings", []),
        )

    @property
    def created_at(self) -> datetime:
        return self.details.created_at

    @property
    def finished_at(self) -> datetime | None:
        return self.details.finished_at


@dataclass(frozen=True)
class Stream:
    """One writer's share of a run. It pickles, with its connection's secrets, so it can be handed to a worker."""

    connection: Connection
    run_id: str
    name: str
    is_done: bool = False
    """An earlier call with the run's idempotency key has sent everything."""

    def write(
        self,
        data: Data,
        schema: pa.Schema | None = None,
        *,
        progress: WriteProgress = False,
        exclude_columns: Texts = (),
    ) -> Receipt:
        """Sends all of the stream's rows, and seals it if nothing has failed. Writing again replaces them.

        `schema` serves for an iterable that turns out to be empty. The other keywords are as in `Lake.write`.
        """
        if self.is_done:
            return Receipt(self.run_id, self.name, 0, 0)
        source = Source(data, schema, as_list(exclude_columns))
        errors.warn(source.index_warnings())
        with watcher(progress, self.name) as watch:
            return self.connection.retrying(lambda: self._attempt(source, watch), source.can_repeat)

    def _attempt(self, source: Source, watch: Watcher) -> Receipt:
        descriptor = fl.FlightDescriptor.for_path("runs", self.run_id, self.name)
        rows = 0
        size = 0
        with self.connection.flight() as flight:
            with errors.translated():
                writer, replies = flight.do_put(descriptor, source.schema, self.connection.options())
            try:
                for batch in source:
                    rows += batch.num_rows
                    with sending(writer):
                        writer.write(batch)
                    size += pa.ipc.get_record_batch_size(batch)
                    watch(Sent(rows, size, source.total_rows))
                with sending(writer):
                    writer.write_metadata(as_metadata(seal={"rows": rows}))
                    writer.done_writing()
                    reply = replies.read()
                if reply is None:
                    raise ended(writer)
                return Receipt.of(json.loads(reply.to_pybytes()))
            finally:
                abandon(writer)


def begin_request(table: Table, format: str | None = None, schema: pa.Schema | None = None, **options: Any) -> Json:
    """The protocol's `BeginRunRequest`. With its key, a call whose answer was lost opens no second run."""
    if options.get("replace_where") == "":
        # The protocol cannot tell that from no condition.
        raise ValueError("`replace_where` is empty; leave it out to replace every row")
    if isinstance(options.get("partition_by"), str):
        options["partition_by"] = [options["partition_by"]]
    return options | {
        "table": table_ref(table, format),
        "idempotency_key": options.get("idempotency_key") or uuid.uuid4().hex,
        "schema": None if schema is None else base64.b64encode(schema.serialize()).decode(),
    }


def _checked(sequence: tuple[str, int] | None) -> tuple[str, int] | None:
    if sequence and (isinstance(sequence, str) or len(sequence) != 2):
        raise TypeError(f"`sequence` is a pair (writer, number), not {sequence!r}")
    return sequence


class Run:
    """One transaction on one table. As a context manager it keeps its lease, and commits or aborts at the end."""

    def __init__(
        self,
        connection: Connection,
        run_id: str,
        *,
        checks: Texts = (),
        sequence: tuple[str, int] | None = None,
    ):
        self.connection, self.run_id = connection, run_id
        self.result: RunInfo | None = None
        """The committed run."""
        self._checks = as_list(checks)
        self._sequence = _checked(sequence)
        self._warnings: list[str] = []
        self._lease_seconds: float = DEFAULT_LEASE_SECONDS
        self.is_done = False
        """An earlier call with the same idempotency key has sent everything."""
        self._replayed: RunInfo | None = None
        """The earlier call's run, if it was already committed. The ledger may forget it at any time."""
        self._is_over = False
        self._names: set[str] = set()
        self._expected_streams: int | None = None
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._ended: threading.Event | None = None

    @classmethod
    def begin(
        cls,
        connection: Connection,
        table: Table,
        *,
        format: str | None = None,
        schema: pa.Schema | None = None,
        checks: Texts = (),
        sequence: tuple[str, int] | None = None,
        **options: Any,
    ) -> Self:
        _checked(sequence)
        begun = connection.call("BeginRun", **begin_request(table, format, schema, **options))
        run = cls(connection, begun["run_id"], checks=checks, sequence=sequence)
        run.is_done = begun["state"] != "open"
        if begun["state"] == "committed":
            run._replayed = RunInfo.of(begun)
        run._lease_seconds = int(options.get("lease_seconds") or DEFAULT_LEASE_SECONDS)
        try:
            run.warn_once(begun.get("warnings", ()))
        except errors.LakerunWarning as error:
            # The caller has made warnings errors, and so will never hold this run.
            run.abandon(error)
            raise
        return run

    def warn_once(self, messages: Iterable[str]) -> None:
        """The server may repeat at the commit what it said at the start."""
        new = [message for message in messages if message not in self._warnings]
        self._warnings += new
        errors.warn(new)

    def __repr__(self) -> str:
        return f"Run({self.run_id!r})"

    def stream(self, name: str) -> Stream:
        """From here on, the run cannot be committed without a stream of this name."""
        self._names.add(name)
        return Stream(self.connection, self.run_id, name, self.is_done)

    def write(
        self, data: Data, stream: str | None = None, *, progress: WriteProgress = None, exclude_columns: Texts = ()
    ) -> Receipt:
        """Sends one stream from this process. The keywords are as in `Lake.write`."""
        named = self.stream(stream or f"write-{uuid.uuid4().hex}")
        with watcher(progress, stream or "write") as watch:
            receipt = named.write(data, progress=watch, exclude_columns=exclude_columns)
        self.add([receipt])
        return receipt

    def add(self, receipts: Receipt | Iterable[Receipt]) -> None:
        """Makes exactly these attempts count. Those of other open runs on the table are adopted."""
        for receipt in [receipts] if isinstance(receipts, Receipt) else receipts:
            self._receipts[receipt.run_id, receipt.stream] = receipt

    def info(self) -> RunInfo:
        return RunInfo.of(self.connection.call("GetRun", run_id=self.run_id))

    def renew(self) -> None:
        self.connection.call("RenewRun", run_id=self.run_id)

    def commit(self, expected_streams: int | None = None) -> RunInfo:
        """Waits for the outcome. By default, it expects the streams that this object has named or has receipts of."""
        request = self.commit_request(expected_streams)
        result = self.note_committed(self._replayed or RunInfo.of(self.connection.call("CommitRun", **request)))
        self.warn_once(result.warnings)
        return result

    def note_committed(self, committed: RunInfo) -> RunInfo:
        """Sets `result` from the server's answer."""
        warnings = list(dict.fromkeys(self._warnings + committed.warnings))
        # `BeginRun` also calls a run replayed that is still open, and that this caller has gone on to fill.
        self.result = replace(committed, replayed=self.is_done, warnings=warnings)
        self._is_over = True
        return self.result

    def expect(self, streams: int) -> Self:
        """From here on, the run is committed only if exactly this many streams are sealed."""
        self._expected_streams = streams
        return self

    def commit_request(self, expected_streams: int | None = None) -> Json:
        """The protocol's `CommitRunRequest`."""
        selection: Json = {"run_id": self.run_id, "checks": self._checks}
        if expected_streams is None:
            expected_streams = self._expected_streams
        if not self.is_done:
            known = len({(self.run_id, name) for name in self._names} | self._receipts.keys()) or None
            selection["expected_streams"] = known if expected_streams is None else expected_streams
            selection["receipts"] = [asdict(receipt) for receipt in self._receipts.values()]
            selection["sequence"] = self._sequence and {"writer": self._sequence[0], "number": self._sequence[1]}
        return selection

    def abort(self, reason: str = "") -> RunInfo:
        self._is_over = True
        return RunInfo.of(self.connection.call("AbortRun", run_id=self.run_id, reason=reason))

    def abandon(self, why: object) -> None:
        """Aborts the run if it can. The server refuses if it may have landed, and otherwise its lease will end it."""
        self.release_lease()
        try:
            if not self.is_done:
                self.abort(repr(why))
        except errors.LakerunError as error:
            _log.warning("run %s was not aborted: %s", self.run_id, error)

    def finish(self, expected_streams: int | None = None) -> RunInfo:
        """Commits, and aborts after a failure that committing again would not mend."""
        try:
            return self.commit(expected_streams)
        except MENDABLE as error:
            error.add_note(f"The rows are kept. Lake.attach({self.run_id!r}) can commit or abort them.")
            raise
        except errors.LakerunError as error:
            self.abandon(error)
            raise
        finally:
            self.release_lease()

    def keep_lease(self) -> None:
        """Renews the lease from a thread, until `finish` or `abandon`."""
        ended = self._ended = threading.Event()

        def renew() -> None:
            # A saved table may have a shorter lease than the default, so this is never rare.
            while not ended.wait(min(self._lease_seconds / 4, 15)):
                with contextlib.suppress(errors.LakerunError):
                    self.renew()

        threading.Thread(target=renew, name="lakerun lease", daemon=True).start()

    def release_lease(self) -> None:
        """Stops renewing the lease."""
        if self._ended:
            self._ended.set()

    def __enter__(self) -> Self:
        self.keep_lease()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._is_over:
            self.release_lease()
        elif error is None:
            self.finish()
        else:
            self.abandon(error)


def replay_warning(run: Run) -> str:
    """For a connector, whose caller gets no `RunInfo` to find `replayed` in."""
    return f"nothing is written: the idempotency key has replayed the run {run.run_id}"
