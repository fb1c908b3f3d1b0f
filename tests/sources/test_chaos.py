"""PostgreSQL under pgbench and random DDL, mirrored by two replicas that are killed and paused.

LAKERUN_CHAOS_SEED chooses other DDL.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
from deltalake import DeltaTable

from harness import readers, wait_until
from harness.database import Database
from harness.replica import Replica
from testbed.postgres import Postgres

pytestmark = pytest.mark.long

ROWS = 200
# pgbench's own transaction on fewer accounts, and a transfer. The one branch goes first, so that none can deadlock.
TRANSACTION = rf"""
\set aid random(1, {ROWS})
\set other random(1, {ROWS})
\set tid random(1, 10)
\set delta random(-5000, 5000)
BEGIN;
UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = 1;
UPDATE wallets SET amount = amount - :delta WHERE id = :aid;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (:tid, 1, :aid, :delta, CURRENT_TIMESTAMP);
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE wallets SET amount = amount + :delta WHERE id = :other;
END;
"""
# At any moment, each of these columns has the same sum.
BALANCES = {
    "pgbench_branches": "bbalance",
    "pgbench_tellers": "tbalance",
    "pgbench_accounts": "abalance",
    "pgbench_history": "delta",
}
TABLES = f"""
    INSERT INTO pgbench_branches VALUES (1, 0);
    INSERT INTO pgbench_tellers SELECT n, 1, 0 FROM generate_series(1, 10) n;
    INSERT INTO pgbench_accounts SELECT n, 1, 0 FROM generate_series(1, {ROWS}) n;
    CREATE TABLE wallets (id int PRIMARY KEY, amount int);
    INSERT INTO wallets SELECT n, 0 FROM generate_series(1, {ROWS}) n"""
# It has far more changes than the pipe's policy takes for a commit, and the sum is 0 only after the last.
LARGE_TRANSACTION = (
    "LOCK wallets;"
    + "UPDATE wallets SET amount = amount + 1;" * 10
    + f"UPDATE wallets SET amount = amount - {10 * ROWS} WHERE id = 1"
)


class RandomDdl:
    """Each statement is one transaction on one table. Branches and tellers are spared, so they need no second copy."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count(1)
        self.added = {"pgbench_accounts": [], "pgbench_history": [], "wallets": []}
        self.spare = None

    def statement(self):
        number = next(self.numbers)
        if self.random.random() < 0.2:
            return self._of_spare_table(number)
        table = self.random.choice(list(self.added))
        return f"ALTER TABLE {table} {self._of_column(table, number)}"

    def _of_column(self, table, number):
        added, new = self.added[table], f"c{number}"
        old = self.random.choice(added) if added else None
        # The history has no key, so its values come from the default.
        fill = f"UPDATE {table} SET {new} = floor(random() * 1000)"
        if table == "pgbench_history":
            fill = f"ALTER TABLE {table} ALTER {new} SET DEFAULT floor(random() * 1000)"
        changes = [(f"ADD {new} int; {fill}", None, new), (f"ADD {new} int DEFAULT {number}", None, new)]
        if old:
            kind = self.random.choice(["int", "bigint", "numeric(12, 2)"])
            changes += [
                (f"RENAME {old} TO {new}", old, new),
                (f"DROP {old}", old, None),
                (f"DROP {old}, ADD {old} int", None, None),
                (f"DROP {old}, ADD {new} int; {fill}", old, new),
                (f"ALTER {old} TYPE {kind} USING {old} + 1", None, None),
            ]
        change, lost, gained = self.random.choice(changes)
        self.added[table] = [name for name in [*added, gained] if name not in (lost, None)]
        return change

    def _of_spare_table(self, number):
        old, new = self.spare, f"spare_{number}"

        def filled(table):
            return f"INSERT INTO {table} SELECT n FROM generate_series({number}, {number} + 20) n"

        def created(table):
            return f"CREATE TABLE {table} (id int PRIMARY KEY); {filled(table)}"

        changes = [(created(new), new)]
        if old:
            changes += [
                (f"ALTER TABLE {old} RENAME TO {new}", new),
                (f"DROP TABLE {old}; {created(old)}", old),
                (f"TRUNCATE {old}; {filled(old)}", old),
            ]
        change, self.spare = self.random.choice(changes)
        return change


class Load:
    def __init__(self, database, script):
        self.database, self.script = database, script
        self.has_ended = threading.Event()
        self.restarting = threading.Lock()
        self.restarts = 0

    def run(self):
        while not self.has_ended.is_set():
            with self.restarting:
                restarts = self.restarts
            try:
                options = ("--no-vacuum", "--client=2", "--rate=30", "--time=2", f"--file={self.script}")
                self.database.postgres.pgbench(*options, database=self.database.name)
            except RuntimeError:
                if restarts == self.restarts:
                    raise

    def restart_database(self):
        with self.restarting:
            self.restarts += 1
            self.database.postgres.restart()


@contextlib.contextmanager
def under_load(database, folder):
    (folder / "transaction.sql").write_text(TRANSACTION)
    load = Load(database, folder / "transaction.sql")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load.run)
        try:
            yield load
        finally:
            load.has_ended.set()
            running.result()


def holder_among(replicas, database):
    """The replica at the other end of the slot's connection."""

    def found():
        query = """SELECT client_port FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
            WHERE NOT temporary"""
        ports = {port for (port,) in database.sql(query)}
        for replica in replicas:
            if any(connection.laddr.port in ports for connection in psutil.Process(replica.pid).net_connections()):
                return replica
        return None

    return wait_until(found, "a replica to read the slot", every=0.2)


