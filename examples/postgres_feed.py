"""An example of a pipe's producer: it sends a copy of a PostgreSQL database's tables, and then their changes.

To mirror a database, use `lakerun mirror` instead. It is built in, and follows what this script refuses.
See docs/postgres.md.

    pip install pyarrow psycopg2-binary
    export LAKERUN_SERVER=grpc://127.0.0.1:50051
    lakerun pipe create mirror --mapping 'public.%,mirror.%' --mode merge --partial-records
    python postgres_feed.py postgres://user@host/database mirror

The database needs `wal_level = logical` and the plugin wal2json, and the user needs REPLICATION. Each table needs a
primary key. The script follows new tables, and new columns that have no default. wal2json does not report other
changes to a table, so the script looks for them in the catalog, and stops with the table's name.

No commit has part of a transaction, unless the transaction truncates a table or adds a column. So the pipe's
`eventcount` must be at least the size of the largest transaction. The first copy lands in several commits.

A position counts events. The state file pairs one acknowledged count with its place in the log, so that after any
failure the same events get the same positions again, and the pipe drops those that it has.
"""

import argparse
import collections
import contextlib
import json
import math
import os
import re
import select
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import psycopg2
import psycopg2.extras
import pyarrow as pa
import pyarrow.flight as fl
from psycopg2 import extensions, sql

EVENTS_PER_MESSAGE = 5000
SEND_EVERY_SECONDS = 0.25
OPERATIONS = {"I": "insert", "U": "update", "D": "delete", "T": "truncate"}
TYPES = {"smallint": pa.int16(), "integer": pa.int32(), "bigint": pa.int64()}
TYPES |= {"real": pa.float32(), "double precision": pa.float64()}
# These go as text, so that a value such as 'infinity' is one bad event and not a failure here.
GUESSES = {"date": "date", "timestamp without time zone": "timestamp", "timestamp with time zone": "timestamptz"}
NOT_FINITE = ("NaN", "Infinity", "-Infinity")
DECIMAL = re.compile(r"numeric\((\d+),(\d+)\)")
# A column's `version` changes with its definition. A table's `file` changes when it is truncated or rewritten.
TABLES = """
    SELECT nspname AS schema, relname AS name, c.oid, relfilenode AS file, relnatts AS last_number,
        ARRAY(SELECT json_build_object('number', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod),
                'type_oid', atttypid, 'version', a.xmin, 'has_default', atthasmissing)
            FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey) ORDER BY attnum)
            AS keys,
        CASE WHEN relkind = 'p' OR relispartition THEN 'it is partitioned, or a partition'
            WHEN row_security_active(c.oid) THEN 'row security would hide its rows'
            WHEN indkey IS NULL THEN 'it has no primary key'
            WHEN NOT indimmediate THEN 'its primary key is deferrable'
            WHEN relreplident NOT IN ('d', 'f') THEN 'its REPLICA IDENTITY is neither DEFAULT nor FULL'
        END AS refusal
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_index ON indrelid = c.oid AND indisprimary
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND nspname NOT IN ('pg_catalog', 'information_schema')"""

Columns = tuple[tuple[str, str], ...]
Values = list[str | None]
# By each column's name and type.
Row = dict[tuple[str, str], Any]
Json = dict[str, Any]


def decimal_type(kind: str) -> pa.DataType | None:
    digits = DECIMAL.fullmatch(kind)
    return pa.decimal128(int(digits[1]), int(digits[2])) if digits and int(digits[1]) <= 38 else None


def column(name: str, kind: str, texts: Values) -> tuple[pa.Field, pa.Array]:
    plain = re.sub(r"\(\d+\)", "", kind)
    if kind == "bytea":
        values = pa.array([None if it is None else bytes.fromhex(it.removeprefix("\\x")) for it in texts], pa.binary())
    elif kind == "boolean":
        values = pa.array([None if text is None else text in ("t", True) for text in texts], pa.bool_())
    else:
        values = pa.array(texts, pa.string()).cast(decimal_type(kind) or TYPES.get(kind, pa.string()))
    metadata = {"lakerun.guessed_type": GUESSES[plain]} if plain in GUESSES else None
    return pa.field(name, values.type, metadata=metadata), values


