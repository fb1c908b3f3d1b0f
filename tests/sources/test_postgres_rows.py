"""A mirror has the rows of its source, whether they were copied or came through the stream."""

import pytest

from harness import readers, wait_until
from harness.database import Database
from testbed.postgres import Postgres

pytestmark = pytest.mark.in_turn("lake")

# It does not compress, so it is stored out of line.
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n)"


def assert_followed_with_no_copy(mirror):
    mirror.assert_equal()
    assert set(mirror.copy_reasons().values()) == {"it is new"}


def test_tables_are_copied_as_one_version_and_then_followed(database, mirror):
    database.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t SELECT n, n FROM generate_series(1, 100) n",
        'CREATE TABLE "Odd name" ("a b" int, "é""" text, PRIMARY KEY ("é""", "a b"))',
    )
    assert mirror.start().assert_equal("t")["t"]["copied_rows"] == "100"

    database.sql(
        "INSERT INTO t VALUES (101, 'new'); UPDATE t SET v = NULL WHERE id < 10; DELETE FROM t WHERE id % 7 = 0",
        "INSERT INTO t VALUES (7, 'back'), (200, 'brief'); DELETE FROM t WHERE id = 200",
        "BEGIN; DELETE FROM t; ROLLBACK",
        "BEGIN; UPDATE t SET v = 'kept' WHERE id = 50; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s; COMMIT",
        "SELECT pg_logical_emit_message(true, 'other', '\\xff00'::bytea)",
        """INSERT INTO "Odd name" VALUES (1, ''), (1, 'x'); DELETE FROM "Odd name" WHERE "é\"\"" = 'x'""",
    )

    assert_followed_with_no_copy(mirror)
    assert [rows.num_rows for rows in mirror.history("t")] == [100, 88]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL", "USING INDEX by_code"])
@pytest.mark.in_turn("lake", "identity")
def test_a_large_value_outlives_updates_of_other_columns_and_of_the_key(database, mirror, identity):
    database.sql(
        "CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL, n int, large text)",
        f"CREATE UNIQUE INDEX by_code ON t (code); ALTER TABLE t REPLICA IDENTITY {identity}",
        f"INSERT INTO t SELECT n, n, 0, n || {LARGE} FROM generate_series(1, 7) n",
    )
    mirror.start().sync()

    def move(old, new):
        return f"UPDATE t SET id = {new}, code = {new} WHERE id = {old}"

    database.sql(
        "UPDATE t SET n = 1 WHERE id = 1",
        *(move(2, 12), move(12, 22), "UPDATE t SET n = 2 WHERE id = 22", "INSERT INTO t VALUES (2, 2, 0, NULL)"),
        *(move(3, 0), move(4, 3), move(0, 4)),
        *("DELETE FROM t WHERE id = 5", move(6, 5)),
        *("UPDATE t SET large = NULL WHERE id = 7", "UPDATE t SET n = 7 WHERE id = 7"),
        *(f"INSERT INTO t VALUES (8, 8, 0, {LARGE})", "UPDATE t SET n = 8 WHERE id = 8", move(8, 18)),
    )

    assert_followed_with_no_copy(mirror)


@pytest.mark.long
def test_a_key_may_be_stored_out_of_line(database, mirror):
    database.sql(
        "CREATE TABLE t (id text PRIMARY KEY, n int); ALTER TABLE t ALTER id SET STORAGE EXTERNAL",
        f"INSERT INTO t SELECT n || left({LARGE}, 2300), 0 FROM generate_series(1, 3) n",
    )
    mirror.start().sync()

    database.sql("UPDATE t SET n = 1 WHERE id < '2'", "DELETE FROM t WHERE id > '3'")

    assert_followed_with_no_copy(mirror)


