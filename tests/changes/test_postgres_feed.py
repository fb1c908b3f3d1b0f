"""What wal2json does not report, the example feeder either mends or refuses by name."""

import json
import math
import subprocess
import sys

import pytest

from harness import REPO, clean_env, readers, wait_until
from harness.database import Database
from harness.pipes import Pipe
from testbed.postgres import Postgres

pytestmark = pytest.mark.long

ITEMS = "CREATE TABLE t (id int PRIMARY KEY, a int, b numeric(10, 2)); INSERT INTO t VALUES (1, 10, 1.5), (2, 20, 2.5)"


class Feeder:
    """The script, with a database and a pipe of its own."""

    def __init__(self, postgres, server, folder):
        self.database, self.server, self.folder = Database(postgres), server, folder
        self.state = folder / "lakerun.json"
        self.process = None

    def start(self, *flags, policy="eventcount:1000,interval:100ms", **options):
        if not self.process:
            options |= {"mode": "merge", "partial_records": True, "upload_policy": policy}
            self.pipe = Pipe(self.server, "public.%,NS.%", **options)
        command = [sys.executable, REPO / "examples/postgres_feed.py", self.database.url, self.pipe.name, *flags]
        with (self.folder / "errors").open("w") as errors:
            env = clean_env({"LAKERUN_SERVER": self.server.url})
            self.process = subprocess.Popen(command, env=env, cwd=self.folder, stderr=errors)

    def errors(self):
        return (self.folder / "errors").read_text()

    def wait_for(self, probe, what):
        def is_so():
            assert self.process.poll() is None, self.errors()
            return probe()

        wait_until(is_so, what, every=0.1)

    def catch_up(self):
        self.wait_for(self.state.exists, "the copy")
        now = self.database.value("SELECT pg_current_wal_insert_lsn() - '0/0'")
        # wal2json reports a transaction even if it has no rows.
        self.database.sql("CREATE TEMPORARY TABLE marker ()")
        self.wait_for(lambda: json.loads(self.state.read_text())["lsn"] > now, "the changes")

    def assert_equal(self, *tables):
        self.catch_up()
        for table in tables:
            self.database.assert_equals(table, self.pipe.table(table).read())

    def refusal(self):
        assert self.process.wait(60) == 1
        assert "Traceback" not in self.errors()
        return self.errors()

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def postgres():
    with Postgres(decoding=True) as server:
        yield server


@pytest.fixture
def feeder(postgres, server, tmp_path):
    own = Feeder(postgres, server, tmp_path)
    yield own
    own.kill()
    own.database.drop()


@pytest.mark.parametrize(
    ("definition", "why"),
    [
        ("(id int)", "it has no primary key"),
        ("(id int PRIMARY KEY DEFERRABLE)", "its primary key is deferrable"),
        ("(id int PRIMARY KEY) PARTITION BY HASH (id)", "it is partitioned"),
        ("(id int PRIMARY KEY); ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "row security"),
        (
            "(id int PRIMARY KEY, a int NOT NULL UNIQUE); ALTER TABLE t REPLICA IDENTITY USING INDEX t_a_key",
            "its REPLICA IDENTITY",
        ),
    ],
)
def test_a_table_is_refused_before_the_copy(feeder, definition, why):
    feeder.database.sql(f"CREATE TABLE t {definition}")
    feeder.start()
    assert f"public.t cannot be mirrored: {why}" in feeder.refusal()
    assert not feeder.database.slots()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("ALTER TABLE t RENAME a TO c", "a column was renamed"),
        ("ALTER TABLE t DROP b, ADD b numeric(10, 2)", "a column was renamed, dropped"),
        ("ALTER TABLE t ALTER a TYPE bigint", "given another type"),
        ("ALTER TABLE t ALTER a TYPE int USING a + 1", "it was rewritten"),
        ("ALTER TABLE t ADD c int DEFAULT 7", "a column was added with a default"),
        ("ALTER TABLE t ADD c int; UPDATE t SET c = 1; ALTER TABLE t RENAME c TO d", "made, and then renamed"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a)", "its primary key has changed"),
        ("ALTER TABLE t RENAME TO u", "it was renamed from public.t"),
        ("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, a int, b numeric(10, 2))", "another table has taken"),
    ],
)
def test_a_change_is_refused_before_any_of_its_rows_lands(feeder, change, why):
    feeder.database.sql(ITEMS)
    feeder.start()
    feeder.catch_up()
    before = feeder.pipe.table().read()

    feeder.database.sql(f"UPDATE t SET a = a + 1; {change}")

    assert why in feeder.refusal()
    feeder.pipe.call("QuiescePipe")
    readers.assert_same_rows(feeder.pipe.table().read(), before)