def arrays(columns: Columns, rows: list[Values]) -> tuple[list[pa.Field], list[pa.Array]]:
    made = [column(name, kind, [row[at] for row in rows]) for at, (name, kind) in enumerate(columns)]
    return [field for field, _ in made], [values for _, values in made]


def quoted(*parts: str) -> str:
    return ".".join("`" + part.replace("`", "``") + "`" if re.search("[.`]", part) else part for part in parts)


class Pipe:
    """Numbers events, and sends those of one table and shape as one Arrow stream."""

    def __init__(self, url: str, name: str, producer: str, position: int):
        path = fl.FlightDescriptor.for_path("pipes", name, producer)
        client = fl.connect(url)
        (status,) = client.do_action(("GetPipe", json.dumps({"name": name}).encode()))
        count = re.search(
            r"eventcount\s*:\s*(\d+)", json.loads(status.body.to_pybytes())["pipe"]["upload_policy"], re.I
        )
        self.most_events = int(count[1]) if count else math.inf
        self.writer, self.replies = client.do_put(path, pa.schema([]))
        self.position = self.sent = position
        self.acknowledged = 0
        self.groups: dict[tuple, list[tuple[int, str, Values, Values]]] = collections.defaultdict(list)
        self.listening = threading.Thread(target=self.listen, daemon=True)
        self.listening.start()

    def listen(self) -> None:
        with contextlib.suppress(pa.ArrowException, fl.FlightError):
            while reply := self.replies.read():
                self.acknowledged = int(json.loads(reply.to_pybytes())["position"] or 0)

    def check(self) -> None:
        if not self.listening.is_alive():
            self.writer.close()
            raise fl.FlightUnavailableError("the connection has ended")

    def close(self) -> None:
        with contextlib.suppress(pa.ArrowException, fl.FlightError):
            self.writer.done_writing()
            self.listening.join()
            self.writer.close()

    def add(self, table: str, keys: list[str], operation: str, row: Row, before: Row) -> None:
        self.position += 1
        unfit = [(name, kind) for (name, kind), value in row.items() if value in NOT_FINITE and decimal_type(kind)]
        error = f"column {unfit[0][0]} is {row[unfit[0]]}, which no decimal can hold" if unfit else None
        values = list((row | dict.fromkeys(unfit)).values())
        shape = (table, tuple(keys), tuple(row), tuple(before), error)
        self.groups[shape].append((self.position, operation, values, list(before.values())))

    def is_full(self) -> bool:
        return self.position - self.sent >= EVENTS_PER_MESSAGE

    def send(self) -> None:
        sink = pa.BufferOutputStream()
        for (table, keys, columns, key_columns, error), events in self.groups.items():
            positions, operations, rows, befores = map(list, zip(*events, strict=True))
            fields, values = arrays(columns, rows)
            envelope = {"_table": [table] * len(rows), "_position": positions, "_op": operations}
            envelope["_keys"] = pa.array([keys] * len(rows), pa.list_(pa.string()))
            if error:
                envelope["_error"] = [error] * len(rows)
            if key_columns:
                members, parts = arrays(key_columns, befores)
                envelope["_previous_key"] = pa.StructArray.from_arrays(parts, fields=members)
            # The prefix keeps a source column, such as _time, apart from the envelope's.
            fields = [it.with_name(f"_lakerun_data.{it.name}") if it.name.startswith("_") else it for it in fields]
            batch = pa.record_batch(envelope)
            batch = pa.record_batch(batch.columns + values, pa.schema([*batch.schema, *fields]))
            with pa.ipc.new_stream(sink, batch.schema) as stream:
                stream.write(batch)
        self.groups.clear()
        self.sent = self.position
        self.write(sink.getvalue())
        # The last positions may be those of an excluded table, and have no event.
        self.write(pa.py_buffer(json.dumps({"position": self.sent}).encode()))

    def write(self, metadata: pa.Buffer) -> None:
        try:
            self.writer.write_metadata(metadata)
        except (pa.ArrowException, fl.FlightError):
            # Only closing tells why.
            self.listening.join()
            self.check()

    def commit(self) -> None:
        self.send()
        self.write(pa.py_buffer(b'{"flush": true}'))
        while self.acknowledged < self.position:
            self.check()
            time.sleep(0.05)


