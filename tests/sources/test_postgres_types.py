"""Each of PostgreSQL's types has a type in the lake that keeps its meaning."""

import pyarrow as pa
import pytest

from harness import configs

TEXT = pa.string()
# A column's type, its type in the lake, and values for it.
TYPES = [
    ("boolean", pa.bool_(), ["t", "f"]),
    ("smallint", pa.int32(), ["-32768", "32767"]),
    ("int", pa.int32(), ["-2147483648", "2147483647"]),
    ("bigint", pa.int64(), ["-9223372036854775808", "9223372036854775807"]),
    ("oid", pa.int64(), ["4294967295"]),
    ("real", pa.float32(), ["NaN", "Infinity", "-0", "0.1", "1e-45"]),
    ("float8", pa.float64(), ["NaN", "-Infinity", "-0", "0.30000000000000004", "5e-324"]),
    ("numeric(38, 10)", pa.decimal128(38, 10), ["-" + "9" * 28 + "." + "9" * 10, "0", "1e-10"]),
    ("numeric(3, 3)", pa.decimal128(3, 3), ["0.999", "-0.001"]),
    ("price", pa.decimal128(10, 2), ["19.90"]),
    ("numeric", TEXT, ["NaN", "Infinity", "1.500", "1e50"]),
    ("numeric(78, 0)", TEXT, ["9" * 78]),
    ("numeric(3, -2)", TEXT, ["12300"]),
    ("text", TEXT, ["", "\\N", "a\tb\nc\r\\\b\f\v\x01", "é😀", "\\."]),
    ("char(4)", TEXT, ["a"]),
    ("bytea", pa.binary(), ["\\x", "\\x00ff5c"]),
    ("date", pa.date32(), ["0001-01-01", "1582-10-10", "9999-12-31"]),
    ("timestamp", pa.timestamp("us"), ["0001-01-01", "1969-12-31 23:59:59.999999", "9999-12-31 23:59:59.5"]),
    ("timestamptz", pa.timestamp("us", "UTC"), ["1800-01-01 00:00+09", "2026-03-29 02:30:00.25-03:30"]),
    ("time", pa.time64("us"), ["00:00", "23:59:59.999999"]),
    ("uuid", pa.uuid(), ["123e4567-e89b-12d3-a456-426614174000"]),
    ("timetz", TEXT, ["12:00+05:30"]),
    ("interval", TEXT, ["1 year -2 days 00:00:03.5"]),
    ("json", TEXT, ['{"b": 1,  "a": 1e400}', "null"]),
    ("jsonb", TEXT, ['{"b": "\\"\\n", "a": [1.10]}']),
    ("mood", TEXT, ["so so"]),
    ("pair", TEXT, ['(1,"a b")', "(,)"]),
    ("money", TEXT, ["1234.5"]),
    ("inet", TEXT, ["::1"]),
    ("int4range", TEXT, ["[1,5]", "empty"]),
    ("varbit", TEXT, ["0101"]),
    ("int[]", pa.list_(pa.int32()), ["{}", "{1,NULL}"]),
    ("text[]", pa.list_(TEXT), ['{NULL,"NULL","null",""," a","{,}","\\"\\\\",é}']),
    ("bytea[]", pa.list_(pa.binary()), ['{"\\\\x00ff"}']),
    ("numeric(5, 2)[]", pa.list_(pa.decimal128(5, 2)), ["{1.5}"]),
    ("timestamptz[]", pa.list_(pa.timestamp("us", "UTC")), ['{"2020-01-01 00:00+02"}']),
    ("int[][]", TEXT, ["{{1,2},{3,4}}"]),
    ("box[]", TEXT, ["{(1,1),(0,0);(2,2),(1,1)}"]),
]
OWN_TYPES = """CREATE DOMAIN price AS numeric(10, 2); CREATE TYPE mood AS ENUM ('so so');
    CREATE TYPE pair AS (n int, t text)"""
NOT_IN_DELTA = ("time", "uuid")
KEYS = {
    "boolean": ("t", "f"),
    "float8": ("NaN", "0.1"),
    "numeric": ("1.0", "1.00"),
    "numeric(5, 2)": ("1.5", "-1.5"),
    "bytea": ("\\x00", "\\x"),
    "uuid": ("f" * 32, "0" * 32),
    "time": ("01:00", "02:00"),
    "timestamptz": ("2020-01-01", "1900-01-01"),
    "int[]": ("{1}", "{1,2}"),
}
MISFITS = [
    ("numeric(5, 2)", "NaN"),
    ("date", "infinity"),
    ("date", "0044-03-15 BC"),
    ("date", "10000-01-01"),
    ("timestamp", "-infinity"),
    ("timestamp", "0044-03-15 12:00:00 BC"),
    ("timestamptz", "0044-03-15 12:00:00+00 BC"),
    ("timestamp", "10000-01-01 00:00:00"),
    ("time", "24:00:00"),
    ("int[]", "{{1},{2}}"),
    ("int[]", "[0:0]={1}"),
]


