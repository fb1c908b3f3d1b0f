"""Appends, replacements, types and schema changes."""

import datetime
import decimal
import re

import dlt
import pyarrow as pa
import pytest
from dlt.pipeline.exceptions import PipelineStepFailed

import lakerun.dlt
from harness import REPO, readers

pytestmark = pytest.mark.in_turn("kind")


def test_a_load_of_many_files_is_one_commit_with_its_new_columns(scene):
    first = scene.run([{"id": n, "tags": [n]} for n in range(5)])
    second = scene.run([{"id": 5}, {"id": 6}, {"id": 7, "city": "Oslo"}, {"id": "eight"}])

    assert len(first.load_packages[0].jobs["completed_jobs"]) > 4
    old = [(n, None, None) for n in range(7)]
    assert scene.rows("id", "city", "id__v_text") == [*old, (7, "Oslo", None), (None, None, "eight")]
    assert scene.rows("value", table="items__tags") == list(range(5))
    assert scene.load_ids() == first.loads_ids + second.loads_ids
    assert scene.load_ids("items__tags") == first.loads_ids
    assert scene.rows("load_id", table="_dlt_loads") == first.loads_ids + second.loads_ids


def test_a_replacement_is_one_commit_and_empties_nested_tables(scene):
    first = scene.run([{"id": 1, "tags": ["a"]}], write_disposition="replace")
    second = scene.run([{"id": n, "city": "Oslo"} for n in (2, 3, 4)], write_disposition="replace")

    assert scene.rows("id", "city") == [(2, "Oslo"), (3, "Oslo"), (4, "Oslo")]
    assert scene.rows("value", table="items__tags") == []
    assert scene.load_ids() == first.loads_ids + second.loads_ids


@pytest.mark.long
def test_a_replacement_with_no_rows(scene):
    scene.run([], write_disposition="replace")
    scene.run([{"id": 1}], write_disposition="replace")
    scene.run([], write_disposition="replace")

    assert scene.rows("id") == []


@pytest.mark.long
def test_dlts_types(scene):
    row = {
        "text": "é",
        "whole": 2**63 - 1,
        "real": 0.1,
        "flag": True,
        "at": datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC),
        "local": datetime.datetime(2026, 1, 2, 3, 4),
        "day": datetime.date(2026, 1, 2),
        "price": decimal.Decimal("12.345"),
        "raw": b"\x00\xff",
    } | ({} if scene.format == "delta" else {"time": datetime.time(9, 30)})
    columns = {"body": {"data_type": "json"}, "local": {"data_type": "timestamp", "timezone": False}}

    scene.run([row | {"body": {"a": [1]}}], columns=columns)

    readers.assert_same_rows(scene.read().select([*row, "body"]), [row | {"body": '{"a":[1]}'}])


@pytest.mark.long
def test_arrow_tables_keep_their_nested_types_which_can_grow(scene):
    scene.run(pa.table({"id": pa.array([1], pa.int32()), "place": [{"city": "Oslo"}], "tags": [["a"]]}))
    scene.run(pa.table({"id": [2], "place": [{"city": "Lima", "zip": 7}]}))

    assert scene.rows("id", "place", "tags") == [
        (1, {"city": "Oslo", "zip": None}, ["a"]),
        (2, {"city": "Lima", "zip": 7}, None),
    ]


@pytest.mark.long
def test_nanoseconds_are_cut_only_when_that_is_asked_for(iceberg):
    rows = pa.table({"at": pa.array([1_001], pa.timestamp("ns", "UTC"))})
    with pytest.raises(PipelineStepFailed, match="BAD_VALUE"):
        iceberg.run(rows)

    iceberg.pipeline(truncate_timestamps=True).load()

    assert iceberg.rows("at") == [datetime.datetime(1970, 1, 1, 0, 0, 0, 1, datetime.UTC)]