def unreported_change(old: Json, new: Json) -> str | None:
    """What has happened to a table that its events would not show."""

    def identities(columns: list[Json]) -> list[tuple]:
        return [(it["number"], it["name"], it["type_oid"]) for it in columns]

    kept = [it for it in new["columns"] if it["number"] <= old["last_number"]]
    added = new["columns"][len(kept) :]
    if old["oid"] != new["oid"]:
        return "another table has taken its name"
    if identities(kept) != identities(old["columns"]) or len(added) != new["last_number"] - old["last_number"]:
        return "a column was renamed, dropped or given another type"
    if any(it["has_default"] for it in added):
        return "a column was added with a default"
    if old["file"] != new["file"] and old["columns"] != new["columns"]:
        return "it was rewritten with changed columns"
    if old["keys"] != new["keys"]:
        return "its primary key has changed"
    return None


class Catalog:
    """The tables as last seen, by their quoted names. An excluded table is there as None."""

    def __init__(self, connection: Any, options: argparse.Namespace, tables: dict[str, Json | None] | None):
        self.cursor = connection.cursor(cursor_factory=psycopg2.extras.RealDictCursor)
        self.options = options
        self.tables = self.read() if tables is None else tables
        self.dropped: set[str] = set()

    def read(self) -> dict[str, Json | None]:
        self.cursor.execute(TABLES)
        tables: dict[str, Json | None] = {quoted(it["schema"], it["name"]): it for it in self.cursor}
        tables |= dict.fromkeys(self.options.exclude)
        for name, table in tables.items():
            if table and table["refusal"]:
                sys.exit(
                    f"{name} cannot be mirrored: {table['refusal']}. Pass --exclude {name}, or use `lakerun mirror`"
                )
        return tables

    def refuse(self, name: str, why: str) -> NoReturn:
        remedy = f"Drop its mirror and delete {self.options.state} to copy all tables again, or pass --exclude {name}"
        sys.exit(f"{name} cannot be followed: {why}. {remedy}")

    def check(self, pipe: Pipe) -> None:
        """Exits unless the events that wait in the pipe tell all that has happened."""
        now = self.read()
        names = {table["oid"]: name for name, table in self.tables.items() if table}
        for name, new in now.items():
            if new is None:
                continue
            # A new table's first file has the table's own number.
            old = self.tables.get(name, new | {"file": new["oid"], "columns": [], "last_number": 0})
            if old is None:
                self.refuse(name, "it was excluded before")
            if names.get(new["oid"], name) != name:
                self.refuse(name, f"it was renamed from {names[new['oid']]}")
            if why := unreported_change(old, new):
                self.refuse(name, why)
        for name in set(names.values()) - now.keys() - self.dropped:
            print(f"{name} is gone, and its mirror keeps its last rows", file=sys.stderr)
            self.dropped.add(name)
        self.tables |= now
        for name, _, columns, *_ in pipe.groups:
            table = self.tables.get(name)
            if not table or not {own for own, _ in columns} <= {it["name"] for it in table["columns"]}:
                self.refuse(name, "it or one of its columns was made, and then renamed or dropped")

    def not_finite(self, change: Json, row: Row, keys: list[str]) -> Row:
        """wal2json sends null for NaN and infinity, so a null number is looked up. A later change has its own event."""
        numbers = ("real", "double precision", "numeric")
        nulls = [(name, kind) for (name, kind), value in row.items() if value is None and kind.startswith(numbers)]
        if not nulls or not keys:
            return {}
        key = {name: f"\\x{it}" if kind == "bytea" else it for (name, kind), it in row.items() if name in keys}
        is_row = sql.SQL(" AND ").join(sql.Identifier(name) + sql.SQL(" = ") + sql.Literal(key[name]) for name in key)
        table = sql.Identifier(change["schema"], change["table"])
        try:
            self.cursor.execute(sql.SQL("SELECT to_json(t.*) AS found FROM ONLY {} t WHERE {}").format(table, is_row))
        except (psycopg2.errors.UndefinedTable, psycopg2.errors.UndefinedColumn):
            # The next check says what has become of it.
            return {}
        found = (self.cursor.fetchone() or {"found": {}})["found"]
        return {(name, kind): found[name] for name, kind in nulls if found.get(name) in NOT_FINITE}


