"""Merges. dlt's own SQL, run on DuckDB, says what each must leave."""

import random

import dlt
import duckdb
import pyarrow as pa
import pytest
from dlt.pipeline.exceptions import PipelineStepFailed

from harness import readers

pytestmark = pytest.mark.in_turn("kind")

UPSERT = {"disposition": "merge", "strategy": "upsert"}
DELETES = {"gone": {"hard_delete": True, "data_type": "bool"}}
LATEST = {"seen": {"dedup_sort": "desc"}}
CASES = {
    "primary key": {"primary_key": "id", "columns": DELETES | LATEST},
    "compound key": {"primary_key": ["id", "day"], "columns": {"seen": {"dedup_sort": "asc"}}},
    "merge key": {"merge_key": "day", "columns": DELETES},
    "both keys": {"primary_key": "id", "merge_key": "day", "columns": LATEST | {"note": {"hard_delete": True}}},
    "no key": {"columns": DELETES},
    "upsert": {"primary_key": "id", "write_disposition": UPSERT},
    "insert only": {"primary_key": "id", "write_disposition": {"disposition": "merge", "strategy": "insert-only"}},
}


def test_a_merge_replaces_whole_rows_with_their_nested_rows(scene):
    hints = {"write_disposition": "merge", "primary_key": "id", "columns": DELETES | LATEST}
    first = scene.run([{"id": n, "seen": 1, "city": "Oslo", "tags": [f"old {n}"]} for n in (1, 2, 3)], **hints)
    changes = [
        {"id": 1, "seen": 3, "tags": ["new"], "zip": 7},
        {"id": 2, "seen": 2, "gone": True, "tags": ["deleted"]},
        {"id": 1, "seen": 2, "tags": ["late"]},
    ]
    second = scene.run(changes, **hints)

    assert scene.rows("id", "city", "zip") == [(1, None, 7), (3, "Oslo", None)]
    assert scene.rows("value", table="items__tags") == ["new", "old 3"]
    assert scene.load_ids() == scene.load_ids("items__tags") == first.loads_ids + second.loads_ids


def random_rows(dice, load, has_duplicates):
    ids = dice.choices(range(6), k=6) if has_duplicates else dice.sample(range(6), 4)
    rows = [{"id": id, "day": dice.randrange(load, load + 3), "seen": 10 * load + n} for n, id in enumerate(ids)]
    for row in rows:
        mark = row["seen"]
        lines = [{"mark": mark, "parts": [mark] * dice.randrange(1, 3)} for _ in range(dice.randrange(1, 3))]
        row |= {"lines": lines if load < 2 else [], "gone": dice.choice([True, False, None, None])}
        row |= dice.choice([{}, {}, {"note": "x"}, {f"new_{load}": mark}])
    dice.shuffle(rows)
    return rows


def assert_same_as_duckdb(scene, loads, hints, tables):
    file = str(scene.folder / "reference.duckdb")
    reference = dlt.pipeline("reference", destination=dlt.destinations.duckdb(file), dataset_name="shop")
    for rows in loads:
        for pipeline in (reference, scene.pipeline()):
            pipeline.run(dlt.resource([rows], name="items", **{"write_disposition": "merge"} | hints))
        with duckdb.connect(file) as database:
            for table in tables:
                expected = database.sql(f"SELECT * FROM shop.{table}").to_arrow_table()
                columns = [name for name in expected.column_names if not name.endswith("_id")]
                readers.assert_same_rows(scene.read(table).select(columns), expected.select(columns))


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_nested_tables_end_as_in_duckdb(scene, case):
    dice = random.Random(case)
    loads = [random_rows(dice, load, "write_disposition" not in CASES[case]) for load in range(3)]

    assert_same_as_duckdb(scene, loads, CASES[case], ["items", "items__lines", "items__lines__parts"])


@pytest.mark.long
@pytest.mark.parametrize("hints", [{"merge_key": "day"}, {"primary_key": "id"}], ids=str)
def test_arrow_tables_end_as_in_duckdb(scene, hints):
    loads = [pa.table({"id": [1, 2, 3], "day": [1, 1, 2]}), pa.table({"id": [2, 4], "day": [1, 3], "new": ["a", "b"]})]

    assert_same_as_duckdb(scene, loads, hints, ["items"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("disposition", "message"),
    [
        ({"strategy": "scd2"}, "`scd2` merge strategy not supported"),
        ({"strategy": "cdc"}, "`cdc` merge strategy not supported"),
        ({"source_filter": "id > 1"}, "no merge option `source_filter`"),
        ({"destination_scope": "id > 1"}, "no merge option `destination_scope`"),
        ({"strategy": "upsert", "skip_unchanged_rows": True}, "no merge option `skip_unchanged_rows`"),
        ({"strategy": "upsert"}, "nested rows cannot be told apart"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(iceberg, disposition, message):
    rows = [{"id": 1, "tags": ["a", "b"]}, {"id": 1, "tags": ["c"]}]

    with pytest.raises(PipelineStepFailed, match=message):
        iceberg.run(rows, primary_key="id", write_disposition={"disposition": "merge"} | disposition)

    assert iceberg.tables() <= {"_dlt_version"}


@pytest.mark.long
def test_a_merge_after_appends(iceberg):
    iceberg.run([{"id": 1, "tags": ["a"]}, {"id": 1, "tags": ["b"]}])
    iceberg.run([{"id": 1, "tags": ["c"]}], write_disposition="merge", primary_key="id")
    assert (iceberg.rows("id"), iceberg.rows("value", table="items__tags")) == ([1], ["c"])

    deep = [{"id": 1, "lines": [{"parts": [1]}]}]
    iceberg.run(deep, "deep")
    with pytest.raises(PipelineStepFailed, match="deep__lines__parts cannot be merged"):
        iceberg.run(deep, "deep", write_disposition="merge", primary_key="id")


@pytest.mark.parametrize("key", [5, pytest.param(None, marks=pytest.mark.long)])
def test_a_merge_key_spares_a_stored_row_that_shares_its_primary_key_with_a_replaced_one(scene, key):
    stored = [(1, 3, "same key"), (key, 1, "same day"), (key, 2, "spared")]
    scene.run([{"id": id, "day": day, "tags": [tag]} for id, day, tag in stored])

    hints = {"write_disposition": "merge", "primary_key": "id", "merge_key": "day"}
    scene.run(dlt.resource([{"id": 1, "day": 1, "tags": ["new"]}], name="items", **hints))

    assert scene.rows("id", "day") == [(1, 1), (key, 2)]
    assert scene.rows("value", table="items__tags") == ["new", "spared"]
