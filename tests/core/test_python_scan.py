"""Limits, and scans that Polars and DuckDB push columns and filters into.

Each query must give what the same engine gives for the whole table in its own memory.
"""

import pickle
import random
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import lakerun
from harness import FORMATS
from harness.note_rows import rows
from harness.tables import ServedTable
from lakerun import errors, reads

c = pl.col
NAN = float("nan")
# No clock in the zone of the scan has ever shown this time.
GAP = datetime(2026, 3, 29, 2, 30)
TEXTS = ["a", "A", "a ", "", "it's", "back\\slash\\", "${x}", "$x", "é", "😀", "\uffff", "a\nb", "10", "\\n", None]
VALUES = {
    "n": (pa.int64(), [-(2**63), -1, 0, 1, 2, 2**53, 2**53 + 1, 2**63 - 1, None]),
    "small": (pa.int32(), [-(2**31), 0, 7, 2**31 - 1, None]),
    "text": (pa.string(), TEXTS),
    "real": (pa.float64(), [NAN, -0.0, 0.0, 1.5, float("inf"), None]),
    "flag": (pa.bool_(), [True, False, None]),
    "price": (pa.decimal128(9, 2), [Decimal("-0.01"), Decimal("1.50"), Decimal("9999999.99"), None]),
    "wide": (pa.decimal128(38, 10), [Decimal("0.0000000001"), Decimal(10**27), Decimal(2), None]),
    "day": (pa.date32(), [date(1, 1, 1), date(1582, 10, 10), date(2026, 1, 2), date(9999, 12, 31), None]),
    "instant": (
        pa.timestamp("us", "UTC"),
        [datetime(1969, 12, 31, 23, 59, 59, 999999, UTC), GAP.replace(tzinfo=UTC), None],
    ),
    "wall": (pa.timestamp("us"), [datetime(1500, 1, 1), GAP, GAP.replace(hour=3), GAP.replace(microsecond=1), None]),
    "select": (pa.int64(), [1, 2, None]),
    "pair": (pa.struct({"x": pa.int64()}), [{"x": 1}, {"x": None}, None]),
}
ROWS = pa.table(
    {"id": range(60)} | {name: pa.array((values * 60)[:60], kind) for name, (kind, values) in VALUES.items()}
)
# Each filter as Polars and DuckDB take it, and whether the server must drop rows for it.
FILTERS = [
    (c("n") > 2**53, f"n > {2**53}", True),
    (c("n") == -(2**63), f"n = {-(2**63)}", True),
    (pl.lit(1) < c("n"), "1 < n", True),
    (c("n") != 1, "n <> 1", True),
    (c("n").is_between(0, 2, "left"), "n >= 0 AND n < 2", True),
    (c("n").is_in([-1, 2, 2**53]), f"n IN (-1, 2, {2**53})", True),
    (c("n").is_null() | (c("small") == 7), "n IS NULL OR n = 2", True),
    (c("text").is_not_null(), "text IS NOT NULL", True),
    (c("text") == "it's", "text = 'it''s'", True),
    (c("text") == "back\\slash\\", "text = 'back\\slash\\'", True),
    (c("text") == "\\n", "text = '\\n'", True),
    (c("text") == "$x", "text = '$x'", True),
    (c("text") == "a", "text = 'a'", True),
    (c("text") >= "😀", "text >= '😀'", True),
    (c("price") >= Decimal("1.5"), "price >= 1.5", True),
    (c("wide") <= Decimal("0.0000000001"), "wide <= 0.0000000001", True),
    (c("day") <= date(1582, 10, 10), "day <= '1582-10-10'", True),
    (c("instant") >= GAP.replace(tzinfo=UTC), f"instant >= '{GAP}+00'", True),
    (c("wall") == GAP, f"wall = '{GAP}'", True),
    (c("select") == 2, '"select" = 2', True),
    (~c("flag") & (c("real") > 1), "small = 7 AND real > 1", True),
    (~((c("n") > 0) | (c("real") > 1)), "NOT (n > 0 OR real > 1)", True),
    (~((c("n") > 0) & (c("real") > 1)), "NOT (n > 0 AND real > 1)", False),
    ((c("n") > 0) | (c("real") > 1), "n > 0 OR real > 1", False),
    (~c("n").is_in([1, 5, 9]), "n NOT IN (1, 5, 9)", False),
    (c("n").is_in([1, None], nulls_equal=True), "n IN (1, 9, NULL)", False),
    (c("n").is_in(range(-99, 99, 2)), f"n IN {tuple(range(-99, 99, 2))}", False),
    (c("n").ne_missing(1), "n IS DISTINCT FROM 1", False),
    (c("n") > 1.5, "n > 1.5", False),
    (c("small") < 2**40, f"small < {2**40}", False),
    (c("real") == 0.0, "real = 0", False),
    (c("real") >= NAN, "real >= 'nan'", False),
    (c("text") == "${x}", "text = '${x}'", False),
    (c("text") == "a\nb", "text = 'a\nb'", False),
    (c("text").str.starts_with("a"), "text LIKE 'a%'", False),
    (c("price") > Decimal("1.499"), "price > 1.499", False),
    (c("wide") >= Decimal(10**27), f"wide >= {10**27}", False),
    (
        c("instant").dt.convert_time_zone("Asia/Tokyo") < GAP.replace(tzinfo=ZoneInfo("Asia/Tokyo")),
        "day < 'infinity'",
        False,
    ),
    (c("pair").struct.field("x").is_null(), "pair.x = 1", False),
    (c("pair").is_null(), "pair IS NULL", False),
]