def copy_tables(options: argparse.Namespace, snapshot: str, pipe: Pipe) -> dict[str, Json | None]:
    """Returns the tables as the snapshot has them."""
    with contextlib.closing(psycopg2.connect(options.database)) as connection:
        connection.set_session(isolation_level="REPEATABLE READ", readonly=True)
        connection.cursor().execute("SET TRANSACTION SNAPSHOT %s", [snapshot])
        tables = Catalog(connection, options, None).tables
        for name, table in tables.items():
            if table is None:
                continue
            typed = [(it["name"], it["type"]) for it in table["columns"]]
            # An earlier copy may have stopped half-way.
            pipe.add(name, [], "truncate", {}, {})
            pipe.add(name, [], "create_table", dict.fromkeys(typed), {})
            query = sql.SQL("SELECT * FROM ONLY {}").format(sql.Identifier(table["schema"], table["name"]))
            with connection.cursor("rows") as rows:
                # Every value stays in the text that wal2json would give.
                as_text = extensions.new_type(tuple(extensions.string_types), "TEXT", lambda text, _: text)
                extensions.register_type(as_text, rows)
                rows.execute(query)
                for row in rows:
                    pipe.add(name, table["keys"], "insert", dict(zip(typed, row, strict=True)), {})
                    if pipe.is_full():
                        pipe.send()
    pipe.commit()
    return tables


def add_change(change: Json, pipe: Pipe, catalog: Catalog) -> None:
    def row(columns: list[Json]) -> Row:
        return {(it["name"], it["type"]): it["value"] for it in columns}

    table = quoted(change["schema"], change["table"])
    if table in catalog.options.exclude:
        # It is still counted, so that the other events keep their positions.
        pipe.position += 1
        return
    keys = [key["name"] for key in change.get("pk", [])]
    new, old = row(change.get("columns", [])), row(change.get("identity", []))
    old_key = {(name, kind): value for (name, kind), value in old.items() if name in keys}
    moved = any(new.get(name, value) != value for name, value in old_key.items())
    values = old | new
    if new:
        values |= catalog.not_finite(change, values, keys)
    pipe.add(table, keys, OPERATIONS[change["action"]], values, old_key if moved else {})


def add_transaction(changes: list[Json], pipe: Pipe, catalog: Catalog) -> None:
    """The pipe commits by itself only between messages, or on reaching its count. That must not happen in here."""
    if pipe.position - pipe.acknowledged + len(changes) > pipe.most_events:
        catalog.check(pipe)
        pipe.commit()
    for change in changes:
        add_change(change, pipe, catalog)


