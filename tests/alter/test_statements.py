"""`SHOW`, `DESCRIBE`, namespaces, `RENAME TO`, `TRUNCATE`, `OPTIMIZE`, and statements that only other engines have."""

import pytest

from harness import refused
from harness.rows import rows
from harness.tables import RestTable, fresh

pytestmark = pytest.mark.in_turn("table", "iceberg")


def values(found: list[dict]) -> list[tuple]:
    return [tuple(row.values()) for row in found]


def test_describe_lists_columns_and_partitions(table):
    table.create("id BIGINT, at TIMESTAMP, p STRING, m MAP<STRING, ARRAY<DECIMAL(5, 2)>>", partition_by="p")
    table.alter("ALTER COLUMN id COMMENT 'the key'")

    found = table.sql("DESCRIBE @")

    assert list(found[0]) == ["col_name", "data_type", "comment"]
    assert values(found) == [
        ("id", "bigint", "the key"),
        ("at", "timestamp", None),
        ("p", "string", None),
        ("m", "map<string,array<decimal(5,2)>>", None),
        ("# Partitioning", "", None),
        ("Part 0", "p", None),
    ]
    assert table.sql("DESC TABLE EXTENDED @")[: len(found)] == found


def test_describe_history_lists_the_newest_first(table):
    table.create("id INT")
    written = [table.sql(f"INSERT INTO @ VALUES ({number})")[0] for number in range(2)]

    found = table.sql("DESCRIBE HISTORY @")

    assert [row["run_id"] for row in found] == table.stored.run_ids()[::-1]
    assert [row["version"] for row in found[:2]] == [run["version"] for run in written[::-1]]
    assert table.sql("DESCRIBE HISTORY @ LIMIT 1") == found[:1]


def test_show_tblproperties_lists_what_other_readers_find(table):
    table.create("id INT")
    table.set({"a.b": "1"})

    found = dict(values(table.sql("SHOW TBLPROPERTIES @")))

    assert found == table.properties() | ({"format-version": "2"} if table.fmt == "iceberg" else {})
    assert values(table.sql("SHOW TBLPROPERTIES @ ('a.b')")) == [("a.b", "1")]


def test_a_missing_table_is_not_found(table):
    for start in ("DESCRIBE", "DESCRIBE HISTORY", "SHOW TBLPROPERTIES", "TRUNCATE TABLE", "OPTIMIZE"):
        with refused("TABLE_NOT_FOUND"):
            table.sql(f"{start} @")
    with refused("TABLE_NOT_FOUND"):
        table.alter("ADD COLUMN v INT")
    assert not table.stored.exists()


def test_namespaces_are_created_listed_and_dropped(iceberg):
    def sql(statement):
        return values(iceberg.sql(statement.replace("NS", f"{catalog}.{name}")))

    catalog = "lake" if isinstance(iceberg.stored, RestTable) else "lakerun"
    name = fresh()

    sql("CREATE NAMESPACE NS")
    sql("CREATE SCHEMA NS.inner")
    with refused("TABLE_EXISTS", name):
        sql("CREATE NAMESPACE NS")
    assert sql("CREATE DATABASE IF NOT EXISTS NS") == [(False, None, None)]
    assert sql("SHOW TABLES IN NS") == []
    for table in ("NS.orders", "NS.items", "NS.inner.deep"):
        sql(f"CREATE TABLE {table} (id INT)")

    assert (catalog,) in sql("SHOW CATALOGS")
    assert sql(f"SHOW NAMESPACES IN {catalog} LIKE '{name[:-1]}*'") == [(name,)]
    assert sql("SHOW NAMESPACES IN NS") == [(f"{name}.inner",)]
    assert sql("SHOW TABLES IN NS") == [(name, "items", False), (name, "orders", False)]
    assert sql("SHOW TABLES FROM NS LIKE 'ORD*|nope'") == [(name, "orders", False)]

    for table in ("NS.orders", "NS.items", "NS.inner.deep"):
        with refused("WRONG_STATE", "not empty"):
            sql("DROP NAMESPACE NS")
        sql(f"DROP TABLE {table}")
    sql("DROP NAMESPACE NS.inner")
    sql("DROP NAMESPACE NS")
    assert sql(f"SHOW NAMESPACES IN {catalog} LIKE '{name}'") == []
    assert sql("DROP NAMESPACE IF EXISTS NS") == [(False, None, None)]
    for statement in ("DROP NAMESPACE NS", "SHOW TABLES IN NS", "SHOW NAMESPACES IN NS"):
        with refused("TABLE_NOT_FOUND", name):
            sql(statement)


def test_a_table_is_no_namespace(folder):
    folder.create("id INT", "(1)")
    files = folder.stored.files()

    with refused("INVALID_REQUEST", "inside the table"):
        folder.sql("CREATE NAMESPACE @")
    with refused("TABLE_NOT_FOUND"):
        folder.sql("DROP NAMESPACE @")

    assert folder.stored.files() == files


