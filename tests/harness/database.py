"""A database of a test's own, and its mirror as PyIceberg and deltalake read it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psycopg2
import pyarrow as pa
from deltalake import DeltaTable
from psycopg2.extensions import quote_ident
from pyiceberg.catalog import load_catalog

from harness import readers, wait_until
from harness.replica import HTTP, Replica
from testbed.postgres import Postgres

# `ledger` is Iceberg in a catalog of that type. The others are tables in the default warehouse.
LAKES = ("iceberg", "delta", "ledger")
STRINGS = (pa.string(), pa.large_string(), pa.string_view())
# How a mirror has PostgreSQL print what it keeps as text.
PRINTING = "-c TimeZone=UTC -c IntervalStyle=iso_8601 -c DateStyle=ISO -c bytea_output=hex -c extra_float_digits=3"


def _selected(name: str, mirrored: pa.DataType | None) -> str:
    """What to select for a column, so that psycopg2 gives the value that its mirror's type should hold."""
    if mirrored in STRINGS:
        return f"CASE WHEN num_nulls({name}) = 0 THEN format('%s', {name}) END"
    if isinstance(mirrored, pa.ListType | pa.LargeListType) and mirrored.value_type in STRINGS:
        return f"{name}::text[]"
    if mirrored == pa.float32():
        return f"{name}::float8"
    return name


def _plain(value):
    if isinstance(value, list):
        return [_plain(element) for element in value]
    return bytes(value) if isinstance(value, memoryview) else value


class Database:
    """A new database, owned by the server's ordinary role. Each call connects anew, so the server may restart."""

    def __init__(self, postgres: Postgres):
        self.postgres = postgres
        self.name = postgres.create_database()
        self.url = postgres.url(self.name)

    @contextlib.contextmanager
    def session(self, role: str = Postgres.user) -> Iterator[psycopg2.extensions.cursor]:
        """Each statement commits, unless a `BEGIN` came first."""
        url = self.postgres.url(self.name, role)
        with contextlib.closing(psycopg2.connect(url, options=PRINTING, client_encoding="UTF8")) as connection:
            connection.autocommit = True
            yield connection.cursor()

    def sql(self, *transactions: str, role: str = Postgres.user) -> list[tuple]:
        """Returns the rows of the last statement. The role `postgres` is a superuser."""
        with self.session(role) as cursor:
            for transaction in transactions:
                cursor.execute(transaction)
            return cursor.fetchall() if cursor.description else []

    def value(self, query: str):
        return self.sql(query)[0][0]

    def slots(self) -> list[str]:
        return [
            name for (name,) in self.sql(f"SELECT slot_name FROM pg_replication_slots WHERE database = '{self.name}'")
        ]

    def drop_slots(self) -> None:
        """Ends the connections that hold them."""
        own = f"FROM pg_replication_slots WHERE database = '{self.name}'"

        def are_dropped():
            with contextlib.suppress(psycopg2.errors.ObjectInUse, psycopg2.errors.UndefinedObject):
                ending = f"SELECT pg_terminate_backend(active_pid) {own} AND active"
                self.sql(ending, f"SELECT pg_drop_replication_slot(slot_name) {own}", role="postgres")
            return not self.slots()

        wait_until(are_dropped, "the slots to be dropped")

    def rows(self, table: str, like: pa.Schema) -> list[dict]:
        """The rows of a table, without those of its heirs, and without generated columns. `table` is as in SQL."""
        with self.session("postgres") as cursor:
            cursor.execute(
                """SELECT attname, relkind = 'p' FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                ORDER BY attnum""",
                [table],
            )
            names, is_partitioned = zip(*cursor.fetchall(), strict=True)
            types = dict(zip(like.names, like.types, strict=True))
            selected = ", ".join(_selected(quote_ident(name, cursor), types.get(name)) for name in names)
            cursor.execute(f"SELECT {selected} FROM {'' if is_partitioned[0] else 'ONLY'} {table}")
            return [dict(zip(names, map(_plain, row), strict=True)) for row in cursor]

    def tables(self) -> list[str]:
        """Those of the schema `public`, without partitions."""
        query = """SELECT relname FROM pg_class
            WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition ORDER BY 1"""
        return [name for (name,) in self.sql(query)]

    def assert_equals(self, table: str, mirrored: pa.Table) -> None:
        """The same columns and the same rows. `table` is as in SQL."""
        readers.assert_same_rows(mirrored, self.rows(table, mirrored.schema))

    def drop(self) -> None:
        self.drop_slots()
        self.postgres.sql(f"DROP DATABASE {self.name} WITH (FORCE)")