def save(state: Path, position: int, lsn: int, tables: dict[str, Json | None]) -> None:
    with state.with_suffix(".new").open("w") as file:
        json.dump({"position": position, "lsn": lsn, "tables": tables}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, state)
    folder = os.open(state.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def follow(options: argparse.Namespace, log: Any, lsn: int, pipe: Pipe, catalog: Catalog) -> None:
    # A logical message may hold any bytes, so only those with a prefix that nobody uses are asked for.
    wanted = {"format-version": 2, "include-pk": 1, "add-msg-prefixes": "lakerun-none"}
    log.start_replication(options.slot, start_lsn=lsn, decode=True, options=wanted)
    commits: collections.deque[tuple[int, int]] = collections.deque()
    changes: list[Json] = []
    next_send = 0.0
    while True:
        if message := log.read_message():
            change = json.loads(message.payload, parse_float=str, parse_int=str)
            if change["action"] in OPERATIONS:
                changes.append(change)
            elif change["action"] == "C":
                add_transaction(changes, pipe, catalog)
                commits.append((pipe.position, message.data_start))
                changes = []
            if len(changes) > pipe.most_events:
                sys.exit(f"a transaction has more than {pipe.most_events} changes. Raise the pipe's eventcount")
        else:
            select.select([log], [], [], SEND_EVERY_SECONDS)
        if pipe.is_full() or time.monotonic() >= next_send:
            pipe.check()
            catalog.check(pipe)
            pipe.send()
            next_send = time.monotonic() + SEND_EVERY_SECONDS
        done = None
        while commits and commits[0][0] <= min(pipe.acknowledged, pipe.sent):
            done = commits.popleft()
        if done:
            save(options.state, *done, catalog.tables)
            log.send_feedback(flush_lsn=done[1])


def mirror(options: argparse.Namespace, opened: contextlib.ExitStack) -> None:
    def connect(**settings: Any) -> Any:
        return opened.enter_context(contextlib.closing(psycopg2.connect(options.database, **settings)))

    log = connect(connection_factory=psycopg2.extras.LogicalReplicationConnection).cursor()
    control = connect()
    control.autocommit = True
    known = json.loads(options.state.read_text()) if options.state.exists() else None
    # This refuses a table before there is a slot to leave behind.
    catalog = Catalog(control, options, known and known.get("tables"))
    # A new copy starts above every position of an earlier one.
    pipe = Pipe(options.server, options.pipe, options.slot, known["position"] if known else int(time.time()) << 30)
    opened.callback(pipe.close)
    if not known:
        with contextlib.suppress(psycopg2.errors.UndefinedObject):
            log.drop_replication_slot(options.slot)
        slot = sql.Identifier(options.slot)
        log.execute(sql.SQL("CREATE_REPLICATION_SLOT {} LOGICAL wal2json EXPORT_SNAPSHOT").format(slot))
        catalog.tables = copy_tables(options, log.fetchone()[2], pipe)
        save(options.state, pipe.position, 0, catalog.tables)
    follow(options, log, known["lsn"] if known else 0, pipe, catalog)


def is_transient(error: Exception) -> bool:
    """A connection that breaks gives no SQLSTATE."""
    is_broken = isinstance(error, psycopg2.Error) and error.pgcode is None
    return is_broken or isinstance(error, fl.FlightUnavailableError | psycopg2.OperationalError)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database", help="a PostgreSQL URL")
    parser.add_argument("pipe")
    parser.add_argument("--server", default=os.environ.get("LAKERUN_SERVER") or "grpc://127.0.0.1:50051")
    parser.add_argument("--slot", default="lakerun", help="the replication slot, and the producer's name")
    parser.add_argument("--state", type=Path, help="default: SLOT.json. Without it, all tables are copied afresh")
    parser.add_argument("--exclude", action="append", default=[], metavar="SCHEMA.TABLE", help="a table to leave out")
    options = parser.parse_args()
    options.state = options.state or Path(f"{options.slot}.json")
    while True:
        try:
            with contextlib.ExitStack() as opened:
                mirror(options, opened)
        except (fl.FlightUnavailableError, psycopg2.Error) as error:
            if not is_transient(error):
                raise
            print(f"trying again: {error}", file=sys.stderr)
            time.sleep(1)


if __name__ == "__main__":
    main()
