"""What a mirror refuses, and how it comes through trouble in the database or the lake."""

import shutil

import pyarrow as pa
import pytest

from harness import cli, readers, refused, wait_until
from harness.database import Database

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'one'), (2, 'two')"
# A table's name, its statements, and words of its refusal.
REFUSED = {
    "secured": (
        "CREATE TABLE @ (id int PRIMARY KEY); ALTER TABLE @ ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        "BYPASSRLS",
    ),
    "deferred": ("CREATE TABLE @ (id int PRIMARY KEY DEFERRABLE)", "deferrable"),
    "unlogged": ("CREATE UNLOGGED TABLE @ (id int PRIMARY KEY)", "unlogged"),
    "bare": ("CREATE TABLE @ ()", "no columns"),
    "computed": ("CREATE TABLE @ (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY)", "generated"),
    "unreadable": ("CREATE TABLE @ (id int PRIMARY KEY); REVOKE SELECT ON @ FROM CURRENT_USER", "grant SELECT"),
    "mixed": (
        "CREATE TABLE @ (id int) PARTITION BY LIST (id); CREATE TABLE @_1 PARTITION OF @ DEFAULT;"
        "ALTER TABLE @ REPLICA IDENTITY FULL",
        "REPLICA IDENTITY",
    ),
    "other_index": (
        """CREATE TABLE @ (id int NOT NULL, b int NOT NULL) PARTITION BY LIST (id);
        CREATE TABLE @_1 PARTITION OF @ DEFAULT;
        CREATE UNIQUE INDEX @_id ON @ (id); ALTER TABLE @ REPLICA IDENTITY USING INDEX @_id;
        CREATE UNIQUE INDEX @_b ON @_1 (b); ALTER TABLE @_1 REPLICA IDENTITY USING INDEX @_b""",
        "REPLICA IDENTITY",
    ),
}


@pytest.mark.long
def test_a_table_that_cannot_be_mirrored_is_refused_by_name_until_it_is_mended(database, new_mirror):
    database.sql(TABLE, *(making.replace("@", name) for name, (making, _) in REFUSED.items()))
    database.sql("CREATE TABLE lent (id int PRIMARY KEY); GRANT SELECT ON lent TO PUBLIC", role="postgres")
    mirror = new_mirror().start()

    status = mirror.assert_equal("t")

    for name, words in ({name: words for name, (_, words) in REFUSED.items()} | {"lent": "owner"}).items():
        assert (status[name]["state"], words in status[name]["error"]) == ("halted", True), status[name]
        assert not readers.exists("iceberg", mirror.location(name))
    assert database.sql("SELECT tablename FROM pg_publication_tables") == [("t",)]
    database.sql("ALTER TABLE unlogged SET LOGGED; ALTER TABLE deferred REPLICA IDENTITY FULL")
    database.sql("ALTER TABLE other_index_1 REPLICA IDENTITY USING INDEX other_index_1_id_idx")
    database.sql("INSERT INTO unlogged VALUES (1); INSERT INTO deferred VALUES (1), (2)")
    database.sql("INSERT INTO other_index VALUES (1, 1)")
    mirror.assert_equal("unlogged", "deferred", "other_index")


@pytest.mark.long
def test_a_new_copy_gets_past_a_change_that_postgresql_cannot_send(postgres, new_mirror):
    database = Database(postgres)
    postgres.sql(f"DROP DATABASE {database.name}")
    postgres.sql(f"CREATE DATABASE {database.name} ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0")
    database.sql(TABLE, "CREATE TABLE u (id int PRIMARY KEY)")
    mirror = new_mirror(of=database).start()
    mirror.sync()
    # This byte stands for no character, so it has no form in UTF-8.
    database.sql(r"INSERT INTO t VALUES (3, convert_from('\x81', 'WIN1252'))", "DELETE FROM t WHERE id = 3")
    database.sql("INSERT INTO u VALUES (1)")
    assert "WIN1252" in wait_until(lambda: mirror.call("GetPipe")["producers"][0]["error"])

    mirror.call("RecopyPipe")

    mirror.assert_equal()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["STORED", "VIRTUAL"])