class Mirror:
    """A server whose pipe `shop` mirrors the schema `public` of its source `db` into the namespace `shop`.

    `source` and `settings` are added to the configuration. Nothing runs before `start`.
    """

    name = "shop"

    def __init__(
        self, root: Path, database: Database, lake: str, source: dict | None = None, settings: dict | None = None
    ):
        self.database = database
        self.lake = lake
        self.fmt = "delta" if lake == "delta" else "iceberg"
        self.namespace = "main.shop" if lake == "ledger" else "shop"
        self.settings = HTTP | {
            "catalogs": {"main": {"type": "ledger", "warehouse": root.resolve() / "main"}},
            "sources": {"db": {"type": "postgres", "url": database.url} | (source or {})},
        }
        self.settings |= settings or {}
        self.server = Replica(root, self.settings)
        self.definition = {
            "name": self.name,
            "source": "db",
            "mapping": f"public.%,{self.namespace}.%",
            "format": self.fmt,
            "upload_policy": "eventcount:1000000,interval:1h",
        }

    def start(self, **options) -> "Mirror":
        """Creates the pipe. Unless `options` has an upload policy, only a `sync` or a copy leads to a commit."""
        self.server.start()
        self.server.client.timeout = 90
        self.definition |= options
        self.server.client.call("CreatePipe", **self.definition)
        return self

    def call(self, action: str, **body) -> dict:
        return self.server.client.call(action, name=self.name, **body)

    def sync(self) -> dict[str, dict]:
        """Waits until all that the database has now is committed. Returns each table's status, by its last name."""
        return self._tables(self.call("SyncPipe"))

    def tables(self) -> dict[str, dict]:
        return self._tables(self.call("GetPipe"))

    def _tables(self, status: dict) -> dict[str, dict]:
        tables = (table for producer in status["producers"] for table in producer["tables"])
        return {table["name"].removeprefix(f"{self.namespace}."): table for table in tables}

    def location(self, table: str) -> Path:
        """Of a table that is in no catalog."""
        return self.server.warehouse / "shop" / table

    def iceberg_table(self, table: str):
        if self.lake == "iceberg":
            return readers.iceberg_table(self.location(table))
        return load_catalog("main", uri=f"{self.server.http_url}/iceberg", warehouse="main").load_table(("shop", table))

    def read(self, table: str) -> pa.Table:
        if self.fmt == "delta":
            return readers.read_delta(self.location(table))
        return self.iceberg_table(table).scan().to_arrow()

    def history(self, table: str) -> list[pa.Table]:
        """The rows of every version, oldest first."""
        if self.fmt == "delta":
            newest = DeltaTable(str(self.location(table))).version()
            return [readers.read_delta(self.location(table), version=version) for version in range(newest + 1)]
        loaded = self.iceberg_table(table)
        return [loaded.scan(snapshot_id=entry.snapshot_id).to_arrow() for entry in loaded.history()]

    def assert_equal(self, *tables: str) -> dict[str, dict]:
        """Syncs, and compares these tables, or else all, with their sources. Returns what `sync` does."""
        status = self.sync()
        for table in tables or self.database.tables():
            self._compare(table, status[table])
        return status

    def differences(self) -> dict[str, str]:
        """Syncs, and says what is wrong with each table that does not equal its source."""
        status = self.sync()
        found = {}
        for table in self.database.tables():
            try:
                self._compare(table, status[table])
            except AssertionError as difference:
                found[table] = str(difference)
        return found

    def copy_reasons(self) -> dict[str, str]:
        """Why each table was last copied."""
        return {name: table["copy_reason"] for name, table in self.tables().items()}

    def _compare(self, table: str, status: dict) -> None:
        assert status["state"] == "following", status
        self.database.assert_equals('"' + table.replace('"', '""') + '"', self.read(table))