def test_a_table_is_renamed_in_its_catalog(rest):
    rest.create("id BIGINT, part STRING", "(1, 'a')")
    moved = RestTable(rest.stored.url, rest.stored.store)
    renamed = RestTable(rest.stored.url, rest.stored.store, moved.namespace)
    rest.client.call("SetTablePolicy", table=rest.ref, policy={"min_files": 50})

    rest.sql(f"ALTER TABLE @ RENAME TO {moved.ref['name']}")
    rest.sql(f"ALTER TABLE {moved.ref['name']} RENAME TO {renamed.name}")
    rest.client.write(renamed.ref, rows([2]))

    assert (rest.stored.exists(), moved.exists(), renamed.ids()) == (False, False, [1, 2])
    assert rest.client.call("GetTableHealth", table=renamed.ref)["policy"]["policy"]["min_files"] == 50
    rest.client.call("SetTablePolicy", table=renamed.ref)


def test_a_new_table_under_the_old_name_leaves_the_renamed_one_its_files(rest):
    rest.create("id INT", "(1)")
    renamed = RestTable(rest.stored.url, rest.stored.store, rest.stored.namespace)
    rest.sql(f"ALTER TABLE @ RENAME TO {renamed.name}")
    rest.create("id INT", "(2)")
    assert renamed.metadata()["location"] == rest.stored.metadata()["location"]

    with refused("UNSUPPORTED_TABLE"):
        rest.client.call("RemoveOrphans", table=rest.ref, retain_seconds=0, no_other_writers=True, confirm=True)
    assert (renamed.ids(), rest.stored.ids()) == ([1], [2])
    rest.sql("DROP TABLE @ PURGE")

    assert renamed.ids() == [1]


def test_a_rename_that_does_not_fit_is_refused(rest):
    rest.create("id BIGINT, part STRING")
    other = RestTable(rest.stored.url, rest.stored.store, rest.stored.namespace)
    rest.client.write(other.ref, rows([1]))

    rest.refuses(f"RENAME TO {other.name}", "TABLE_EXISTS")
    rest.refuses("RENAME TO lakerun.db.elsewhere", "INVALID_REQUEST", "another catalog")
    run_id = rest.client.stage(rest.ref, rows([2]))
    rest.refuses(f"RENAME TO {fresh()}", "WRONG_STATE")
    rest.client.commit(run_id)

    assert (other.ids(), rest.stored.ids()) == ([1], [2])


def test_a_table_in_a_folder_is_not_renamed(folder, delta):
    for table in (folder, delta):
        table.create("id INT")
        table.refuses(f"RENAME TO {fresh()}", "UNSUPPORTED_TABLE", "REST or ledger catalog")


def test_truncate_keeps_the_definition_and_the_history(table):
    table.create("id INT NOT NULL, p STRING", partition_by="p")
    version = table.insert("(1, 'a'), (2, 'b')")
    definition = table.sql("DESCRIBE @")

    table.sql("TRUNCATE TABLE @")

    table.check("id, p")
    assert table.sql("DESCRIBE @") == definition
    assert not table.schema().field("id").nullable
    assert table.stored.read(version=version).num_rows == 2


def test_optimize_compacts_the_partitions_that_it_is_given(table):
    table.create("id INT, p STRING", "(1, 'a'), (2, 'b')", "p")
    table.insert("(3, 'a'), (4, 'b')")

    (some,) = table.sql("OPTIMIZE @ WHERE p = 'a'")
    assert (some["removed_files"], some["added_files"], len(table.stored.live_files())) == (2, 1, 3)
    (rest,) = table.sql("OPTIMIZE @")

    assert (rest["version"], len(table.stored.live_files())) == (table.version(), 2)
    assert table.sql("OPTIMIZE @")[0]["version"] is None
    table.check("id, p", (1, "a"), (2, "b"), (3, "a"), (4, "b"))


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("VACUUM db.t", "lakerun table expire"),
        ("RESTORE TABLE db.t TO VERSION AS OF 1", "lakerun table restore"),
        ("CALL system.rewrite_data_files('db.t')", "lakerun table --help"),
        ("CONVERT TO DELTA db.t", "lakerun table import"),
        ("COPY INTO db.t FROM 'x'", "lakerun write"),
        ("SHOW CREATE TABLE db.t", "DESCRIBE"),
        ("DESCRIBE DETAIL db.t", "lakerun table describe"),
        ("DROP NAMESPACE db CASCADE", "DROP TABLE"),
        ("SHOW COLUMNS IN db.t", "DESCRIBE"),
        ("SHOW PARTITIONS db.t", ""),
        ("DESCRIBE NAMESPACE db", ""),
    ],
)
def test_a_statement_that_is_lacking_names_what_does_its_job(client, statement, advice):
    with refused("INVALID_SQL", "is not supported; ", advice):
        client.sql(statement)