def test_a_mirror_does_not_stop_updates_of_a_table_with_full_identity_and_a_generated_column(
    database, new_mirror, kind
):
    database.sql(TABLE, f"ALTER TABLE t ADD twice int GENERATED ALWAYS AS (id * 2) {kind}, REPLICA IDENTITY FULL")
    mirror = new_mirror().start()
    mirror.sync()

    database.sql("UPDATE t SET v = 'new'")

    assert "generated" in mirror.sync()["t"]["error"]
    database.sql("ALTER TABLE t REPLICA IDENTITY DEFAULT")
    mirror.sync()
    database.sql("UPDATE t SET id = id + 10")
    mirror.assert_equal()


@pytest.mark.long
def test_odd_names_do_not_stop_the_other_tables(database, new_mirror):
    names = ["a.b", "a/b", "..", "100%", "`", "Twin", "twin", "é" * 31]
    database.sql(TABLE, *(f'CREATE TABLE "{name}" (id int PRIMARY KEY)' for name in names))
    database.sql('CREATE TABLE cased (a int, "A" int); CREATE TABLE sales_x (id int)')
    database.sql("CREATE SCHEMA sales; CREATE TABLE sales.x (id int)")
    mirror = new_mirror("delta").start(mapping="public.%,shop.%; sales.%,shop.`sales_%`")

    status = mirror.assert_equal("t")

    assert {table["state"] for table in status.values()} == {"following", "halted"}
    assert (status["sales_x"]["state"], "another table" in status["sales_x"]["error"]) == ("halted", True)


@pytest.mark.long
def test_the_slot_moves_on_while_the_tables_are_idle_and_never_past_what_is_committed(database, new_mirror):
    database.sql(TABLE, "CREATE SCHEMA other; CREATE TABLE other.t (id int)")
    mirror = new_mirror().start()
    mirror.sync()

    def is_confirmed(lsn):
        own = "FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
        return database.value(f"SELECT confirmed_flush_lsn >= '{lsn}' {own}")

    idle = database.sql("INSERT INTO other.t VALUES (1)", "SELECT pg_current_wal_lsn()")[0][0]
    wait_until(lambda: is_confirmed(idle), "the slot to move on")
    assert len(mirror.history("t")) == 1

    changed = database.sql("INSERT INTO t VALUES (3)", "SELECT pg_current_wal_lsn()")[0][0]
    wait_until(lambda: mirror.tables()["t"]["waiting_events"] == "1", "the change to arrive")
    assert not is_confirmed(changed)
    mirror.assert_equal()
    wait_until(lambda: is_confirmed(changed), "the slot to move on")


@pytest.mark.long
def test_a_lost_slot_halts_the_pipe_until_a_recopy(database, new_mirror):
    database.sql(TABLE)
    mirror = new_mirror().start()
    mirror.sync()
    (slot,) = database.slots()

    database.drop_slots()
    database.sql("INSERT INTO t VALUES (3)")

    wait_until(lambda: mirror.call("GetPipe")["state"] == "halted", "the halt")
    with refused("PIPE_HALTED", slot, "lakerun pipe recopy shop"):
        mirror.sync()
    mirror.call("RecopyPipe")
    mirror.assert_equal()
    assert [rows.num_rows for rows in mirror.history("t")] == [2, 3]

    mirror.call("DeletePipe")
    assert (database.slots(), database.sql("SELECT * FROM pg_publication"), mirror.read("t").num_rows) == ([], [], 3)


@pytest.mark.long
@pytest.mark.parametrize("change", ["DROP TABLE t", "SET (publish = 'insert')"])
def test_changes_that_the_publication_has_held_back_are_not_lost(database, new_mirror, change):
    database.sql(TABLE)
    mirror = new_mirror().start()
    mirror.sync()
    (publication,) = database.slots()
    undo = "ADD TABLE t" if "DROP" in change else "SET (publish = 'insert, update, delete, truncate')"

    database.sql(f"ALTER PUBLICATION {publication} {change}; DELETE FROM t; ALTER PUBLICATION {publication} {undo}")

    mirror.assert_equal()