def plain(kind):
    """Readers differ in the width of offsets, and in the names of elements."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(plain(kind.value_type))
    wide = {pa.large_string(): TEXT, pa.string_view(): TEXT, pa.large_binary(): pa.binary()}
    return kind if kind == pa.uuid() else (wide | {pa.binary_view(): pa.binary()}).get(kind, kind)


def insert_values(database, first_id):
    with database.session() as cursor:
        for row in range(6):
            values = [own[row] if row < len(own) else None for _, _, own in TYPES]
            cursor.execute(f"INSERT INTO t VALUES (%s{', %s' * len(values)})", [first_id + row, *values])


@pytest.mark.in_turn("lake")
def test_values_are_the_same_from_the_copy_and_the_stream_whatever_the_settings(database, mirror):
    columns = ", ".join(f"c{number} {kind}" for number, (kind, _, _) in enumerate(TYPES))
    settings = ("DateStyle = German", "TimeZone = 'Asia/Tokyo'", "bytea_output = escape", "extra_float_digits = -5")
    database.sql(OWN_TYPES, f"CREATE TABLE t (id int PRIMARY KEY, {columns})")
    database.sql(*(f"ALTER DATABASE {database.name} SET {setting}" for setting in settings))
    insert_values(database, 0)
    mirror.start().sync()

    insert_values(database, 10)

    assert mirror.assert_equal()["t"]["copy_reason"] == "it is new"
    expected = [TEXT if mirror.fmt == "delta" and kind in NOT_IN_DELTA else mirrored for kind, mirrored, _ in TYPES]
    assert [plain(kind) for kind in mirror.read("t").schema.types[1:]] == expected
    assert mirror.call("VerifyPipe")["equal"]


@pytest.mark.long
@pytest.mark.parametrize("lake", ["iceberg", "delta"])
def test_a_key_may_have_any_type(database, mirror):
    tables = {f"t{number}": it for number, it in enumerate(KEYS.items())}
    for table, (kind, (old, _)) in tables.items():
        database.sql(f"CREATE TABLE {table} (id {kind} PRIMARY KEY, n int); INSERT INTO {table} VALUES ('{old}', 0)")
    mirror.start().sync()

    database.sql(*(f"UPDATE {table} SET id = '{new}', n = 1" for table, (_, (_, new)) in tables.items()))

    assert mirror.differences() == {}
    assert mirror.copy_reasons() == dict.fromkeys(tables, "it is new")


@pytest.mark.long
def test_a_value_that_does_not_fit_halts_its_table_alone_until_its_column_is_text(database, new_mirror):
    tables = {f"t{number}": it for number, it in enumerate(MISFITS)}
    database.sql(*(f"CREATE TABLE {table} (id int PRIMARY KEY, odd {kind})" for table, (kind, _) in tables.items()))
    database.sql("CREATE TABLE sound (id int PRIMARY KEY)")
    mirror = new_mirror().start()
    mirror.sync()

    database.sql(*(f"INSERT INTO {table} VALUES (1, '{value}')" for table, (_, value) in tables.items()))
    database.sql("INSERT INTO sound VALUES (1)")

    status = mirror.assert_equal("sound")
    for table, (_, value) in tables.items():
        assert (status[table]["state"], mirror.read(table).num_rows) == ("halted", 0), value
        assert value in status[table]["error"] and "odd" in status[table]["error"]

    mirror.settings["sources"]["db"]["text_columns"] = [f"public.{table}.odd" for table in tables]
    mirror.server.config = configs.toml(mirror.settings)
    mirror.server.stop()
    mirror.server.start()
    assert mirror.differences() == {}


@pytest.mark.long
def test_columns_may_have_any_name(database, mirror):
    names = ["_op", "_table", "_position", "_unsent", "_previous_key", "a.b", "x y,;{}()=", "Upper", "select", "`"]
    columns = ", ".join(f'"{name}" int' for name in names)
    database.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns}); INSERT INTO t VALUES (1{', 1' * len(names)})")
    mirror.start().sync()

    database.sql(f"INSERT INTO t VALUES (2{', 2' * len(names)}); UPDATE t SET id = 3 WHERE id = 1")

    assert mirror.assert_equal()["t"]["copy_reason"] == "it is new"
