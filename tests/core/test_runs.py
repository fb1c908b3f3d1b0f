"""A run's life: commit, abort, empty runs, what the commit records, and listing."""

import datetime
import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from core import rival
from harness import readers, reason, refused
from harness.note_rows import SCHEMA, rows
from harness.runs import await_attempts
from harness.tables import ServedTable


def test_a_run_describes_itself_with_every_field(table, client):
    begun = client.call("BeginRun", table=table.ref, pipeline="nightly", idempotency_key="k")
    created, expires = (datetime.datetime.fromisoformat(begun.pop(key)) for key in ("created_at", "expires_at"))
    run = begun.pop("run_id")

    assert round((expires - created).total_seconds() / 60) == 60
    assert readers.local(begun.pop("location")) == table.path
    assert begun == {
        "state": "open",
        "table": {"name": table.name, "path": "", "format": table.fmt},
        "mode": "error_if_exists",
        "version": None,
        "rows": "0",
        "files": "0",
        "bytes": "0",
        "skipped": False,
        "merged": None,
        "report": None,
        "task": "",
        "streams": [],
        "pipeline": "nightly",
        "idempotency_key": "k",
        "error": "",
        "finished_at": "",
        "schema": "",
        "warnings": [],
        "replayed": False,
    }

    client.put(run, "s", rows(1, 2))
    done = client.commit(run)

    assert done == client.get(run)
    assert (done["state"], done["expires_at"]) == ("committed", "")
    assert datetime.datetime.fromisoformat(done["finished_at"]).tzinfo
    attempt = {"attempt": "1", "state": "sealed", "rows": "2", "error": ""}
    assert done["streams"] == [{"name": "s", "attempt": "1", "rows": "2", "attempts": [attempt]}]


def test_a_new_table_is_iceberg_v2_in_the_hadoop_layout(iceberg, client):
    assert client.write(iceberg.name, rows(1))["table"]["format"] == "iceberg"

    assert list(iceberg.commit_files()) == [1]
    assert (iceberg.log_dir / "version-hint.text").read_text() == "1"
    assert json.loads(iceberg.commit_files()[1].read_text())["format-version"] == 2
    iceberg.assert_ids(1)


def test_an_existing_table_is_found_by_name_path_and_uri(table, client):
    table.write(rows(0))

    for i, ref in enumerate([{"name": table.name}, {"path": str(table.path)}, {"path": f"{table.path.as_uri()}/"}]):
        assert client.write(ref, rows(i + 1))["table"]["format"] == table.fmt

    table.assert_ids(0, 1, 2, 3)


def test_a_table_is_never_written_in_the_other_format(table):
    table.write(rows(1))
    wrong = ServedTable(table.server, {"iceberg": "delta", "delta": "iceberg"}[table.fmt], table.name)

    with refused(["INVALID_REQUEST", "UNSUPPORTED_TABLE"]):
        wrong.write(rows(2))

    assert not wrong.exists()


def test_the_commit_records_the_run_and_its_properties(table):
    done = table.write(rows(1), pipeline="nightly", properties={"source": "erp é"})

    (commit,) = table.commits()
    assert commit["lakerun.run-id"] == done["run_id"]
    assert (commit["lakerun.pipeline"], commit["source"]) == ("nightly", "erp é")


def test_a_property_cannot_forge_the_commit(table):
    for key in ("lakerun.run-id", "operation", {"iceberg": "total-records", "delta": "timestamp"}[table.fmt]):
        with refused("INVALID_REQUEST", key):
            table.begin(properties={key: "1"})


def test_iceberg_summaries_keep_their_totals(iceberg):
    runs = [iceberg.write(rows(1, 2)), iceberg.write(rows(3)), iceberg.write(rows(4, 5, 6, 7), "overwrite")]

    keys = ("operation", "added-records", "total-records", "added-data-files", "total-data-files")
    commits = iceberg.commits()
    assert [tuple(commit[key] for key in keys) for commit in commits] == [
        ("append", "2", "2", "1", "1"),
        ("append", "1", "3", "1", "2"),
        ("overwrite", "4", "4", "1", "1"),
    ]
    assert (commits[2]["deleted-records"], commits[2]["deleted-data-files"]) == ("3", "2")
    assert int(commits[1]["total-files-size"]) == int(runs[0]["bytes"]) + int(runs[1]["bytes"])
    assert commits[2]["total-files-size"] == runs[2]["bytes"]


def test_delta_commits_describe_their_operation(delta):
    delta.write(rows(1, 2))
    delta.write(rows(3))
    delta.write(rows(4, 5, 6), "overwrite")

    described = [
        (commit["operation"], commit["operationParameters"]["mode"], int(commit["operationMetrics"]["numOutputRows"]))
        for commit in delta.commits()[1:]
    ]
    assert described == [("WRITE", "Append", 1), ("WRITE", "Overwrite", 3)]


def test_table_properties_are_set_only_at_creation(table):
    table.write(rows(1), table_properties={"team": "sales"})
    table.write(rows(2), table_properties={"team": "other"})

    assert table.properties()["team"] == "sales"


def test_concurrent_repeats_of_a_commit_make_one_version(table, client):
    run = table.stage(rows(1))

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: client.commit(run, expected_streams=1), range(8)))

    assert results == [results[0]] * 8
    assert len(table.commits()) == 1
    table.assert_ids(1)


def test_abort_deletes_its_files_before_it_replies_and_no_others(table, client):
    table.write(rows(1))
    bystander = table.stage(rows(2))
    before = table.data_paths(), table.commit_files()
    run = table.stage(rows(3))
    client.put(run, "part-0", rows(4))

    aborted = client.abort(run, reason="changed my mind")

    assert (table.data_paths(), table.commit_files()) == before
    assert (aborted["state"], aborted["rows"]) == ("aborted", "0")
    assert "changed my mind" in aborted["error"]
    assert client.abort(run, reason="again") == aborted
    client.commit(bystander)
    table.assert_ids(1, 2)