def await_commit(replica, mirror):
    """Until a transaction that comes after this call is in the lake. It does not hurry the mirror, as a sync would."""
    now = mirror.database.value("SELECT pg_current_wal_lsn() - '0/0'")

    def has_passed():
        status = replica.client.call("GetPipe", name=mirror.name)
        assert status["state"] == "running", status
        tables = (table for producer in status["producers"] for table in producer["tables"])
        return any(table["name"].endswith("branches") and int(table["position"] or 0) > now for table in tables)

    wait_until(has_passed, "a commit", timeout=120, every=0.25)


class Version(NamedTuple):
    # The place in the WAL that its commit stores.
    position: int
    balance: int
    # It has kept no file of the version before.
    is_copy: bool


def versions(mirror, table, column):
    """Oldest first."""
    (slot,) = mirror.database.slots()
    lane = f"pipe/{mirror.name}/source/{slot}"
    found = []
    if mirror.fmt == "delta":
        for number in readers.delta_log(mirror.location(table)):
            delta = DeltaTable(mirror.location(table), version=number)
            found.append((delta.transaction_version(lane), readers.scan_delta(delta), set(delta.file_uris())))
    else:
        iceberg = mirror.iceberg_table(table)
        while iceberg:
            scan = iceberg.scan(selected_fields=(column,))
            files = {task.file.file_path for task in scan.plan_files()}
            found.insert(0, (int(iceberg.properties[f"lakerun.sequence.{lane}"]), scan.to_arrow(), files))
            log = iceberg.metadata.metadata_log
            iceberg = readers.iceberg_table(log[-1].metadata_file) if log else None
    earlier_files = [set(), *(files for _, _, files in found)]
    return [
        Version(position, sum(rows[column].to_pylist()), files.isdisjoint(earlier))
        for (position, rows, files), earlier in zip(found, earlier_files, strict=False)
    ]


def assert_balances_agree(histories):
    """Wherever tables have committed at one position."""
    at_position = defaultdict(list)
    for table, history in histories.items():
        positions = [version.position for version in history]
        assert positions == sorted(positions), f"{table} has gone back"
        for version in history:
            at_position[version.position].append((table, version.balance))
    for position, balances in at_position.items():
        assert len({balance for _, balance in balances}) == 1, f"at {position}: {balances}"
    assert sum(len(dict(balances)) == len(histories) for balances in at_position.values()) >= 5


def assert_moved_together(histories):
    """A table may miss a commit only while it waits for a slow copy, or catches up after one."""
    branches, tellers = ({version.position for version in histories[name]} for name in list(BALANCES)[:2])
    assert branches == tellers
    for table, history in histories.items():
        for before, after in itertools.pairwise(history):
            missed = [position for position in branches if before.position < position < after.position]
            assert not missed or before.is_copy or after.is_copy, f"{table} has no version at {missed}"


@pytest.fixture
def bank():
    """On a server of its own, so that its restart spares the ledger."""
    with Postgres(logical=True) as server:
        database = Database(server)
        server.pgbench("--initialize", "--init-steps=tp", "--quiet", database=database.name)
        database.sql(TABLES)
        yield database


def test_the_mirror_ends_equal_and_every_version_adds_up(postgres, bank, new_mirror, lake, tmp_path):
    ddl = RandomDdl(f"{lake} {os.environ.get('LAKERUN_CHAOS_SEED', '1')}")
    mirror = new_mirror(lake, bank, settings={"ledger": postgres.url(postgres.create_database())})
    second = Replica(tmp_path / "second", mirror.settings | {"warehouse": mirror.server.warehouse})
    replicas = [mirror.server, second]

    def disturb(count):
        for statement in (ddl.statement() for _ in range(count)):
            print(statement)
            bank.sql(statement)
            # So that what comes next meets the mirror at any step of its answer.
            time.sleep(ddl.random.random())

    def go_on(replica):
        await_commit(replica, mirror)
        disturb(2)
        bank.sql(LARGE_TRANSACTION)
        await_commit(replica, mirror)
        disturb(1)

    def holder_and_other():
        holder = holder_among(replicas, bank)
        return holder, next(replica for replica in replicas if replica is not holder)

    with under_load(bank, tmp_path) as load, contextlib.ExitStack() as started:
        mirror.start(upload_policy="eventcount:500,interval:1s")
        started.callback(second.kill)
        go_on(second.start())

        killed, other = holder_and_other()
        killed.kill()
        disturb(2)
        go_on(other)
        killed.start()

        paused, other = holder_and_other()
        paused.signal(signal.SIGSTOP)
        disturb(2)
        go_on(other)
        paused.signal(signal.SIGCONT)
        go_on(other)

        load.restart_database()
        disturb(1)
        go_on(other)
        await_commit(other, mirror)
        assert second.alive(), second.log()
        assert second.stop() == 0

    mirror.assert_equal()
    assert mirror.call("VerifyPipe")["equal"]
    assert "panicked" not in second.log(), second.log()
    mirror.call("StopPipe")
    histories = {table: versions(mirror, table, column) for table, column in BALANCES.items()}
    assert_balances_agree(histories)
    assert {version.balance for version in versions(mirror, "wallets", "amount")} == {0}
    if lake == "ledger":
        assert_moved_together(histories)