@pytest.mark.long
def test_a_partitioned_table_is_one_table_and_heirs_are_their_own(database, mirror):
    database.sql(
        """CREATE TABLE t (id int PRIMARY KEY, a text, b text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high (b text, gone int, a text, id int NOT NULL); ALTER TABLE high DROP gone;
        ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
        CREATE TABLE parent (id int PRIMARY KEY, v text);
        CREATE TABLE heir (own int, PRIMARY KEY (id)) INHERITS (parent)""",
        f"INSERT INTO t SELECT n, 'a' || n, {LARGE} FROM generate_series(5, 15) n",
        "INSERT INTO parent VALUES (1, 'p'), (2, 'p'); INSERT INTO heir VALUES (1, 'h', 1), (2, 'h', 2)",
    )
    assert set(mirror.start().assert_equal()) == {"t", "parent", "heir"}

    database.sql(
        "UPDATE t SET id = 19 WHERE id = 5; UPDATE t SET id = 0 WHERE id = 15; UPDATE high SET a = 'x' WHERE id = 11",
        "DELETE FROM t WHERE id IN (6, 12); INSERT INTO high VALUES ('b', 'a', 18)",
        "UPDATE parent SET v = v || '!'; DELETE FROM heir WHERE id = 1",
    )

    assert_followed_with_no_copy(mirror)


@pytest.mark.long
@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_table_with_no_key_is_appended_to_and_copied_after_other_changes(database, mirror, identity):
    database.sql(f"CREATE TABLE t (v int); ALTER TABLE t REPLICA IDENTITY {identity}; INSERT INTO t VALUES (1), (1)")
    mirror.start().sync()
    database.sql("INSERT INTO t VALUES (1), (2), (NULL)")
    assert_followed_with_no_copy(mirror)

    database.sql("UPDATE t SET v = 3 WHERE v = 2; DELETE FROM t WHERE ctid = '(0,1)'")

    wait_until(lambda: "no key" in mirror.sync()["t"]["copy_reason"], "the database to count the changes", 20)
    mirror.assert_equal()


@pytest.mark.long
def test_no_version_has_part_of_a_transaction(database, mirror):
    database.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t SELECT generate_series(1, 2000), 0")
    mirror.start(upload_policy="eventcount:1500,interval:10ms").sync()

    database.sql(*["UPDATE t SET v = v + 1"] * 3)

    mirror.assert_equal()
    versions = [(rows.num_rows, set(rows["v"].to_pylist())) for rows in mirror.history("t")]
    assert versions == [(2000, {step}) for step in range(4)]


@pytest.mark.long
def test_a_large_table_is_copied_in_pieces(database, new_mirror):
    # One row fills a page, so few rows make a large table.
    database.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text) WITH (fillfactor = 10)",
        "INSERT INTO t SELECT n, rpad(n::text, 500) FROM generate_series(1, 17000) n",
    )
    mirror = new_mirror().start()

    mirror.assert_equal()

    assert (len(mirror.history("t")), len(readers.live_files("iceberg", mirror.location("t")))) == (1, 2)


@pytest.mark.long
def test_a_transaction_that_is_open_when_a_table_is_first_seen_is_not_lost(database, new_mirror):
    database.sql("CREATE TABLE first (id int PRIMARY KEY); CREATE SCHEMA later; CREATE TABLE later.t (id int)")
    mirror = new_mirror().start()
    mirror.sync()
    database.sql("ALTER TABLE later.t SET SCHEMA public")

    with database.session() as writer:
        writer.execute("BEGIN; INSERT INTO t VALUES (1); INSERT INTO first VALUES (1)")
        wait_until(lambda: "t" in mirror.tables(), "the table to be seen")
        writer.execute("INSERT INTO t VALUES (2); COMMIT; INSERT INTO t VALUES (3)")
    mirror.assert_equal()

    database.sql("INSERT INTO t VALUES (4)")
    assert_followed_with_no_copy(mirror)


@pytest.mark.long
def test_an_older_server_with_another_encoding(new_mirror):
    with Postgres(decoding=True) as postgres:
        database = Database(postgres)
        postgres.sql(f"DROP DATABASE {database.name}")
        postgres.sql(f"CREATE DATABASE {database.name} ENCODING 'LATIN1' TEMPLATE template0")
        database.sql(
            'CREATE TABLE t (id int PRIMARY KEY, "é" text) PARTITION BY LIST (id); CREATE TABLE log (v text)',
            "CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 'é'), (2, 'ß')",
        )
        mirror = new_mirror(of=database).start()
        mirror.sync()

        database.sql("UPDATE t SET id = 3 WHERE id = 1; ALTER TABLE t ADD n int; INSERT INTO log VALUES ('ÿ')")

        assert_followed_with_no_copy(mirror)