@pytest.mark.long
def test_a_crash_of_the_database_shows_in_the_status_and_loses_nothing(postgres, database, new_mirror):
    database.sql(TABLE, "CREATE TABLE log (n int)")
    mirror = new_mirror().start()
    mirror.sync()
    database.sql("INSERT INTO log VALUES (1)")
    mirror.sync()
    database.sql("INSERT INTO log VALUES (2); UPDATE t SET v = 'before'")

    postgres.stop()
    try:
        wait_until(lambda: "PostgreSQL" in mirror.call("GetPipe")["producers"][0]["error"], "the error to show")
    finally:
        postgres.start()
    database.sql("INSERT INTO log VALUES (3); DELETE FROM t WHERE id = 1")

    assert mirror.assert_equal()["t"]["copy_reason"] == "it is new"
    assert mirror.call("GetPipe")["producers"][0]["error"] == ""


@pytest.mark.long
def test_a_delete_from_a_table_with_no_key_outlives_a_crash_that_resets_the_counts(postgres, database, new_mirror):
    database.sql("CREATE TABLE log (n int); INSERT INTO log VALUES (1), (2)")
    mirror = new_mirror().start()
    mirror.sync()
    mirror.server.stop()

    database.sql("DELETE FROM log WHERE n = 1")
    postgres.restart()
    mirror.server.start()

    mirror.assert_equal()


@pytest.mark.long
def test_verify_finds_a_table_that_was_tampered_with_and_a_recopy_mends_it(database, mirror):
    database.sql(TABLE, "CREATE TABLE sound (id int PRIMARY KEY)")
    mirror.start().sync()
    name = f"{mirror.namespace}.t"

    mirror.server.client.sql(f"UPDATE {name} SET v = 'tampered' WHERE id = 1")
    database.sql("INSERT INTO sound VALUES (1)")

    verified = mirror.call("VerifyPipe")
    found = [(table["equal"], table["source_rows"], table["rows"], table["error"]) for table in verified["tables"]]
    assert (verified["equal"], found) == (False, [(True, "1", "1", ""), (False, "2", "2", "")])
    mirror.call("RecopyPipe", tables=["public.t"])
    assert mirror.assert_equal()["sound"]["copy_reason"] == "it is new"
    assert mirror.call("VerifyPipe", tables=[name])["equal"]
    with refused("TABLE_NOT_FOUND", "absent"):
        mirror.call("VerifyPipe", tables=["absent"])


@pytest.mark.long
@pytest.mark.parametrize("harm", ["dropped", "restored"])
def test_a_table_that_is_dropped_or_restored_in_the_lake_is_copied_again(database, new_mirror, harm):
    database.sql(TABLE)
    mirror = new_mirror().start()
    mirror.sync()
    first = mirror.iceberg_table("t").current_snapshot().snapshot_id
    database.sql("INSERT INTO t VALUES (3)")
    mirror.sync()

    if harm == "dropped":
        shutil.rmtree(mirror.location("t"))
    else:
        cli("table", "restore", "shop.t", "--version", first, "--server", mirror.server.url, cwd=mirror.server.root)
    database.sql("INSERT INTO t VALUES (4)")

    mirror.assert_equal()


@pytest.mark.long
def test_another_writers_table_is_replaced_only_when_it_is_named(database, new_mirror):
    database.sql(TABLE)
    mirror = new_mirror()
    with mirror.server:
        mirror.server.client.write("shop.t", pa.table({"theirs": [7]}))

    assert "not this pipe's" in mirror.start().sync()["t"]["error"]
    mirror.call("RecopyPipe")
    assert (mirror.sync()["t"]["state"], mirror.read("t").to_pydict()) == ("halted", {"theirs": [7]})

    mirror.call("RecopyPipe", tables=["shop.t"])
    mirror.assert_equal()