def test_a_refused_table_can_be_left_out_or_copied_again(feeder):
    feeder.database.sql(ITEMS, "CREATE TABLE other (id int PRIMARY KEY)")
    feeder.start()
    feeder.catch_up()
    feeder.kill()
    feeder.database.sql("ALTER TABLE t RENAME a TO c; INSERT INTO other VALUES (1); UPDATE t SET c = 0")
    feeder.start()
    assert "public.t cannot be followed" in feeder.refusal()

    feeder.start("--exclude", "public.t")
    feeder.assert_equal("other")
    feeder.kill()
    feeder.start()
    assert "it was excluded before" in feeder.refusal()

    feeder.server.client.sql(f"DROP TABLE {feeder.pipe.name}.t PURGE")
    feeder.state.unlink()
    feeder.start()
    feeder.assert_equal("t", "other")


def test_heirs_new_tables_new_columns_and_truncates_are_followed(feeder):
    feeder.database.sql(ITEMS, "CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (t); INSERT INTO heir VALUES (3, 30, 0)")
    feeder.start()
    feeder.assert_equal("t", "heir")

    feeder.database.sql("ALTER TABLE t ADD c text, REPLICA IDENTITY FULL; UPDATE t SET c = 'x', id = id + 10")
    feeder.assert_equal("t", "heir")
    feeder.database.sql("TRUNCATE heir; CREATE TABLE new (id int PRIMARY KEY); INSERT INTO new VALUES (1)")
    feeder.assert_equal("t", "heir", "new")


def test_no_version_has_part_of_a_transaction(feeder):
    feeder.database.sql("CREATE TABLE t (id int PRIMARY KEY)")
    feeder.start(policy="eventcount:15000,interval:1s")
    feeder.catch_up()

    feeder.database.sql(*(f"INSERT INTO t SELECT generate_series({n}0000, {n}9999)" for n in (1, 2)))
    feeder.catch_up()
    feeder.database.sql("DELETE FROM t")

    assert "more than 15000 changes" in feeder.refusal()
    table = feeder.pipe.table().iceberg()
    counts = {table.scan(snapshot_id=snapshot.snapshot_id).to_arrow().num_rows for snapshot in table.snapshots()}
    assert counts - {0} == {10_000, 20_000}


def test_values_that_are_not_finite_are_kept_or_are_bad_events(feeder):
    def insert(first):
        feeder.database.sql(f"""INSERT INTO t VALUES ({first}, 'NaN', 'NaN', NULL, NULL),
            ({first + 1}, '-Infinity', NULL, NULL, NULL), ({first + 2}, NULL, NULL, 'NaN', NULL),
            ({first + 3}, NULL, NULL, NULL, 'infinity')""")

    feeder.database.sql("CREATE TABLE t (id int PRIMARY KEY, x float8, y numeric, price numeric(9, 2), at timestamp)")
    insert(0)
    feeder.start(dead_letter_table="NS.dead")
    feeder.catch_up()
    insert(10)
    feeder.catch_up()

    kept = [{"id": first, "x": math.nan, "y": "NaN"} for first in (0, 10)]
    kept += [{"id": first + 1, "x": -math.inf, "y": None} for first in (0, 10)]
    readers.assert_same_rows(feeder.pipe.table().read().select(["id", "x", "y"]), kept)
    reasons = feeder.pipe.table("dead").read()["reason"].to_pylist()
    assert [sum(word in reason for reason in reasons) for word in ("price is NaN", "infinity")] == [2, 2]


def test_it_goes_on_after_a_binary_message_and_a_restart_of_the_database(feeder, postgres):
    feeder.database.sql(ITEMS)
    feeder.start()
    feeder.catch_up()
    feeder.database.sql(r"SELECT pg_logical_emit_message(true, 'app', '\xfffe'::bytea); UPDATE t SET a = 1")
    feeder.assert_equal("t")

    postgres.stop()
    try:
        feeder.wait_for(lambda: not feeder.pipe.producer()["connected"], "the status to show it")
    finally:
        postgres.start()
    feeder.database.sql("UPDATE t SET a = 2")

    feeder.assert_equal("t")
