"""Writing rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, Never

import pyarrow as pa

from lakerun.calls import Calls
from lakerun.connection import Json, Table, table_ref
from lakerun.options import DeleteMode, Format, Merge, Mode, RunOptions, RunState, Texts, as_list, given
from lakerun.progress import WriteProgress, watcher
from lakerun.rows import Data
from lakerun.runs import Run, RunInfo, begin_request
from lakerun.transactions import JointCommit, Transaction, commit_runs

Location = str | os.PathLike[str]


class Writing(Calls):
    def write(
        self,
        table: Table,
        data: Data,
        mode: Mode | None = None,
        *,
        progress: WriteProgress = None,
        exclude_columns: Texts = (),
        checks: Texts = (),
        sequence: tuple[str, int] | None = None,
        format: Format | None = None,
        schema: pa.Schema | None = None,
        partition_by: Texts | None = None,
        replace_where: str | None = None,
        merge: Merge | Json | None = None,
        branch: str | None = None,
        idempotency_key: str | None = None,
        pipeline: str | None = None,
        properties: Mapping[str, str] | None = None,
        table_properties: Mapping[str, str] | None = None,
        create_table: bool | None = None,
        schema_evolution: bool | None = None,
        overwrite_schema: bool | None = None,
        strict_schema: bool | None = None,
        time_zone: str | None = None,
        truncate_timestamps: bool | None = None,
        codec: str | None = None,
        row_group_bytes: int | None = None,
        target_file_bytes: int | None = None,
        delta_encodings: bool | None = None,
        coalesce: int | None = None,
        sort_rows: bool | None = None,
        delete_mode: DeleteMode | None = None,
        share_commit: bool | None = None,
        lease_seconds: int | None = None,
        **unlisted: Never,
    ) -> RunInfo:
        """Writes rows as one new version of a table, and creates the table if it is missing.

        Args:
            table: `[catalog.]namespace.table`, a saved table, or a path on the server.
            data: A pandas, Polars or DuckDB frame, Arrow data, a dict of columns, a list of dicts, or an iterable of
                any of these. An iterable is sent as it is read.
            mode: What to do if the table exists. The default is a saved table's own mode, else `error_if_exists`.
                `overwrite_partitions` replaces the partitions that get rows, and `ignore` writes nothing.
            progress: True shows a bar and False shows none. By default, a long write shows one in a terminal or a
                notebook. A function is called with a `Sent` after each batch.
            exclude_columns: Columns of `data` to leave out.
            checks: SQL conditions that must hold, or nothing is published. Each is about a row, as `id > 0` is, or
                queries the views `run` (the new rows) and `current` (the table).
            sequence: `(writer, number)`. The write is skipped if the table has this writer's number, or a later one.
            format: The format of a new table. Iceberg by default.
            schema: The columns of a new table. By default, those of the rows.
            partition_by: Columns, and on Iceberg also `year(c)`, `month(c)`, `day(c)`, `hour(c)`, `bucket(N, c)` and
                `truncate(W, c)`. For an existing table, it must agree with the table.
            replace_where: With `overwrite`: replaces only the rows that meet this SQL condition. Every row that is
                sent must meet it.
            merge: With the mode `merge`: `keys` and the other keywords of `Lake.merge`.
            branch: The Iceberg branch to commit to. A missing branch starts from `main`.
            idempotency_key: A second write to the table with this key returns the first one's result, and adds no row.
            pipeline: A label that is recorded in the commit. `runs` can search by it.
            properties: Recorded in the commit.
            table_properties: Set on the table, if this write creates it.
            create_table: False makes a missing table an error.
            schema_evolution: Adds columns, widens types and allows nulls as the rows need, in the same commit.
            overwrite_schema: With `overwrite`: replaces the columns and the partitioning too.
            strict_schema: Allows no conversion of a type, and no missing column.
            time_zone: The zone of a timestamp that has none and goes into a column that has one. UTC by default.
            truncate_timestamps: Rounds nanoseconds down where the column holds microseconds.
            codec: `zstd`, `snappy`, `gzip`, `lz4`, `brotli` or `uncompressed`, with an optional level: `zstd(3)`.
            row_group_bytes: The encoded size at which a Parquet row group ends.
            target_file_bytes: The size at which a file ends.
            delta_encodings: Uses Parquet's delta encodings, which some versions of Spark cannot read in Iceberg tables.
            coalesce: Packs the new files into at most this many for each partition, before the commit.
            sort_rows: Puts the rows of each file in the table's own sort order or clustering.
            delete_mode: With a merge or `replace_where`: `copy_on_write` rewrites the files that lose rows, and
                `merge_on_read` marks the rows as deleted. By default, the table's properties decide.
            share_commit: With `append`: lets the write land in one version with others that allow it.
            lease_seconds: How long the run stays open after its writer has gone silent. An hour by default.
        """
        options = given(locals(), without=("data", "progress", "exclude_columns"))
        # The bar stays until the commit has ended.
        with watcher(progress, os.fspath(table)) as watch, self.run(**options) as run:
            run.write(data, "all", progress=watch, exclude_columns=exclude_columns)
        return run.result or run.info()

    def merge(
        self,
        table: Table,
        data: Data,
        keys: Texts = (),
        *,
        operation_column: str | None = None,
        order_column: str | None = None,
        ignore_late_rows: bool | None = None,
        unsent_column: str | None = None,
        previous_key_column: str | None = None,
        when_matched: Literal["update", "delete", "ignore"] | None = None,
        when_not_matched: Literal["insert", "ignore"] | None = None,
        when_not_matched_by_source: Literal["ignore", "delete"] | None = None,
        staging_location: str | None = None,
        checks: Texts = (),
        progress: WriteProgress = None,
        exclude_columns: Texts = (),
        run: RunOptions | Json | None = None,
        **unlisted: Never,
    ) -> RunInfo:
        """Updates the rows whose key the table has, and inserts the others, in one version.

        `checks`, `progress` and `exclude_columns` are as in `write`.

        Args:
            keys: The columns that identify a row. By default, an Iceberg table's identifier fields.
            operation_column: A column of `data` that holds `insert`, `update` or `delete`, or their first letters.
            order_column: Of several rows with one key, the one that is greatest here wins. By default, the last wins.
            ignore_late_rows: A row counts only if it is newer in `order_column` than the table's row.
            unsent_column: A column of `data` that lists the columns which the row leaves as they are.
            previous_key_column: A column of `data` with a struct of the row's former key, or null if that is the same.
            when_matched: For a key that the table has. The default is `update`.
            when_not_matched: For a key that the table lacks. The default is `insert`, unless matches are deleted.
            when_not_matched_by_source: For a row of the table whose key is not in `data`. The default is `ignore`.
            staging_location: Where the changes wait for the commit. By default, `_staging` in the table's folder.
            run: Other keywords of `write`, such as `{"idempotency_key": "monday"}`.
        """
        merge = given(locals(), without=("table", "data", "checks", "progress", "exclude_columns", "run"))
        options: Json = dict(run or {})
        options["checks"] = as_list(options.get("checks", ())) + as_list(checks)
        return self.write(
            table, data, "merge", merge=merge, progress=progress, exclude_columns=exclude_columns, **options
        )

    def run(
        self,
        table: Table,
        mode: Mode | None = None,
        *,
        checks: Texts = (),
        sequence: tuple[str, int] | None = None,
        format: Format | None = None,
        schema: pa.Schema | None = None,
        partition_by: Texts | None = None,
        replace_where: str | None = None,
        merge: Merge | Json | None = None,
        branch: str | None = None,
        idempotency_key: str | None = None,
        pipeline: str | None = None,
        properties: Mapping[str, str] | None = None,
        table_properties: Mapping[str, str] | None = None,
        create_table: bool | None = None,
        schema_evolution: bool | None = None,
        overwrite_schema: bool | None = None,
        strict_schema: bool | None = None,
        time_zone: str | None = None,
        truncate_timestamps: bool | None = None,
        codec: str | None = None,
        row_group_bytes: int | None = None,
        target_file_bytes: int | None = None,
        delta_encodings: bool | None = None,
        coalesce: int | None = None,
        sort_rows: bool | None = None,
        delete_mode: DeleteMode | None = None,
        share_commit: bool | None = None,
        lease_seconds: int | None = None,
        **unlisted: Never,
    ) -> Run:
        """Begins a run: a write that takes many streams, from any number of machines, and commits them as one version.

        Use it in a `with` block, which commits at its end, or aborts on an exception. The keywords are as in `write`.
        """
        return Run.begin(self.connection, **given(locals()))

    def attach(self, run_id: str, *, checks: Texts = (), sequence: tuple[str, int] | None = None) -> Run:
        """A run that was begun elsewhere. `checks` and `sequence` are as in `write`, and count if this one commits."""
        return Run(self.connection, run_id, checks=checks, sequence=sequence)

    def transaction(self, *, checks: Texts = (), allow_partial: bool = False, dry_run: bool = False) -> Transaction:
        """Writes to several tables that commit together at the end of a `with` block, or abort on an exception.

        The keywords are as in `commit_runs`. A dry run ends by aborting its runs.
        """
        return Transaction(self.connection, checks=checks, allow_partial=allow_partial, dry_run=dry_run)

    def commit_runs(
        self, runs: Iterable[Run | str], *, checks: Texts = (), allow_partial: bool = False, dry_run: bool = False
    ) -> JointCommit:
        """Publishes runs on several tables, all or none.

        Args:
            runs: Each is a `Run` or its id.
            checks: They count as the first run's. Every check also sees the Nth run as `run_N` and `current_N`, and
                each table by name as it will be.
            allow_partial: Takes tables that cannot commit at once. If only some land, `PartialCommit` is raised.
            dry_run: Only runs the checks, and leaves the runs open.
        """
        listed = [runs] if isinstance(runs, str | Run) else runs
        attached = [run if isinstance(run, Run) else self.attach(run) for run in listed]
        return commit_runs(self.connection, attached, checks=checks, allow_partial=allow_partial, dry_run=dry_run)

    def import_files(
        self,
        table: Table,
        sources: Location | Iterable[Location],
        mode: Mode | None = None,
        *,
        format: Format | None = None,
        schema: pa.Schema | None = None,
        partition_by: Texts | None = None,
        replace_where: str | None = None,
        merge: Merge | Json | None = None,
        branch: str | None = None,
        idempotency_key: str | None = None,
        pipeline: str | None = None,
        properties: Mapping[str, str] | None = None,
        table_properties: Mapping[str, str] | None = None,
        create_table: bool | None = None,
        schema_evolution: bool | None = None,
        overwrite_schema: bool | None = None,
        strict_schema: bool | None = None,
        time_zone: str | None = None,
        truncate_timestamps: bool | None = None,
        codec: str | None = None,
        row_group_bytes: int | None = None,
        target_file_bytes: int | None = None,
        delta_encodings: bool | None = None,
        coalesce: int | None = None,
        sort_rows: bool | None = None,
        delete_mode: DeleteMode | None = None,
        share_commit: bool | None = None,
        lease_seconds: int | None = None,
        **unlisted: Never,
    ) -> RunInfo:
        """Adds Parquet files to a table where they are, without copying them. The keywords are as in `write`.

        Args:
            sources: Files or folders, each a URI or an absolute path that the server can read. Folders such as
                `region=north` give partition values.
        """
        run = begin_request(**given(locals(), without=("sources",)))
        locations = [sources] if isinstance(sources, str | os.PathLike) else sources
        result = RunInfo.of(self._change("ImportFiles", run=run, sources=[os.fspath(it) for it in locations]))
        # A key that was made here can only have replayed this very call.
        return result if idempotency_key else replace(result, replayed=False)

    def runs(
        self,
        table: Table | None = None,
        *,
        state: RunState | None = None,
        pipeline: str | None = None,
        page_size: int | None = None,
        **unlisted: Never,
    ) -> Iterator[RunInfo]:
        """The runs of one table or of all, newest first.

        Args:
            state: Only runs in this state.
            pipeline: Only runs with this label.
            page_size: How many to fetch in each call. 100 by default, and 1,000 at most.
        """
        request = given(locals()) | {"table": table and table_ref(table)}
        for run in self._pages("ListRuns", "runs", **request):
            yield RunInfo.of(run)
