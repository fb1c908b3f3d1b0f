"""Finding, describing and altering tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Never

from lakerun.calls import Calls
from lakerun.connection import Table, table_ref
from lakerun.errors import warn
from lakerun.maintenance import Alteration
from lakerun.options import Moment, Texts, as_list, given
from lakerun.results import Commit, TableInfo


class Tables(Calls):
    def tables(self, namespace: str = "", catalog: str = "") -> list[str]:
        """The names of the tables in one namespace or catalog, or in all."""
        return [table["name"] for table in self._pages("ListTables", "tables", namespace=namespace, catalog=catalog)]

    def register_tables(self, catalog: str, *, dry_run: bool = False) -> list[str]:
        """Finds the tables of a `ledger` catalog in its warehouse, after the ledger was lost or has gone back.

        Returns those that the ledger lacked, or had at an earlier version. `dry_run` only lists them.
        """
        return list(self._change("RegisterTables", catalog=catalog, dry_run=dry_run)["tables"])

    def describe(
        self,
        table: Table,
        *,
        measure: bool | None = None,
        version: int | None = None,
        timestamp: Moment | None = None,
        branch: str | None = None,
        time_zone: str | None = None,
        **unlisted: Never,
    ) -> TableInfo:
        """A table's columns, partitioning, properties and location. The other keywords are as in `read`.

        Args:
            measure: Also counts its rows, files and bytes, for which the server lists its files.
        """
        request = given(locals()) | {"table": table_ref(table)}
        return TableInfo(self.connection.call("DescribeTable", **request))

    def history(
        self,
        table: Table,
        *,
        limit: int | None = None,
        include_undone: bool | None = None,
        version: int | None = None,
        branch: str | None = None,
        **unlisted: Never,
    ) -> list[Commit]:
        """A table's commits, newest first.

        Args:
            limit: 100 by default, and 1,000 at most.
            include_undone: Also lists the versions that a restore has taken out of an Iceberg table's history.
            version: Starts from this version, in place of the newest.
            branch: An Iceberg branch or tag.
        """
        request = given(locals()) | {"table": table_ref(table)}
        return list(map(Commit, self.connection.call("GetTableHistory", **request)["commits"]))

    def alter_table(
        self,
        table: Table,
        *clauses: str,
        set_properties: Mapping[str, str] | None = None,
        unset_properties: Texts = (),
        dry_run: bool = False,
    ) -> Alteration:
        """Changes a table's columns, properties, partitioning, order, tags or branches, in one commit.

        It is tried once: a repeat could swap two names back, or drop a column that was added since.

        Args:
            clauses: Each is what follows the name in `ALTER TABLE`, such as `RENAME COLUMN a TO b`.
            set_properties: Set before the clauses, so that those can use a feature which a property turns on.
            unset_properties: The properties to remove.
            dry_run: Checks everything, and changes nothing.
        """
        connection = self.connection if dry_run else replace(self.connection, retry_seconds=0)
        reply = connection.call(
            "AlterTable",
            table=table_ref(table),
            clauses=clauses,
            set_properties=dict(set_properties or {}),
            unset_properties=as_list(unset_properties or ()),
            dry_run=dry_run,
        )
        warn(reply["warnings"])
        return Alteration.of(reply)
