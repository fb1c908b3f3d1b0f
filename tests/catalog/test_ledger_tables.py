"""Writing, maintaining, altering, renaming and dropping the tables of a ledger catalog."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

from catalog.deployment import SETUPS, deploy
from catalog.protocol import fails
from harness import refused
from harness.fixtures import minio as minio
from harness.fixtures import postgres as postgres
from harness.pipes import events
from harness.readers import local
from harness.rows import rows
from harness.tables import fresh

BY_ID = {"merge": {"keys": ["id"]}}


@pytest.fixture(scope="module", params=SETUPS)
def lake(request, tmp_path_factory):
    with deploy(request, tmp_path_factory.mktemp("ledger")) as deployment:
        yield deployment


@pytest.fixture
def namespace():
    return fresh()


@pytest.fixture
def name(namespace):
    return f"{namespace}.t"


def parts(lake, name):
    return {row["id"]: row["part"] for row in lake.table(name).scan().to_arrow().to_pylist()}


def test_a_table_appears_with_its_first_commit_in_a_folder_of_its_own(lake, namespace, name):
    run_id = lake.client.stage(name, rows([1]))
    assert name not in lake.names()

    lake.client.commit(run_id)

    table = lake.table(name)
    assert name in lake.names()
    assert lake.key(table.location()) == f"{lake.prefix}/{namespace}/t-{table.metadata.table_uuid}"
    assert lake.ids(name) == [1]


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("append", {}, [1, 2, 2, 3, 3]),
        ("overwrite", {}, [2, 3]),
        ("merge", BY_ID, [1, 2, 3]),
        ("overwrite_partitions", {}, [1, 2, 2, 3]),
        ("ignore", {}, [1, 2, 3]),
    ],
)
def test_each_mode(lake, name, mode, options, expected):
    lake.client.write(name, pa.concat_tables([rows([1, 2]), rows([3], "b")]), partition_by=["part"])

    lake.client.write(name, rows([2, 3], "b"), mode, **options)

    assert lake.ids(name) == expected


@pytest.mark.parametrize("style", ["merge-on-read", "copy-on-write"])
def test_each_statement(lake, name, style):
    sql = lake.client.sql
    modes = ", ".join(f"'write.{verb}.mode' = '{style}'" for verb in ("delete", "update", "merge"))
    sql(f"CREATE TABLE {name} (id BIGINT, part STRING) TBLPROPERTIES ({modes})")
    assert lake.ids(name) == []

    sql(f"INSERT INTO {name} VALUES (1, 'a'), (2, 'a'), (3, 'a')")
    sql(f"UPDATE {name} SET part = 'u' WHERE id = 1")
    sql(f"DELETE FROM {name} WHERE id = 2")
    merge = "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    sql(f"MERGE INTO {name} t USING new s ON t.id = s.id {merge}", {"new": rows([3, 4], "m")})
    sql(f"CREATE TABLE {name}2 AS SELECT * FROM {name}")
    sql(f"CREATE OR REPLACE TABLE {name} AS SELECT * FROM {name} WHERE id > 1")

    assert parts(lake, f"{name}2") == {1: "u", 3: "m", 4: "m"}
    assert parts(lake, name) == {3: "m", 4: "m"}


def test_a_pipe_creates_a_table_and_merges_into_it(lake, namespace, name):
    lake.client.call("CreatePipe", name=namespace, mode="merge", mapping=f"src.%,{namespace}.% KeyColumns(id)")

    lake.client.producer(namespace).send(events(1, rows([1, 2]))).close()
    lake.client.producer(namespace).send(events(3, rows([2, 3], "b"), op=["update", "insert"])).close()

    assert parts(lake, name) == {1: "a", 2: "b", 3: "b"}


def test_an_aborted_creation_leaves_nothing(lake, namespace, name):
    run_id = lake.client.stage(name, rows([1]))
    assert lake.store.keys(f"{lake.prefix}/{namespace}")

    lake.client.abort(run_id)

    assert lake.store.keys(f"{lake.prefix}/{namespace}") == []
    assert name not in lake.names()


def test_delta_is_refused(lake, name):
    with refused("INVALID_REQUEST", "Iceberg tables only"):
        lake.client.begin({"name": name, "format": "delta"})


def test_maintenance_leaves_what_the_newest_version_needs(lake, name):
    for n in range(4):
        lake.client.write(name, rows([n]))
    location = lake.location(name)
    lake.store.put(f"{lake.key(location)}/data/stray.parquet", b"stray")

    lake.maintain("RewriteManifests", name)
    lake.maintain("DeleteRows", name, filter="id = 0")
    lake.maintain("CompactTable", name)
    lake.clean_up(name)

    table = lake.table(name)
    assert len(table.snapshots()) == 1
    assert lake.files(location, ".parquet") == [lake.key(task.file.file_path) for task in table.scan().plan_files()]
    assert len([key for key in lake.files(location) if "_lakerun_pointer" in key]) == 1
    assert lake.ids(name) == [1, 2, 3]


def test_restore_and_fast_forward(lake, name):
    first = lake.client.write(name, rows([1]))["version"]
    lake.client.write(name, rows([2]))

    lake.maintain("RestoreTable", name, version=first)
    lake.client.sql(f"ALTER TABLE {name} CREATE BRANCH audit")
    lake.client.write(name, rows([3]), branch="audit")
    assert lake.ids(name) == [1]
    lake.maintain("FastForward", name, branch="audit")

    assert lake.ids(name) == [1, 3]


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_old_metadata_files_go_after_each_commit_if_the_table_says_so(lake, name, codec):
    properties = {
        "write.metadata.delete-after-commit.enabled": "true",
        "write.metadata.previous-versions-max": "1",
        "write.metadata.compression-codec": codec,
    }
    for n in range(5):
        lake.client.write(name, rows([n]), table_properties=properties)

    table = lake.table(name)
    kept = [table.metadata.metadata_log[0].metadata_file, table.metadata_location]
    assert lake.files(table.location(), ".metadata.json") == [lake.key(uri) for uri in kept]
    assert lake.ids(name) == [0, 1, 2, 3, 4]


def test_alterations(lake, name):
    lake.client.write(name, rows([1]))

    for clause in (
        "ADD COLUMN size INT",
        "RENAME COLUMN part TO region",
        "ADD PARTITION FIELD region",
        "SET TBLPROPERTIES ('team' = 'sales')",
        "CREATE TAG first",
    ):
        lake.client.sql(f"ALTER TABLE {name} {clause}")

    table = lake.table(name)
    assert table.scan().to_arrow().to_pylist() == [{"id": 1, "region": "a", "size": None}]
    assert [field.name for field in table.spec().fields] == ["region"]
    assert table.properties["team"] == "sales"
    assert set(table.refs()) == {"main", "first"}


def test_a_renamed_table_keeps_its_files_when_its_old_name_is_used_and_purged(lake, name):
    renamed = f"{fresh()}.other"
    lake.client.write(name, rows([1]))
    location = lake.location(name)

    lake.client.sql(f"ALTER TABLE {name} RENAME TO {renamed}")
    assert name not in lake.names()
    lake.client.write(name, rows([9]))
    lake.clean_up(name)
    lake.client.sql(f"DROP TABLE {name} PURGE")
    lake.client.write(renamed, rows([2]))

    assert lake.location(renamed) == location
    assert lake.ids(renamed) == [1, 2]


def test_a_rename_takes_no_other_tables_name(lake, name):
    lake.client.write(name, rows([1]))
    lake.client.write(f"{name}2", rows([2]))

    with refused("TABLE_EXISTS"):
        lake.client.sql(f"ALTER TABLE {name} RENAME TO t2")

    assert (lake.ids(name), lake.ids(f"{name}2")) == ([1], [2])


@pytest.mark.parametrize("statement", ["ALTER TABLE {} RENAME TO other", "DROP TABLE {}", "DROP TABLE {} PURGE"])
def test_a_table_stays_while_a_run_is_open(lake, name, statement):
    lake.client.write(name, rows([1]))
    run_id = lake.client.stage(name, rows([2]))

    with refused("WRONG_STATE"):
        lake.client.sql(statement.format(name))

    lake.client.commit(run_id)
    assert lake.ids(name) == [1, 2]


def test_a_drop_leaves_the_files_and_frees_the_name(lake, name):
    lake.client.write(name, rows([1]))
    dropped = lake.table(name)

    lake.client.sql(f"DROP TABLE {name}")
    assert name not in lake.names()
    lake.client.write(name, rows([2]))
    assert lake.ids(name) == [2]
    lake.client.sql(f"DROP TABLE {name} PURGE")
    lake.pyiceberg().register_table(name, dropped.metadata_location)
    lake.client.write(name, rows([3]))

    assert lake.ids(name) == [1, 3]


def test_a_purge_deletes_the_files_of_its_own_table_only(lake, name):
    lake.client.write(name, rows([1]))
    lake.client.write(f"{name}2", rows([2]))
    location = lake.location(name)

    lake.client.sql(f"DROP TABLE {name} PURGE")

    assert [key for key in lake.files(location) if "_lakerun_pointer" not in key] == []
    assert name not in lake.names()
    assert lake.ids(f"{name}2") == [2]


def test_a_purge_is_refused_while_another_table_shares_the_folder(ledger_catalog):
    """A Hive or SQL catalog gives a new table the folder of one that was renamed."""
    own, other = (ledger_catalog.filled(name, [1]) for name in "ab")
    shared = shutil.copy(local(other.metadata_location), local(own.metadata_location).parent)

    with refused("UNSUPPORTED_TABLE", "another table"):
        ledger_catalog.flight().sql(f"DROP TABLE {ledger_catalog.full_name('a')} PURGE")

    assert Path(shared).exists()
    assert ledger_catalog.ids("a") == [1]


def test_a_tables_path_cannot_be_written_or_cleaned(lake, name):
    lake.client.write(name, rows([1]))
    path = {"path": lake.location(name)}

    with refused("CATALOG_MANAGED"):
        lake.client.write(path, rows([2]))
    with refused("CATALOG_MANAGED"):
        lake.client.call("RemoveOrphans", table=path, retain_seconds=0, no_other_writers=True, confirm=True)

    assert lake.client.read(path)["id"].to_pylist() == lake.ids(name) == [1]


def test_a_tables_path_never_shows_a_commit_that_has_not_landed(lake, name):
    lake.client.write(name, rows([1]))
    table = lake.table(name)
    # As a commit leaves it that has written its metadata file, and has not swapped the pointer.
    unlanded = table.metadata.model_copy(update={"current_snapshot_id": None, "refs": {}})
    key = f"{lake.key(table.location())}/metadata/00001-unlanded.metadata.json"
    lake.store.put(key, unlanded.model_dump_json().encode())

    assert lake.client.read({"path": table.location()})["id"].to_pylist() == [1]


def test_namespaces(lake, namespace):
    sql, catalog = lake.client.sql, lake.pyiceberg()
    sql(f"CREATE NAMESPACE {namespace}")
    lake.client.write(f"main.{namespace}.inner.t", rows([1]))
    assert catalog.list_namespaces(namespace) == [(namespace, "inner")]
    with refused("TABLE_EXISTS"):
        sql(f"CREATE NAMESPACE {namespace}")
    for occupied in (namespace, f"{namespace}.inner"):
        with refused("WRONG_STATE"):
            sql(f"DROP NAMESPACE main.{occupied}")

    sql(f"DROP TABLE {namespace}.inner.t")
    sql(f"DROP NAMESPACE main.{namespace}.inner")
    sql(f"DROP NAMESPACE {namespace}")

    assert (namespace,) not in catalog.list_namespaces()


def test_of_two_runs_that_create_a_table_the_second_conflicts_and_leaves_no_file(lake, namespace, name):
    first, second = (lake.client.stage(name, rows([n])) for n in (1, 2))
    lake.client.commit(first)

    with refused("CONFLICT"):
        lake.client.commit(second)

    assert lake.store.keys(f"{lake.prefix}/{namespace}") == lake.files(lake.location(name))
    assert lake.ids(name) == [1]


def test_a_table_that_could_still_be_changed_by_its_folders_name_is_not_registered(ledger_catalog, name):
    client = ledger_catalog.flight()
    client.write(name, rows([1]))
    location = client.call("DescribeTable", table={"name": name})["location"]

    fails(ledger_catalog.register("moved", f"{location}/metadata/v1.metadata.json"), 400)

    assert "moved" not in ledger_catalog.names()


def test_many_writers_lose_no_row(lake, name):
    """They use two replicas where the ledger allows that."""
    clients = [lake.client] if lake.ledger.startswith("sqlite") else [lake.client, lake.add_replica().client]
    lake.client.write(name, rows([0]))

    def write(n):
        client = clients[n % len(clients)]
        if n % 3:
            client.write(name, rows([n]))
        else:
            client.write(name, rows([0, n], "merged"), "merge", **BY_ID)
        if n % 8 == 0:
            client.call("CompactTable", table={"name": name})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(1, 25)))
    lake.clean_up(name)

    assert lake.ids(name) == list(range(25))
