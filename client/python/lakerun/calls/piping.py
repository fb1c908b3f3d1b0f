"""Pipes: inputs that never end, which the server cuts into commits."""

from collections.abc import Mapping
from typing import Literal, Never

from lakerun.calls import Calls
from lakerun.connection import Json
from lakerun.errors import warn
from lakerun.maintenance import policy
from lakerun.options import KEEP, DeleteMode, Format, PolicyOptions, Texts, as_list, given
from lakerun.pipes import Producer
from lakerun.results import PipeStatus, Verification, VerifiedTable


def _with_policy(options: Json) -> Json:
    maintenance = options.get("maintenance")
    return options if maintenance is None else options | {"maintenance": policy(maintenance)}


class Piping(Calls):
    def create_pipe(
        self,
        name: str,
        mapping: str,
        *,
        source: str | None = None,
        mode: Literal["append_only", "merge"] | None = None,
        excluded_tables: str | None = None,
        upload_policy: str | None = None,
        commit_together: bool | None = None,
        partial_records: bool | None = None,
        order_column: str | None = None,
        operation_column: str | None = None,
        time_column: str | None = None,
        schema_changes: Literal["process", "ignore", "halt"] | None = None,
        drop_tables: bool | None = None,
        dead_letter_table: str | None = None,
        create_tables: bool | None = None,
        format: Format | None = None,
        table_properties: Mapping[str, str] | None = None,
        maintenance: PolicyOptions | Json | None = None,
        time_zone: str | None = None,
        truncate_timestamps: bool | None = None,
        staging_location: str | None = None,
        delete_mode: DeleteMode | None = None,
        **unlisted: Never,
    ) -> PipeStatus:
        """Defines a pipe. Repeating the call with the same definition is harmless.

        Args:
            mapping: Which source table goes to which table, such as `src.emp,db.emp KeyColumns(id); src.%,db.%`.
            source: A `[sources.NAME]` of the server's configuration. The server then reads the events itself, from
                PostgreSQL or Kafka, and the pipe takes no producer.
            mode: With `append_only`, the default, every event becomes a row. With `merge`, events change rows by key.
            excluded_tables: Source tables to leave out, such as `src.tmp%; src.audit`.
            upload_policy: When to commit. The default is `eventcount:100000,interval:60s`.
            commit_together: Publishes the rows of all its tables in one commit. They must be in one catalog that can.
            partial_records: In a merge, a column that an event lacks keeps its value. Otherwise it becomes null.
            order_column: In a merge, an insert or update counts only if it is newer here than the table's row.
            operation_column: A column that gets each event's operation.
            time_column: A column that gets each event's time.
            schema_changes: What to do when the source changes its columns. The default is `process`.
            drop_tables: Lets the source drop a table. Otherwise that halts the pipe.
            dead_letter_table: A table that takes bad events. Without one, a bad event halts the pipe.
            create_tables: False makes a missing table an error.
            format: The format of new tables. Iceberg by default.
            table_properties: Set on new tables.
            maintenance: The keywords of `set_policy`, for each table that has no policy of its own.
            time_zone: The zone of a timestamp that has none and goes into a column that has one. UTC by default.
            truncate_timestamps: Rounds nanoseconds down where the column holds microseconds.
            staging_location: Where a merge's changes wait for the commit. By default, `_staging` in the table's folder.
            delete_mode: Whether files are rewritten, or rows marked as deleted. By default, the table decides.
        """
        return PipeStatus(self._change("CreatePipe", **_with_policy(given(locals()))))

    def update_pipe(
        self,
        name: str,
        *,
        mapping: str = KEEP,
        source: str | None = KEEP,
        mode: Literal["append_only", "merge"] | None = KEEP,
        excluded_tables: str | None = KEEP,
        upload_policy: str | None = KEEP,
        commit_together: bool | None = KEEP,
        partial_records: bool | None = KEEP,
        order_column: str | None = KEEP,
        operation_column: str | None = KEEP,
        time_column: str | None = KEEP,
        schema_changes: Literal["process", "ignore", "halt"] | None = KEEP,
        drop_tables: bool | None = KEEP,
        dead_letter_table: str | None = KEEP,
        create_tables: bool | None = KEEP,
        format: Format | None = KEEP,
        table_properties: Mapping[str, str] | None = KEEP,
        maintenance: PolicyOptions | Json | None = KEEP,
        time_zone: str | None = KEEP,
        truncate_timestamps: bool | None = KEEP,
        staging_location: str | None = KEEP,
        delete_mode: DeleteMode | None = KEEP,
        **unlisted: Never,
    ) -> PipeStatus:
        """Changes the options that are given, and keeps the others. The keywords are as in `create_pipe`.

        None sets an option back to its default.
        """
        changes = _with_policy(given(locals(), unset=KEEP))
        return PipeStatus(self._change("UpdatePipe", **self.pipe_status(name)["pipe"] | changes))

    def delete_pipe(self, name: str) -> None:
        """Stops and forgets a pipe, and drops its replication slot if it has one. Its tables stay."""
        if self.connection.call("DeletePipe", name=name).get("slot_remains"):
            warn([f"PostgreSQL could not be reached, and still keeps WAL for the pipe {name}: see the server's log"])

    def pipes(self) -> list[PipeStatus]:
        """All pipes, without their producers."""
        return list(map(PipeStatus, self.connection.call("ListPipes")["pipes"]))

    def pipe_status(self, name: str) -> PipeStatus:
        """A pipe with each producer's position, and each table's position, lag and last error."""
        return PipeStatus(self.connection.call("GetPipe", name=name))

    def quiesce_pipe(self, name: str) -> PipeStatus:
        """Commits what the pipe has received, and ends its connections."""
        return PipeStatus(self.connection.call("QuiescePipe", name=name))

    def stop_pipe(self, name: str) -> PipeStatus:
        """Discards what the pipe has not committed, and ends its connections."""
        return PipeStatus(self.connection.call("StopPipe", name=name))

    def resume_pipe(self, name: str, *, skip: bool = False) -> PipeStatus:
        """Goes on after a quiesce, a stop or a halt. `skip` gives up the event at which the pipe has halted."""
        return PipeStatus(self.connection.call("ResumePipe", name=name, skip=skip))

    def sync_pipe(self, name: str) -> PipeStatus:
        """Waits until all that the pipe's source has now is committed. It does not wait for a halted table."""
        return PipeStatus(self.connection.call("SyncPipe", name=name))

    def recopy_pipe(self, name: str, tables: Texts = ()) -> PipeStatus:
        """Has tables copied again from PostgreSQL. It does not wait for the copy: `sync_pipe` does.

        Args:
            tables: By their names in the lake, or as `schema.table`. With none, all are copied, and a halt ends.
        """
        return PipeStatus(self.connection.call("RecopyPipe", name=name, tables=as_list(tables)))

    def verify_pipe(self, name: str, tables: Texts = ()) -> Verification:
        """Compares the tables' counts and checksums with PostgreSQL's, at one moment.

        Args:
            tables: By their names in the lake, or as `schema.table`. All by default.
        """
        reply = self.connection.call("VerifyPipe", name=name, tables=as_list(tables))
        return Verification(reply["equal"], list(map(VerifiedTable, reply["tables"])))

    def producer(self, pipe: str, name: str) -> Producer:
        """Connects to a pipe to send it events. Any other connection of this name is ended."""
        return Producer(self.connection, pipe, name)
