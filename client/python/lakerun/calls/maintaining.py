"""Keeping tables healthy."""

import uuid
from dataclasses import replace
from typing import Never

from lakerun import maintenance
from lakerun.calls import Calls
from lakerun.connection import Json, Table, table_ref
from lakerun.maintenance import Health, PolicyStatus, Progress, Report
from lakerun.options import DeleteMode, Duration, Moment, Texts, given


class Maintaining(Calls):
    def health(self, table: Table, *, branch: str | None = None, **unlisted: Never) -> Health:
        """Counts the files of `main` or of an Iceberg `branch` by size, and says whether they need compacting."""
        request = given(locals()) | {"table": table_ref(table)}
        return Health.of(self.connection.call("GetTableHealth", **request))

    def compact(
        self,
        table: Table,
        *,
        sort_by: Texts = (),
        z_order_by: Texts | None = None,
        filter: str | None = None,
        time_zone: str | None = None,
        target_file_bytes: int | None = None,
        branch: str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
        **unlisted: Never,
    ) -> Report:
        """Packs small files into larger ones, and folds deletes into their files. No row changes.

        Args:
            sort_by: Columns, each with an optional `asc` or `desc`. With any, files of every size are rewritten.
            z_order_by: In place of `sort_by`: columns that weigh the same in the order.
            filter: A SQL condition. Only files that may hold a row that meets it are packed.
            time_zone: The zone of times in `filter`. UTC by default.
            target_file_bytes: The size to aim for. By default, the table's own.
            branch: An Iceberg branch.
            dry_run: Changes nothing, and reports what would change.
            progress: Called with each report that comes before the last.
        """
        return self._operate("CompactTable", given(locals()))

    def rewrite_manifests(
        self,
        table: Table,
        *,
        branch: str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
        **unlisted: Never,
    ) -> Report:
        """Regroups an Iceberg table's manifests by partition. The keywords are as in `compact`."""
        return self._operate("RewriteManifests", given(locals()))

    def delete_rows(
        self,
        table: Table,
        filter: str,
        *,
        idempotency_key: str | None = None,
        delete_mode: DeleteMode | None = None,
        time_zone: str | None = None,
        branch: str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
        **unlisted: Never,
    ) -> Report:
        """Deletes the rows that meet a condition. The other keywords are as in `compact`.

        Args:
            filter: A SQL condition. `true` deletes every row.
            idempotency_key: A second call with this key returns the first one's report, and deletes nothing more.
            delete_mode: Whether files are rewritten, or rows marked as deleted. By default, the table decides.
        """
        # With a key, a call whose answer was lost spares the rows that have arrived since.
        request = given(locals()) | {"idempotency_key": idempotency_key or uuid.uuid4().hex}
        report = self._operate("DeleteRows", request)
        # A key that was made here can only have replayed this very call.
        return report if idempotency_key else replace(report, replayed=False)

    def expire_versions(
        self,
        table: Table,
        retain: Duration,
        *,
        confirm: bool = False,
        keep_versions: int | None = None,
        expire_tags: bool | None = None,
        dry_run: bool = False,
        progress: Progress = None,
        **unlisted: Never,
    ) -> Report:
        """Forgets old versions, and deletes the files that only they need. The other keywords are as in `compact`.

        Args:
            retain: Every version that has been the newest within this time is kept.
            confirm: Must be true, except in a dry run.
            keep_versions: So many of the newest versions are kept whatever their age. One by default.
            expire_tags: First removes the Iceberg tags that are older than their `max-ref-age-ms`, or the table's.
        """
        request = given(locals(), without=("retain",)) | {"retain_seconds": maintenance.seconds(retain)}
        return self._operate("ExpireVersions", request)

    def remove_orphans(
        self,
        table: Table,
        retain: Duration,
        *,
        confirm: bool = False,
        no_other_writers: bool = False,
        dry_run: bool = False,
        progress: Progress = None,
        **unlisted: Never,
    ) -> Report:
        """Deletes the files in a table's folder that no version or run names. The other keywords are as in `compact`.

        Args:
            retain: Younger files are kept. At least a day, unless `no_other_writers` is true.
            confirm: Must be true, except in a dry run.
            no_other_writers: Your word that only this service writes to the table.
        """
        request = given(locals(), without=("retain",)) | {"retain_seconds": maintenance.seconds(retain)}
        return self._operate("RemoveOrphans", request)

    def restore(
        self,
        table: Table,
        version: int | None = None,
        *,
        timestamp: Moment | None = None,
        time_zone: str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
        **unlisted: Never,
    ) -> Report:
        """Gives a table the rows and columns of an earlier version. The other keywords are as in `compact`.

        It is tried once: a repeat could undo what was written since.

        Args:
            version: An Iceberg snapshot id or a Delta version.
            timestamp: In place of `version`: the one that was the newest at this time.
            time_zone: The zone of `timestamp`, if it has none. By default, the server's.
        """
        return self._operate("RestoreTable", given(locals()), repeatable=False)

    def fast_forward(
        self, table: Table, branch: str, *, dry_run: bool = False, progress: Progress = None, **unlisted: Never
    ) -> Report:
        """Moves an Iceberg table's `main` to a branch that has grown from it. The keywords are as in `compact`.

        It is tried once: a repeat could publish later commits.
        """
        return self._operate("FastForward", given(locals()), repeatable=False)

    def set_policy(
        self,
        table: Table,
        *,
        compact: bool | None = None,
        target_file_bytes: int | None = None,
        sort_by: Texts | None = None,
        min_files: int | None = None,
        retain: Duration | None = None,
        keep_versions: int | None = None,
        override_table_retention: bool | None = None,
        interval: Duration | None = None,
        retain_seconds: int | None = None,
        interval_seconds: int | None = None,
        **unlisted: Never,
    ) -> PolicyStatus:
        """Has the server compact a table and expire its versions in the background. It replaces any earlier policy.

        Args:
            compact: False turns compaction off.
            target_file_bytes: The size to aim for. By default, the table's own.
            sort_by: Orders the rows of the files that are packed anyway.
            min_files: A partition is compacted once it has so many small files. 8 by default.
            retain: Versions that were replaced longer ago than this expire. By default, none do.
            keep_versions: So many of the newest versions are kept whatever their age. One by default.
            override_table_retention: Goes by `retain` even where the table's own properties ask for longer.
            interval: The pause between two rounds. Five minutes by default.
            retain_seconds: Another way to give `retain`.
            interval_seconds: Another way to give `interval`.
        """
        policy = maintenance.policy(given(locals(), without=("table",)))
        return PolicyStatus(self._change("SetTablePolicy", table=table_ref(table), policy=policy))

    def remove_policy(self, table: Table) -> PolicyStatus:
        """Removes the table's own policy. One that comes from a pipe stays."""
        return PolicyStatus(self._change("SetTablePolicy", table=table_ref(table)))

    def _operate(self, action: str, request: Json, *, repeatable: bool = True) -> Report:
        progress = request.pop("progress", None)
        request["table"] = table_ref(request["table"])
        return maintenance.operate(self.connection, action, request, progress, repeatable=repeatable)
