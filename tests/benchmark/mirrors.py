"""A mirror of PostgreSQL under `--memory 512MiB`, against PostgreSQL's own tools, which only read.

The database runs on the same cores, so "cores busy" counts the whole machine.
"""

import contextlib
import io
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.csv

from benchmark.bench import Bench, progress
from benchmark.contenders import TIMEOUT_SECONDS
from benchmark.memory import BUDGET, PEAK_MIB, peak_mib
from benchmark.report import Measure, Outcome
from benchmark.store import Store, distant_store
from benchmark.verify import commits_and_files, record_files, verify_rows
from harness import FORMATS, Server, clean_env, configs, readers, wait_until
from harness.database import Database
from harness.tables import fresh
from testbed.distant import WAIT_SECONDS
from testbed.postgres import Postgres, programs

COPIED_ROWS = 4_000_000
TRANSACTIONS, CHANGES_EACH = 10_000, 100
MOST_SLOWDOWN = 2
# The default of `lakerun mirror`.
UPLOAD_POLICY = "eventcount:1000000,interval:10s"

ORDERS = """CREATE TABLE orders (id bigint, customer int, total numeric(12, 2), placed timestamptz, paid boolean,
    status text, note text) WITH (autovacuum_enabled = false)"""
NEW_ORDERS = """INSERT INTO orders SELECT n, n * 31 % 100000, n * 7 % 1000000 / 100.0,
    '2026-01-01 00:00Z'::timestamptz + n * interval '1.5 s', false, 'placed', md5(n::text)
    FROM generate_series(({first})::bigint, {last}) n"""
# Multiplying by a prime scatters the rows over the table, and meets none twice.
SCATTERED = "id = ANY (ARRAY(SELECT n * 7919 % {rows} + 1 FROM generate_series(({first})::bigint, {last}) n))"
CHECKED = pa.schema({"id": pa.int64(), "total": pa.decimal128(12, 2)})


@contextlib.contextmanager
def _timed(measure: Measure) -> Iterator[None]:
    def busy_seconds() -> float:
        times = psutil.cpu_times()
        return times.user + times.nice + times.system + times.softirq

    os.sync()
    busy, start = busy_seconds(), time.perf_counter()
    yield
    measure.seconds.append(time.perf_counter() - start)
    measure.cpu_seconds.append(busy_seconds() - busy)
    progress(f"  {measure.contender}: {measure.seconds[-1]:.2f} s")


def _read_alone(measure: Measure, database: Database, program: str, *arguments: str) -> None:
    command = [programs() / program, f"--dbname={database.url}", *arguments]
    with _timed(measure):
        subprocess.run(
            [str(part) for part in command],
            env=clean_env(),
            stdout=subprocess.DEVNULL,
            check=True,
            timeout=TIMEOUT_SECONDS,
        )
    record_files(measure, [])


@contextlib.contextmanager
def _orders(rows: int) -> Iterator[Database]:
    """They are vacuumed, so that the first reader does not pay for the hint bits."""
    with Postgres(logical=True) as postgres:
        database = Database(postgres)
        filling = NEW_ORDERS.format(first=1, last=rows)
        database.sql(ORDERS, filling, "ALTER TABLE orders ADD PRIMARY KEY (id)", "VACUUM ANALYZE orders")
        database.sql("CHECKPOINT", role="postgres")
        yield database


def _change_orders(database: Database, transactions: int) -> None:
    """Each transaction updates 60 rows, deletes 10 and inserts 30."""
    rows = transactions * CHANGES_EACH
    database.sql(f"""DO $$ BEGIN FOR t IN 0..{transactions - 1} LOOP
        UPDATE orders SET total = total + 1, paid = true, status = 'paid'
            WHERE {SCATTERED.format(rows=rows, first="t * 70", last="t * 70 + 59")};
        DELETE FROM orders WHERE {SCATTERED.format(rows=rows, first="t * 70 + 60", last="t * 70 + 69")};
        {NEW_ORDERS.format(first=f"{rows} + t * 30 + 1", last=f"{rows} + t * 30 + 30")};
        COMMIT;
    END LOOP; END $$""")


def _expected(database: Database) -> pa.Table:
    text = io.BytesIO()
    with database.session() as cursor:
        cursor.copy_expert(f"COPY orders ({', '.join(CHECKED.names)}) TO STDOUT (FORMAT csv, HEADER)", text)
    text.seek(0)
    return pyarrow.csv.read_csv(text, convert_options=pyarrow.csv.ConvertOptions(column_types=CHECKED))


