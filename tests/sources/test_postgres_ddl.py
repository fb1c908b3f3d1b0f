"""A mirror equals its source after DDL. Each case has a table of its own, so that one mirror runs many."""

import pytest

from harness import readers

TABLE = "CREATE TABLE @ (id int PRIMARY KEY, a text, b int); INSERT INTO @ VALUES (1, 'one', 1), (2, 'two', 2)"
PARTITIONED = """CREATE TABLE @ (id int PRIMARY KEY, a text, b int) PARTITION BY RANGE (id);
    CREATE TABLE @_1 PARTITION OF @ FOR VALUES FROM (0) TO (10);
    CREATE TABLE @_2 PARTITION OF @ FOR VALUES FROM (10) TO (20);
    INSERT INTO @ VALUES (1, 'one', 1), (11, 'eleven', 11)"""
NEW_PARTITION = "CREATE TABLE @_3 PARTITION OF @ FOR VALUES FROM (20) TO (30)"
ENUM = "CREATE TYPE @_e AS ENUM ('x', 'y')"


def with_column(kind, value, before="SELECT"):
    return f"{before}; {TABLE}; ALTER TABLE @ ADD c {kind}; UPDATE @ SET c = {value}"


# A name, the statements that make the table, and one transaction that changes it. `@` stands for the name.
IN_PLACE = {
    "add": (TABLE, "ALTER TABLE @ ADD c date; INSERT INTO @ VALUES (4, 'four', 4, '2020-01-01')"),
    "add_two": (TABLE, "ALTER TABLE @ ADD c int; UPDATE @ SET c = 1 WHERE id = 1; ALTER TABLE @ ADD d int[]"),
    "rename": (TABLE, "ALTER TABLE @ RENAME a TO z; UPDATE @ SET z = 'new' WHERE id = 2"),
    "rename_key": (TABLE, "ALTER TABLE @ RENAME id TO key; DELETE FROM @ WHERE key = 2"),
    "drop": (TABLE, "ALTER TABLE @ DROP a; INSERT INTO @ VALUES (4, 4)"),
    "no_effect": (TABLE, "CREATE INDEX ON @ (a); ALTER TABLE @ ALTER a TYPE varchar, ALTER b SET DEFAULT 7"),
    "new_label": (with_column("@_e", "'x'", ENUM), "ALTER TYPE @_e ADD VALUE 'z'"),
    "empty_partition": (PARTITIONED, NEW_PARTITION),
}
BY_COPY = {
    "add_default": (TABLE, "ALTER TABLE @ ADD c int DEFAULT 7; ALTER TABLE @ ALTER c DROP DEFAULT"),
    "add_serial": (TABLE, "ALTER TABLE @ ADD c serial"),
    "drop_and_add": (TABLE, "ALTER TABLE @ DROP b; ALTER TABLE @ ADD b int"),
    "add_and_drop": (TABLE, "ALTER TABLE @ ADD c int; UPDATE @ SET c = 1; ALTER TABLE @ DROP c, ADD d int"),
    "drop_twice": (TABLE, "ALTER TABLE @ DROP a; INSERT INTO @ VALUES (4, 4); ALTER TABLE @ DROP b"),
    "swap": (TABLE, "ALTER TABLE @ RENAME a TO x; ALTER TABLE @ RENAME b TO a; ALTER TABLE @ RENAME x TO b"),
    "made_again": (TABLE, "DROP TABLE @; CREATE TABLE @ (id int PRIMARY KEY, z date); INSERT INTO @ VALUES (9)"),
    "using": (TABLE, "ALTER TABLE @ ALTER b TYPE int USING b * 100"),
    "to_bigint": (TABLE, "ALTER TABLE @ ALTER id TYPE bigint; INSERT INTO @ VALUES (5000000000)"),
    "more_digits": (with_column("numeric(10, 2)", "1.25"), "ALTER TABLE @ ALTER c TYPE numeric(12, 4)"),
    "truncated": (TABLE, "TRUNCATE @; INSERT INTO @ VALUES (4)"),
    "emptied": (TABLE, "TRUNCATE @"),
    "other_key": (TABLE, "ALTER TABLE @ DROP CONSTRAINT @_pkey, ADD PRIMARY KEY (b); UPDATE @ SET id = 0"),
    "key_dropped": (TABLE, "ALTER TABLE @ DROP CONSTRAINT @_pkey; INSERT INTO @ VALUES (1)"),
    "label_renamed": (with_column("@_e[]", "'{x}'", ENUM), "ALTER TYPE @_e RENAME VALUE 'x' TO 'w'"),
    "member_added": (
        with_column("@_c", "ROW(1)", "CREATE TYPE @_c AS (x int)"),
        "ALTER TYPE @_c ADD ATTRIBUTE y int",
    ),
    "made_plain": (
        f"{TABLE}; ALTER TABLE @ ADD c int GENERATED ALWAYS AS (b * 2) STORED",
        "ALTER TABLE @ ALTER c DROP EXPRESSION",
    ),
    "partition_dropped": (PARTITIONED, "DROP TABLE @_2"),
    "partition_truncated": (PARTITIONED, "TRUNCATE @_2"),
    "partition_attached": (
        PARTITIONED,
        """CREATE TABLE @_3 (LIKE @); INSERT INTO @_3 VALUES (21);
        ALTER TABLE @ ATTACH PARTITION @_3 FOR VALUES FROM (20) TO (30)""",
    ),
}
# Afterwards the table has the same columns, key and files as before.
HIDDEN = {
    "detached_for_a_while": (
        PARTITIONED,
        """ALTER TABLE @ DETACH PARTITION @_2; UPDATE @_2 SET a = 'changed';
        ALTER TABLE @ ATTACH PARTITION @_2 FOR VALUES FROM (10) TO (20)""",
    ),
    "brief_member": (
        with_column("@_c", "ROW(1)", "CREATE TYPE @_c AS (x int)"),
        "ALTER TYPE @_c ADD ATTRIBUTE y int; UPDATE @ SET b = 9; ALTER TYPE @_c DROP ATTRIBUTE y",
    ),
    "brief_partition": (PARTITIONED, f"{NEW_PARTITION}; INSERT INTO @ VALUES (21); DROP TABLE @_3"),
    "no_key_for_a_while": (
        TABLE,
        """ALTER TABLE @ DROP CONSTRAINT @_pkey, REPLICA IDENTITY FULL; INSERT INTO @ VALUES (1, 'twin', 0);
        DELETE FROM @ WHERE a = 'twin'; ALTER TABLE @ ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT""",
    ),
    "other_identity_for_a_while": (
        f"{TABLE}; ALTER TABLE @ ALTER b SET NOT NULL; CREATE UNIQUE INDEX @_b ON @ (b)",
        """ALTER TABLE @ REPLICA IDENTITY USING INDEX @_b; UPDATE @ SET id = 9 WHERE id = 2;
        ALTER TABLE @ REPLICA IDENTITY DEFAULT""",
    ),
    "printed_otherwise": (with_column("cidr", "'10.0.0.1/32'"), "ALTER TABLE @ ALTER c TYPE inet"),
    "inner_label_renamed": (
        with_column("@_c", "ROW('x')", f"{ENUM}; CREATE TYPE @_c AS (e @_e)"),
        "ALTER TYPE @_e RENAME VALUE 'x' TO 'w'",
    ),
    "label_renamed_and_back": (
        with_column("@_e", "'x'", ENUM),
        "ALTER TYPE @_e RENAME VALUE 'x' TO 'w'; UPDATE @ SET b = -b; ALTER TYPE @_e RENAME VALUE 'w' TO 'x'",
    ),
}