@pytest.mark.long
def test_a_resource_chooses_its_format_and_partitions(iceberg):
    iceberg.run([{"day": "a", "n": 1}], table_format="delta", columns={"day": {"partition": True}})

    (file,) = readers.live_files("delta", iceberg.location("items"))
    assert file.parent.name == "day=a"


@pytest.mark.long
def test_a_bad_value_in_one_table_changes_no_table(scene):
    lake = lakerun.connect(scene.server.url)
    lake.write(scene.name("stock"), {"n": [1]}, format=scene.format)

    with pytest.raises(PipelineStepFailed, match=r"stock: BAD_VALUE.*many"):
        scene.run([dlt.resource([{"id": 1}], name="items"), dlt.resource([{"n": "many"}], name="stock")], None)

    assert scene.tables() == {"stock", "_dlt_version"}
    assert list(lake.runs(state="open")) == []
    scene.pipeline().abort_packages()
    scene.run([{"id": 2}])
    assert scene.rows("id") == [2]


@pytest.mark.long
@pytest.mark.parametrize(("refresh", "has_old_column"), [("drop_data", True), ("drop_sources", False)])
def test_refresh(scene, refresh, has_old_column):
    scene.run([{"id": 1, "old": 1, "tags": ["a"]}], write_disposition="merge", primary_key="id")
    scene.run([{"id": 2}, {"id": 3}, {"id": 2}], write_disposition="merge", primary_key="id", refresh=refresh)

    assert scene.rows("id") == [2, 3]
    assert ("old" in scene.read().column_names) == has_old_column
    if has_old_column:
        assert scene.rows("value", table="items__tags") == []
    else:
        assert "items__tags" not in scene.tables()


@pytest.mark.long
def test_emptying_and_dropping_a_dataset(scene):
    scene.run([{"id": 1}])

    with scene.pipeline(purge=True).destination_client() as client:
        client.initialize_storage(truncate_tables=["items", "missing"])
        assert scene.rows("id") == []
        client.drop_storage()
        assert not client.is_storage_initialized()


@pytest.mark.long
def test_a_name_cannot_be_a_path(iceberg):
    with pytest.raises(PipelineStepFailed, match="cannot hold a slash"):
        iceberg.pipeline(naming_convention="direct").run([{"id": 1}], table_name="items", dataset_name="a/b")


@pytest.mark.long
def test_settings_and_a_token_come_from_dlts_configuration(start_server, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("job dummy-token-of-the-job\n")
    server = start_server(config=f"auth.tokens_file = '{tmp_path}/tokens'\nprincipals.job.admin = ['*']")
    monkeypatch.setenv("DESTINATION__LAKERUN__CREDENTIALS__URL", server.url)
    monkeypatch.setenv("DESTINATION__LAKERUN__CREDENTIALS__TOKEN", "dummy-token-of-the-job")
    monkeypatch.setenv("DESTINATION__LAKERUN__TABLE_FORMAT", "delta")

    pipeline = dlt.pipeline("configured", destination="lakerun.dlt.destination", dataset_name="shop")
    info = pipeline.run([{"id": 1}], table_name="items")
    dlt.attach("configured").run([{"id": 2}], table_name="items")

    assert sorted(readers.read_delta(server.warehouse / "shop/items")["id"].to_pylist()) == [1, 2]
    assert "dummy-token" not in f"{info} {pipeline.destination!r} {pipeline.last_trace.asdict()}"


@pytest.mark.long
def test_the_example_in_the_docs(server):
    (example,) = re.findall(r"```python\n(.*?)```", (REPO / "docs/dlt.md").read_text(), re.DOTALL)

    exec(example.replace("127.0.0.1:50051", server.address), {"__name__": __name__})

    assert sorted(readers.read_iceberg(server.warehouse / "shop/orders")["id"].to_pylist()) == [1, 2]
    assert readers.read_iceberg(server.warehouse / "shop/orders__lines").num_rows == 3