def test_a_failed_first_run_leaves_no_table(table, client):
    client.abort(table.stage(rows(1, 2), partition_by=["id"]))

    assert [file for file in table.path.rglob("*") if file.is_file()] == []
    table.write(pa.table({"other": ["shape"]}), "error_if_exists")
    table.assert_rows([{"other": "shape"}])


def test_an_aborted_run_takes_nothing_more(table, client):
    run = table.begin()
    flying = client.upload(run, "s", SCHEMA).write(rows(1))
    await_attempts(client, run, "open", stream="s")
    client.abort(run)

    with refused("WRONG_STATE"):
        flying.seal()
    with refused("WRONG_STATE"):
        client.put(run, "s", rows(1))
    for action in ("CommitRun", "RenewRun"):
        with refused("WRONG_STATE"):
            client.call(action, run_id=run)
    table.await_no_orphans()


def test_a_committed_run_cannot_be_aborted(table, client):
    run = table.write(rows(1))["run_id"]

    with refused("WRONG_STATE"):
        client.abort(run)

    table.assert_ids(1)


def test_of_a_racing_commit_and_abort_exactly_one_wins(table, client):
    table.write(rows(-1))
    expected = [-1]
    with ThreadPoolExecutor(2) as pool:
        for turn in range(12):
            run = table.stage(rows(turn))
            order = [client.commit, client.abort][:: 1 if turn % 2 else -1]
            calls = {call: pool.submit(call, run) for call in order}
            (lost,) = [future.exception() for future in calls.values() if future.exception()]
            assert reason(lost) == "WRONG_STATE"
            committed = not calls[client.commit].exception()
            assert client.get(run)["state"] == ("committed" if committed else "aborted")
            expected += [turn] * committed

    table.assert_ids(*expected)
    table.await_no_orphans()


@pytest.mark.parametrize("sealed_stream", [False, True])
def test_an_empty_append_makes_no_version(table, client, sealed_stream):
    table.write(rows(1))
    before = table.commit_files(), table.data_paths()

    done = client.commit(table.stage(rows()) if sealed_stream else table.begin())

    assert (done["state"], done["version"], done["skipped"]) == ("committed", None, False)
    assert (table.commit_files(), table.data_paths()) == before


@pytest.mark.parametrize("source", ["begin", "stream"])
def test_an_empty_run_with_a_schema_creates_the_table(table, client, source):
    client.commit(table.begin(schema=SCHEMA) if source == "begin" else table.stage(rows()))

    assert (table.read().column_names, table.read().num_rows) == (["id", "note"], 0)
    table.write(rows(1))
    table.assert_ids(1)


def test_an_empty_run_with_no_schema_cannot_create_the_table(table, client):
    run = table.begin()

    with refused("INCOMPLETE_RUN"):
        client.commit(run, expected_streams=0)

    client.put(run, "s", rows(1))
    client.commit(run)
    table.assert_ids(1)


@pytest.mark.parametrize("sealed_stream", [False, True])
def test_emptying_a_table_must_be_explicit(table, client, sealed_stream):
    table.write(rows(1))
    run = table.begin("overwrite")
    with refused("INCOMPLETE_RUN"):
        client.commit(run)
    table.assert_ids(1)

    if sealed_stream:
        client.put(run, "s", rows())
        client.commit(run)
    else:
        client.commit(run, expected_streams=0)

    assert table.read().num_rows == 0


def test_the_first_attempt_fixes_a_new_tables_schema(table, client):
    run = table.stage(rows(1))
    client.put(run, "reordered", rows(2).select(["note", "id"]))
    with refused("SCHEMA_MISMATCH", "extra"):
        client.put(run, "reordered", rows(3).append_column("extra", [[1]]))

    client.commit(run, expected_streams=2)

    assert len(table.commit_files()) == 1
    assert table.read().column_names == ["id", "note"]
    table.assert_ids(1, 2)


def test_a_schema_in_begin_run_outranks_the_first_stream(table):
    table.write(pa.table({"id": pa.array([1], pa.int8())}), schema=SCHEMA)

    assert table.read().schema.field("id").type == pa.int64()
    table.assert_rows([{"id": 1, "note": None}])


def test_a_table_replaced_behind_the_servers_back_is_read_afresh(table, other_server):
    table.write(rows(1))
    table.path.rename(table.path.with_name(table.path.name + "_old"))
    table.via(other_server).write(rows(2))
    rival.append(table, rows(3))

    table.write(rows(4))

    table.assert_ids(2, 3, 4)


def test_listing_filters_and_pages_newest_first(table, client):
    committed = table.write(rows(1), pipeline=table.name)["run_id"]
    aborted = client.abort(table.begin())["run_id"]
    opened = [table.stage(rows(2)) for _ in range(3)]
    ServedTable(table.server, table.fmt).begin()

    def listed(**filters):
        return [run["run_id"] for run in client.call("ListRuns", **filters)["runs"]]

    assert listed(table=table.ref, state="open") == opened[::-1]
    assert listed(table=table.ref, state="aborted") == [aborted]
    assert listed(pipeline=table.name) == [committed]
    pages, token = [], ""
    while token or not pages:
        page = client.call("ListRuns", table={"name": table.name}, page_size=2, page_token=token)
        assert not any(run["streams"] for run in page["runs"])
        pages.append([run["run_id"] for run in page["runs"]])
        token = page["next_page_token"]
    assert pages == [[opened[2], opened[1]], [opened[0], aborted], [committed]]