def run(cases, database, mirror, **options):
    """Each change comes after a row of the old shape that is not yet committed. Returns why each table was copied."""
    database.sql(*(making.replace("@", f"t_{name}") for name, (making, _) in cases.items()))
    mirror.start(**options).sync()
    changes = (
        f"INSERT INTO @ VALUES (3, 'three', 3); {it}".replace("@", f"t_{name}") for name, (_, it) in cases.items()
    )
    database.sql(";".join(changes))
    assert mirror.differences() == {}
    return mirror.copy_reasons()


@pytest.mark.in_turn("lake")
def test_columns_are_added_renamed_and_dropped_with_no_copy(database, mirror):
    properties = {"delta.columnMapping.mode": "name"} if mirror.fmt == "delta" else {}

    reasons = run(IN_PLACE, database, mirror, table_properties=properties)

    assert reasons == dict.fromkeys(reasons, "it is new")


@pytest.mark.long
def test_delta_without_column_mapping_copies_for_a_rename_or_a_drop(database, new_mirror):
    reasons = run({name: IN_PLACE[name] for name in ("add", "rename", "drop")}, database, new_mirror("delta"))

    assert {name for name, reason in reasons.items() if reason != "it is new"} == {"t_rename", "t_drop"}


@pytest.mark.long
def test_other_changes_copy_the_table_again_and_it_then_follows(database, mirror):
    reasons = run(BY_COPY, database, mirror)

    assert [name for name, reason in reasons.items() if reason == "it is new"] == []
    assert [rows.num_rows for rows in mirror.history("t_using")] == [2, 3]
    database.sql("; ".join(f"INSERT INTO {table} (id) VALUES (8)" for table in reasons if table != "t_other_key"))
    assert mirror.differences() == {}
    assert mirror.copy_reasons() == reasons


@pytest.mark.long
def test_changes_that_leave_the_definition_as_it_was_are_noticed(database, new_mirror):
    run(HIDDEN, database, new_mirror())


@pytest.mark.long
def test_a_column_that_takes_a_dropped_name_has_none_of_its_values(database, mirror):
    database.sql(TABLE.replace("@", "t"))
    mirror.start().sync()

    for change in ("DROP a", "ADD a text", "RENAME b TO c", "ADD b int"):
        database.sql(f"ALTER TABLE t {change}; INSERT INTO t (id) SELECT max(id) + 1 FROM t")
        mirror.assert_equal()


@pytest.mark.long
@pytest.mark.parametrize("drop_tables", [False, True])
def test_new_renamed_and_dropped_tables(database, new_mirror, drop_tables):
    database.sql(*(TABLE.replace("@", name) for name in ("old", "dropped", "x", "y")), "DELETE FROM x WHERE id = 1")
    mirror = new_mirror().start(drop_tables=drop_tables)
    mirror.sync()

    database.sql(
        "ALTER TABLE old RENAME TO renamed; INSERT INTO renamed VALUES (3); DROP TABLE dropped",
        "ALTER TABLE x RENAME TO z; ALTER TABLE y RENAME TO x; ALTER TABLE z RENAME TO y",
        TABLE.replace("@", "added"),
    )

    status = mirror.assert_equal()
    for name in ("old", "dropped"):
        if drop_tables:
            assert name not in status and not readers.exists("iceberg", mirror.location(name))
        else:
            assert (status[name]["state"], mirror.read(name).num_rows) == ("gone", 2)