@pytest.fixture(scope="module", params=[FORMATS[0], pytest.param(FORMATS[1], marks=pytest.mark.long)])
def scan(request, server):
    lake = lakerun.connect(server.url)
    name = ServedTable(server, request.param).name
    lake.write(name, ROWS, format=request.param, partition_by="small")
    return lake.scan(name, time_zone="Europe/Oslo")


@pytest.fixture(scope="module")
def duck():
    with duckdb.connect() as connection:
        connection.from_arrow(ROWS).create("whole")
        yield connection


@pytest.fixture
def fetched(monkeypatch):
    """The batches that the server has sent."""
    batches = []
    original = reads.Split._batches

    def recording(split):
        for batch in original(split):
            batches.append(batch)
            yield batch

    monkeypatch.setattr(reads.Split, "_batches", recording)
    return batches


def assert_same_in_polars(scan, query):
    assert_frame_equal(query(scan.to_polars()).collect(), query(pl.LazyFrame(ROWS)).collect(), check_row_order=False)


def assert_same_in_duckdb(scan, duck, sql):
    scan.to_duckdb(duck).create_view("scanned")
    found, expected = (duck.sql(sql.replace("TABLE", name)).fetchall() for name in ("scanned", "whole"))
    assert sorted(found, key=repr) == sorted(expected, key=repr)


@pytest.mark.parametrize(
    ("predicate", "sql", "is_pushed"),
    [pytest.param(*it, id=it[1][:40], marks=[pytest.mark.long] if at % 2 else []) for at, it in enumerate(FILTERS)],
)
def test_a_filter_gives_the_engines_own_rows(scan, duck, fetched, predicate, sql, is_pushed):
    assert_same_in_polars(scan, lambda frame: frame.filter(predicate).select("id"))
    by_polars = sum(map(len, fetched))
    assert_same_in_duckdb(scan, duck, f"SELECT id FROM TABLE WHERE {sql}")
    by_duckdb = sum(map(len, fetched)) - by_polars

    if is_pushed:
        assert by_polars < len(ROWS)
        assert by_duckdb < len(ROWS)


@pytest.mark.long
def test_filters_that_are_combined_at_random_give_the_engines_own_rows(scan, duck):
    chance = random.Random(1)

    def combined(depth):
        if depth == 0:
            return chance.choice(FILTERS)[:2]
        (left, left_sql), (right, right_sql) = combined(depth - 1), combined(chance.randrange(depth))
        both = (left & right, f"({left_sql}) AND ({right_sql})")
        predicate, sql = chance.choice([both, (left | right, f"({left_sql}) OR ({right_sql})")])
        return chance.choice([(predicate, sql), (~predicate, f"NOT ({sql})")])

    for _ in range(40):
        predicate, sql = combined(chance.randint(1, 3))
        assert_same_in_polars(scan, lambda frame, predicate=predicate: frame.filter(predicate).select("id"))
        assert_same_in_duckdb(scan, duck, f"SELECT id FROM TABLE WHERE {sql}")


def test_only_the_columns_of_a_query_are_fetched(scan, duck, fetched):
    assert_same_in_polars(scan, lambda frame: frame.filter(c("n") == 1).select("text"))
    assert_same_in_duckdb(scan, duck, "SELECT text FROM TABLE WHERE n = 1")

    assert {frozenset(batch.schema.names) for batch in fetched} == {frozenset({"n", "text"})}


