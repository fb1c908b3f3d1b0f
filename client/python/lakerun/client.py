"""The entry point. Keyword options are the protocol's own fields."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from lakerun import maintenance, reads
from lakerun.connection import Connection, Json, Table, table_ref
from lakerun.credentials import SecretFile
from lakerun.errors import warn
from lakerun.maintenance import Alteration, Duration, Health, Progress, Report
from lakerun.pipes import Producer
from lakerun.rows import Data
from lakerun.runs import Run, RunInfo, as_list, begin_request
from lakerun.transactions import JointCommit, Transaction, commit_runs

Location = str | os.PathLike[str]
File = Location | None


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
    """Makes no call. What is not given comes from the `LAKERUN_*` variables that the command line reads."""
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


def _pipe_options(options: Json) -> Json:
    policy = options.get("maintenance")
    return options if policy is None else options | {"maintenance": maintenance.policy(policy)}


@dataclass(frozen=True)
class Lake:
    """A server. It holds no socket, so it is safe to share between threads and to pickle.

    A table is `[catalog.]namespace.table`, a saved table, or a path on the server: anything with a `/` in it.
    """

    connection: Connection

    def run(self, table: Table, mode: str | None = None, **options: Any) -> Run:
        """Begins a run. The options are `BeginRun`'s, with `format`, `checks` and `sequence=(writer, number)`."""
        return Run.begin(self.connection, table, mode=mode, **options)

    def attach(self, run_id: str, *, checks: Sequence[str] = (), sequence: tuple[str, int] | None = None) -> Run:
        """A run that was begun elsewhere."""
        return Run(self.connection, run_id, checks=checks, sequence=sequence)

    def write(self, table: Table, data: Data, mode: str | None = None, **options: Any) -> RunInfo:
        """One run of one stream."""
        with self.run(table, mode, **options) as run:
            run.write(data, "all")
        return run.result or run.info()

    def merge(
        self, table: Table, data: Data, keys: Sequence[str] = (), *, run: Mapping[str, Any] | None = None, **merge: Any
    ) -> RunInfo:
        """Upserts by key. The keywords are those of `merge`, and `run` has the options of the run itself."""
        return self.write(
            table,
            data,
            "merge",
            merge={"keys": as_list(keys), **merge},
            **(run or {}),
        )

    def transaction(
        self, *, checks: Sequence[str] = (), allow_partial: bool = False, dry_run: bool = False
    ) -> Transaction:
        """Writes to several tables that commit together at the end of a `with` block, or abort on an exception.

        The keywords are those of `commit_runs`. A dry run ends by aborting its runs.
        """
        return Transaction(self.connection, checks=checks, allow_partial=allow_partial, dry_run=dry_run)

    def commit_runs(
        self,
        runs: Iterable[Run | str],
        *,
        checks: Sequence[str] = (),
        allow_partial: bool = False,
        dry_run: bool = False,
    ) -> JointCommit:
        """Publishes runs on several tables, all or none. Each is a `Run` or its id.

        `checks` count as the first run's. Every check also sees the Nth run as `run_N` and `current_N`, and each table
        by name as it will be. `dry_run` only checks, and leaves the runs open.

        `allow_partial` takes tables that cannot commit at once. It raises `PartialCommit` if only some land.
        """
        given = [runs] if isinstance(runs, str | Run) else runs
        attached = [run if isinstance(run, Run) else self.attach(run) for run in given]
        return commit_runs(self.connection, attached, checks=checks, allow_partial=allow_partial, dry_run=dry_run)

    def import_files(
        self, table: Table, sources: Location | Iterable[Location], mode: str | None = None, **options: Any
    ) -> RunInfo:
        """Adds Parquet files, or folders of them, where they are. The options are `BeginRun`'s, with `format`."""
        locations = [sources] if isinstance(sources, str | os.PathLike) else sources
        run = begin_request(table, mode=mode, **options)
        result = RunInfo.of(self._change("ImportFiles", run=run, sources=[os.fspath(it) for it in locations]))
        # A key that was made here can only have replayed this very call.
        return result if options.get("idempotency_key") else replace(result, replayed=False)

    def runs(self, table: Table | None = None, **filters: Any) -> Iterator[RunInfo]:
        """Newest first, by `state` or `pipeline`."""
        for run in self._pages("ListRuns", "runs", table=table and table_ref(table), **filters):
            yield RunInfo.of(run)

    def plan(self, table: Table, *, splits: int = 1, format: str | None = None, **options: Any) -> reads.ReadPlan:
        """Plans a read, by `columns`, `filter`, and `version`, `timestamp` or `branch`.

        With `after_version` or `after_timestamp` it reads the changes since then, and `keys` pairs them into updates.
        """
        return reads.plan(self.connection, {"table": table_ref(table, format), "splits": splits, **options})

    def read(self, table: Table, *, splits: int = 4, **options: Any) -> pa.Table:
        """Fetches the splits of a `plan` side by side."""
        return self.plan(table, splits=splits, **options).to_table()

    def sql(
        self,
        sql: str,
        inputs: Mapping[str, Data] | None = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> pa.Table:
        """Runs one statement, in which each of `inputs` is a view and `$name` is a parameter.

        With an `idempotency_key`, a statement that writes rows takes effect once, however often it is sent.
        """
        bound = {name: reads.parameter(value) for name, value in (parameters or {}).items()}
        return reads.sql(self.connection, {"sql": sql, "parameters": bound, **options}, inputs or {})

    def tables(self, namespace: str = "", catalog: str = "") -> list[str]:
        return [table["name"] for table in self._pages("ListTables", "tables", namespace=namespace, catalog=catalog)]

    def register_tables(self, catalog: str, *, dry_run: bool = False) -> list[str]:
        """Finds the tables of a `ledger` catalog in its warehouse, after the ledger was lost or has gone back.

        Returns those that the ledger lacked, or had at an earlier version. `dry_run` only lists them.
        """
        return list(self._change("RegisterTables", catalog=catalog, dry_run=dry_run)["tables"])

    def describe(self, table: Table, **version: Any) -> Json:
        return self.connection.call("DescribeTable", table=table_ref(table), **version)

    def history(self, table: Table, **options: Any) -> list[Json]:
        """Commits, newest first."""
        return list(self.connection.call("GetTableHistory", table=table_ref(table), **options)["commits"])

    def alter_table(
        self,
        table: Table,
        *clauses: str,
        set_properties: Mapping[str, str] | None = None,
        unset_properties: Sequence[str] = (),
        dry_run: bool = False,
    ) -> Alteration:
        """Applies clauses of `ALTER TABLE`, such as `RENAME COLUMN a TO b`, in one commit.

        It is tried once: a repeat could swap two names back, or drop a column that was added since.
        """
        connection = self.connection if dry_run else replace(self.connection, retry_seconds=0)
        reply = connection.call(
            "AlterTable",
            table=table_ref(table),
            clauses=clauses,
            set_properties=dict(set_properties or {}),
            unset_properties=maintenance.columns(unset_properties or ()),
            dry_run=dry_run,
        )
        warn(reply["warnings"])
        return Alteration.of(reply)

    def health(self, table: Table, **options: Any) -> Health:
        """Counts the files by size, of `main` or a `branch`, and says whether they need compacting."""
        return Health.of(self.connection.call("GetTableHealth", table=table_ref(table), **options))

    def compact(
        self,
        table: Table,
        *,
        sort_by: Sequence[str] = (),
        z_order_by: Sequence[str] = (),
        progress: Progress = None,
        **options: Any,
    ) -> Report:
        """Packs small files and folds in deletes, by `filter`, `target_file_bytes` and `branch`.

        Like each operation below, it takes `dry_run`, and calls `progress` with reports that are not yet done.
        """
        if z_order_by:
            options["z_order_by"] = maintenance.columns(z_order_by)
        return self._operate("CompactTable", table, progress, sort_by=maintenance.columns(sort_by), **options)

    def rewrite_manifests(self, table: Table, *, progress: Progress = None, **options: Any) -> Report:
        """Regroups the manifests of an Iceberg table, or of a `branch`, by partition. No data file changes."""
        return self._operate("RewriteManifests", table, progress, **options)

    def delete_rows(self, table: Table, filter: str, *, progress: Progress = None, **options: Any) -> Report:
        """Deletes the rows that meet a SQL condition."""
        # With a key, a call whose answer was lost spares the rows that have arrived since.
        key = options.pop("idempotency_key", None)
        options["idempotency_key"] = key or uuid.uuid4().hex
        report = self._operate("DeleteRows", table, progress, filter=filter, **options)
        # A key that was made here can only have replayed this very call.
        return report if key else replace(report, replayed=False)

    def expire_versions(self, table: Table, retain: Duration, *, progress: Progress = None, **options: Any) -> Report:
        """Forgets the versions that were replaced before `retain`, and deletes their files. Needs `confirm=True`."""
        return self._operate("ExpireVersions", table, progress, retain_seconds=maintenance.seconds(retain), **options)

    def remove_orphans(self, table: Table, retain: Duration, *, progress: Progress = None, **options: Any) -> Report:
        """Deletes the files older than `retain` that no version or run names. Needs `confirm=True`."""
        return self._operate("RemoveOrphans", table, progress, retain_seconds=maintenance.seconds(retain), **options)

    def restore(self, table: Table, version: int | None = None, *, progress: Progress = None, **options: Any) -> Report:
        """Goes back to a version or a `timestamp`. It is tried once: a repeat could undo what was written since."""
        return self._operate("RestoreTable", table, progress, repeatable=False, version=version, **options)

    def fast_forward(self, table: Table, branch: str, *, progress: Progress = None, **options: Any) -> Report:
        """Moves an Iceberg table's `main` to a branch. It is tried once: a repeat could publish later commits."""
        return self._operate("FastForward", table, progress, repeatable=False, branch=branch, **options)

    def set_policy(self, table: Table, **policy: Any) -> Json:
        """Replaces the table's policy. The keywords are those of `Policy`, with durations `retain` and `interval`."""
        return self._change("SetTablePolicy", table=table_ref(table), policy=maintenance.policy(policy))

    def remove_policy(self, table: Table) -> Json:
        return self._change("SetTablePolicy", table=table_ref(table))

    def create_pipe(self, name: str, mapping: str, *, commit_together: bool = False, **options: Any) -> Json:
        """`commit_together` publishes its tables in one commit. `maintenance` is a dict of `set_policy`'s keywords."""
        if commit_together:
            options["commit_together"] = True
        return self._change("CreatePipe", name=name, mapping=mapping, **_pipe_options(options))

    def update_pipe(self, name: str, *, commit_together: bool | None = None, **changes: Any) -> Json:
        """Changes the options that are given, and keeps the others."""
        if commit_together is not None:
            changes["commit_together"] = commit_together
        return self._change("UpdatePipe", **self.pipe_status(name)["pipe"] | _pipe_options(changes))

    def delete_pipe(self, name: str) -> None:
        self.connection.call("DeletePipe", name=name)

    def pipes(self) -> list[Json]:
        return list(self.connection.call("ListPipes")["pipes"])

    def pipe_status(self, name: str) -> Json:
        return self.connection.call("GetPipe", name=name)

    def quiesce_pipe(self, name: str) -> Json:
        return self.connection.call("QuiescePipe", name=name)

    def stop_pipe(self, name: str) -> Json:
        return self.connection.call("StopPipe", name=name)

    def resume_pipe(self, name: str, *, skip: bool = False) -> Json:
        return self.connection.call("ResumePipe", name=name, skip=skip)

    def producer(self, pipe: str, name: str) -> Producer:
        """Connects to a pipe, and fences any other connection of this name."""
        return Producer(self.connection, pipe, name)

    def _change(self, action: str, /, **request: Any) -> Json:
        reply = self.connection.call(action, **request)
        warn(reply.get("warnings", ()))
        return reply

    def _operate(
        self, action: str, table: Table, progress: Progress, /, *, repeatable: bool = True, **request: Any
    ) -> Report:
        request["table"] = table_ref(table)
        return maintenance.operate(self.connection, action, request, progress, repeatable=repeatable)

    def _pages(self, action: str, key: str, **request: Any) -> Iterator[Json]:
        page = self.connection.call(action, **request)
        yield from page[key]
        while page["next_page_token"]:
            page = self.connection.call(action, **request, page_token=page["next_page_token"])
            yield from page[key]