@dataclass(frozen=True)
class _Mirror:
    """A server with one pipe. `name` is the pipe's and its namespace's."""

    server: Server
    store: Store | None
    fmt: str
    name: str

    def call(self, action: str, **body: object) -> dict:
        self.server.client.timeout = TIMEOUT_SECONDS
        return self.server.client.call(action, name=self.name, **body)

    def copy(self) -> None:
        mapping = f"public.%,{self.name}.%"
        self.call("CreatePipe", source="db", mapping=mapping, format=self.fmt, upload_policy=UPLOAD_POLICY)
        self.call("SyncPipe")

    def stop(self) -> None:
        """The server restarts, so that its peak memory leaves out what it has done so far."""
        self.call("StopPipe")
        wait_until(lambda: not any(each["connected"] for each in self.call("GetPipe")["producers"]), "the pipe to stop")
        self.server.restart()

    def catch_up(self) -> None:
        self.call("ResumePipe")
        self.call("SyncPipe")

    def finish(self, measure: Measure, expected: pa.Table) -> None:
        """Notes the peak, drops the slot, and raises unless the table has these rows."""
        peak = max(peak_mib(self.server.pid), measure.figures.get("MiB at the peak", 0))
        measure.figures["MiB at the peak"] = peak
        self.call("DeletePipe")
        folder = Path(self.server.warehouse, self.name, "orders")
        if self.store:
            self.store.verify(measure, self.fmt, folder, expected)
        else:
            verify_rows(measure, readers.read(self.fmt, folder), expected)
            record_files(measure, commits_and_files(self.fmt, folder)[1])


@contextlib.contextmanager
def _mirror(bench: Bench, store: Store | None, database: Database, fmt: str) -> Iterator[_Mirror]:
    flags, sources = ("--memory", BUDGET), {"db": {"type": "postgres", "url": database.url}}
    if store:
        serving = store.server(*flags, sources=sources)
    else:
        serving = bench.server(*flags, config=configs.toml({"sources": sources}))
    with serving as server:
        yield _Mirror(server, store, fmt, fresh())


def _lakerun_measures() -> dict[str, Measure]:
    return {fmt: Measure(f"lakerun {fmt.title()}") for fmt in FORMATS}


def _outcome(alone: Measure, mirrors: dict[str, Measure], rows: int) -> Outcome:
    outcome = Outcome(measures=[*mirrors.values(), alone])
    for measure in outcome.measures:
        measure.figures["rows a second"] = round(rows / measure.median)
    for measure in mirrors.values():
        outcome.at_most(measure, f"Time, over that of {alone.contender}", measure.median / alone.median, MOST_SLOWDOWN)
        outcome.at_most(measure, "Peak RSS in MiB", measure.figures["MiB at the peak"], PEAK_MIB)
    return outcome


def _copy(bench: Bench, store: Store | None) -> Outcome:
    rows = round(COPIED_ROWS * bench.scale)
    alone, measures = Measure("COPY TO"), _lakerun_measures()
    with _orders(rows) as database:
        expected = _expected(database)
        for _, fmt in bench.turns([None, *FORMATS]):
            if fmt is None:
                _read_alone(alone, database, "psql", "--no-psqlrc", "--command=COPY orders TO STDOUT")
                continue
            with _mirror(bench, store, database, fmt) as mirror:
                with _timed(measures[fmt]):
                    mirror.copy()
                mirror.finish(measures[fmt], expected)
    return _outcome(alone, measures, rows)


def _backlog(bench: Bench, store: Store | None) -> Outcome:
    """In each round, all contenders read the same WAL through slots of their own."""
    transactions = round(TRANSACTIONS * bench.scale)
    alone, measures = Measure("pg_recvlogical"), _lakerun_measures()
    for number in range(bench.rounds):
        with _orders(transactions * CHANGES_EACH) as database, contextlib.ExitStack() as servers:
            mirrors = {fmt: servers.enter_context(_mirror(bench, store, database, fmt)) for fmt in FORMATS}
            for mirror in mirrors.values():
                mirror.copy()
                mirror.stop()
            slot = "SELECT pg_create_logical_replication_slot('alone', 'pgoutput')"
            database.sql("CREATE PUBLICATION alone FOR TABLE orders", slot)
            _change_orders(database, transactions)
            end = database.value("SELECT pg_current_wal_lsn()")
            expected = _expected(database)
            database.sql("CHECKPOINT", role="postgres")
            for fmt in (fmt for turn, fmt in bench.turns([None, *FORMATS]) if turn == number):
                if fmt is None:
                    reading = ("--slot=alone", "--start", "--no-loop", f"--endpos={end}", "--file=-")
                    options = ("--option=proto_version=1", "--option=publication_names=alone")
                    _read_alone(alone, database, "pg_recvlogical", *reading, *options)
                    continue
                with _timed(measures[fmt]):
                    mirrors[fmt].catch_up()
                mirrors[fmt].finish(measures[fmt], expected)
    return _outcome(alone, measures, transactions * CHANGES_EACH)


def _on_slow_store(bench: Bench, case: Callable[[Bench, Store], Outcome]) -> Outcome:
    with distant_store(bench, WAIT_SECONDS) as store:
        return case(bench, store)


def copy(bench: Bench) -> Outcome:
    """512 MiB: a mirror's first copy of 4 million PostgreSQL rows, against COPY TO alone"""
    return _copy(bench, None)


def backlog(bench: Bench) -> Outcome:
    """512 MiB: a mirror's backlog of a million changes to a million rows, against pg_recvlogical alone"""
    return _backlog(bench, None)


def slow_copy(bench: Bench) -> Outcome:
    """30 ms store, 512 MiB: a mirror's first copy of 4 million PostgreSQL rows"""
    return _on_slow_store(bench, _copy)


def slow_backlog(bench: Bench) -> Outcome:
    """30 ms store, 512 MiB: a mirror's backlog of a million changes"""
    return _on_slow_store(bench, _backlog)