def test_whole_queries(scan, duck):
    assert_same_in_polars(scan, lambda frame: frame)
    assert_same_in_polars(scan, lambda frame: frame.select(pl.len()))
    assert_same_in_polars(scan, lambda frame: frame.filter(c("n") > 0).sort("id").head(3))
    assert_same_in_polars(scan, lambda frame: frame.filter(c("id") > 99))
    assert_same_in_duckdb(scan, duck, "SELECT count(*) FROM TABLE")
    assert_same_in_duckdb(scan, duck, "SELECT id FROM TABLE ORDER BY id DESC LIMIT 3")
    assert_same_in_duckdb(scan, duck, "SELECT a.id, b.id FROM TABLE a JOIN TABLE b ON a.id = b.n WHERE b.small = 7")
    assert len(scan.to_duckdb(duck).limit(2).fetchall()) == 2


def test_a_limit_before_a_filter_counts_the_rows_that_fail_it(scan):
    first = pa.table(pickle.loads(pickle.dumps(scan)))["id"].to_pylist()[:5]

    found = scan.to_polars().head(5).filter(c("id") != first[0]).collect()

    assert found["id"].to_list() == first[1:]


def test_a_scan_has_its_own_filter_and_version(lake, iceberg):
    first = lake.write(iceberg.name, rows(1, 2, 3, 4))
    pinned = lake.scan(iceberg.name, version=first.version, columns="id", filter="id = 1 OR id > 2 -- not 2")
    newest = lake.scan(iceberg.name)

    lake.write(iceberg.name, rows(5), "append")

    assert pinned.to_polars().filter(c("id") > 1).collect().to_dict(as_series=False) == {"id": [3, 4]}
    assert newest.to_duckdb().max("id").fetchall() == [(5,)]


def test_a_failed_read_fails_the_query(lake, iceberg):
    lake.write(iceberg.name, {"id": pa.array([1], pa.int32())})
    scan = lake.scan(iceberg.name)

    lake.alter_table(iceberg.name, "ALTER COLUMN id TYPE bigint")

    with pytest.raises(duckdb.Error, match="columns have changed"):
        scan.to_duckdb().fetchall()
    with pytest.raises((errors.SchemaMismatch, pl.exceptions.ComputeError), match="columns have changed"):
        scan.to_polars().collect()


def test_a_limit_gives_the_first_rows_and_fetches_no_later_split(lake, iceberg, fetched):
    for start in (0, 3, 6):
        lake.write(iceberg.name, rows(*range(start, start + 3)), "append")

    assert lake.read(iceberg.name, limit=0) == rows(1).slice(0, 0)
    assert not fetched
    assert lake.read(iceberg.name, limit=4)["id"].to_pylist() == [0, 1, 2, 3]
    assert sum(map(len, fetched)) < 9
    assert lake.read(iceberg.name, limit=2, filter="id > 4")["id"].to_pylist() == [5, 6]
    assert lake.read(iceberg.name, limit=99).num_rows == 9
    assert lake.plan(iceberg.name, splits=3).to_reader(5).read_all()["id"].to_pylist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="limit"):
        lake.read(iceberg.name, limit=-1)


def test_columns_of_other_types_and_with_odd_names(lake, iceberg):
    ids = [uuid.UUID(int=1), uuid.UUID(int=2**127)]
    lake.write(iceberg.name, {"uuid": ids, "bytes": [b"\xff", b""], "a.b": [1, 2], "it's `so`": [1, 2], "${x}": [1, 2]})
    scan = lake.scan(iceberg.name)

    for name in ("a.b", "it's `so`", "${x}"):
        assert scan.to_duckdb().filter(f'"{name}" = 2').select("uuid").fetchall() == [(ids[1].bytes,)]
        assert scan.to_polars().filter(c(name) == 2).select("bytes").collect().rows() == [(b"",)]
    assert scan.to_duckdb().filter("bytes > ''").select('"a.b"').fetchall() == [(1,)]
    assert scan.to_polars().collect().height == 2


def test_a_variant_is_scanned(lake, iceberg):
    schema = pa.schema([("id", pa.int64()), lakerun.variants.field("body")])
    lake.write(iceberg.name, {"id": [1, 2], "body": ['{"a": 1}', '{"a": 2}']}, schema=schema)
    scan = lake.scan(iceberg.name)

    assert scan.to_duckdb().filter("id = 2").select("body.a::int").fetchall() == [(2,)]
    assert scan.to_polars().filter(c("id") == 2).collect().shape == (1, 2)


def test_a_filter_in_duckdb_prints_nothing(lake, iceberg, capfd):
    lake.write(iceberg.name, {"id": [0, 1]})

    assert lake.scan(iceberg.name).to_duckdb().filter("id > 0").fetchall() == [(1,)]
    assert capfd.readouterr().err == ""
