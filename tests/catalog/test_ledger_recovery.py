"""A ledger catalog whose ledger is put back from a backup, or lost. The tables' folders outrank it."""

import contextlib
import uuid

import pytest

from catalog.deployment import SETUPS, Deployment, SqliteLedgers, deploy
from catalog.protocol import FOLDER, LEDGER
from harness import cli, refused, wait_until
from harness.callers import outcome
from harness.fixtures import minio as minio
from harness.fixtures import postgres as postgres
from harness.fixtures import s3_proxy as s3_proxy
from harness.rows import rows
from harness.runs import await_state
from testbed.faults import refuse

pytestmark = pytest.mark.in_turn("creates", "first_call", "purge")


@pytest.fixture(params=SETUPS)
def lake(request, tmp_path):
    with deploy(request, tmp_path) as deployment:
        yield deployment


@pytest.fixture
def proxied_lake(tmp_path, minio, s3_proxy):
    with Deployment(tmp_path, SqliteLedgers(tmp_path), minio, endpoint=s3_proxy.url, max_retries=1) as deployment:
        yield deployment


@contextlib.contextmanager
def forgotten(lake):
    backup = lake.back_up()
    yield
    lake.put_back(backup)


def end_leases_and_sweep(lake):
    lake.query("UPDATE runs SET expires_ms = 0, due_ms = 0 WHERE state = 'open'")
    wait_until(lambda: not lake.query("SELECT id FROM runs WHERE state IN ('open', 'committing')"), "the runs to end")
    lake.query("UPDATE runs SET due_ms = 0")
    wait_until(lambda: not lake.query("SELECT run_id FROM files"), "the runs to be swept")


def rename(lake, *pairs):
    for old, new in pairs:
        lake.client.sql(f"ALTER TABLE db.{old} RENAME TO {new}")


@pytest.mark.parametrize("first_call", ["read", "write", "clean-up"])
def test_a_pointer_moves_forward_before_anything_uses_it(lake, first_call):
    lake.client.write("db.t", rows([1]))
    with forgotten(lake):
        lake.client.write("db.t", rows([2]))
        lake.client.sql("ALTER TABLE db.t SET TBLPROPERTIES ('team' = 'sales')")

    if first_call == "write":
        lake.client.write("db.t", rows([3]))
    elif first_call == "clean-up":
        lake.clean_up("db.t")

    assert lake.ids("db.t") == ([1, 2, 3] if first_call == "write" else [1, 2])
    assert lake.table("db.t").properties["team"] == "sales"


def test_a_pointer_moves_forward_though_its_own_files_are_gone(lake):
    eager = {"write.metadata.delete-after-commit.enabled": "true", "write.metadata.previous-versions-max": "1"}
    lake.client.write("db.t", rows([1]), table_properties=eager)
    with forgotten(lake):
        lake.client.write("db.t", rows([2]), "overwrite")
        lake.clean_up("db.t")

    assert lake.ids("db.t") == [2]


def test_a_clients_commit_is_kept(lake):
    lake.client.write("db.t", rows([1]))
    with forgotten(lake):
        lake.table("db.t").append(rows([2]))

    lake.clean_up("db.t")

    assert lake.ids("db.t") == [1, 2]


@pytest.mark.parametrize("creates", [False, True])
def test_an_open_run_of_the_backup_is_found_in_its_table(lake, creates):
    if not creates:
        lake.client.write("db.t", rows([0]))
    run_id = lake.client.stage("db.t", rows([1]))
    with forgotten(lake):
        version = lake.client.commit(run_id)["version"]
        lake.client.write("db.t", rows([2]))

    end_leases_and_sweep(lake)

    assert await_state(lake.client, run_id, "committed")["version"] == version
    assert lake.ids("db.t") == ([1, 2] if creates else [0, 1, 2])


def test_a_repeated_joint_commit_changes_nothing(lake):
    lake.client.write("db.old", rows([0]))
    runs = [{"run_id": lake.client.stage(name, rows([1]))} for name in ("db.old", "db.new")]
    with forgotten(lake):
        first = lake.client.call("CommitRuns", runs=runs)

    again = lake.client.call("CommitRuns", runs=runs)

    assert [run["version"] for run in again["runs"]] == [run["version"] for run in first["runs"]]
    assert (lake.ids("db.old"), lake.ids("db.new")) == ([0, 1], [1])


@pytest.mark.parametrize("creates", [False, True])
def test_an_open_run_of_the_backup_deletes_no_file_of_a_renamed_table(lake, creates):
    if not creates:
        lake.client.write("db.t", rows([0]))
    run_id = lake.client.stage("db.t", rows([1]))
    with forgotten(lake):
        lake.client.commit(run_id)
        rename(lake, ("t", "renamed"))

    end_leases_and_sweep(lake)

    assert lake.ids("db.renamed") == ([1] if creates else [0, 1])


def test_a_drop_since_the_backup_stands(lake):
    lake.client.write("db.t", rows([1]))
    with forgotten(lake):
        lake.client.sql("DROP TABLE db.t")
    files = lake.files()

    with refused("TABLE_NOT_FOUND"):
        lake.client.read("db.t")
    assert lake.files() == files


def test_a_purge_since_the_backup_stands(lake):
    lake.client.write("db.t", rows([1]))
    with forgotten(lake):
        lake.client.sql("DROP TABLE db.t PURGE")

    with refused("TABLE_NOT_FOUND"):
        lake.client.read("db.t")


def test_a_table_that_is_younger_than_the_backup_is_registered(lake):
    lake.client.write("db.old", rows([1]))
    with forgotten(lake):
        lake.client.write("other.new", rows([2]))
    assert lake.names() == ["db.old"]

    assert lake.register()["tables"] == ["main.other.new"]

    assert lake.ids("other.new") == [2]


@pytest.mark.parametrize("purge", ["", "PURGE"])
def test_one_registration_finds_tables_that_have_replaced_others(lake, purge):
    names = [f"db.t{n}" for n in range(6)]
    for name in names:
        lake.client.write(name, rows([1]))
    with forgotten(lake):
        for name in names:
            lake.client.sql(f"DROP TABLE {name} {purge}")
            lake.client.write(name, rows([2]))

    assert lake.register()["warnings"] == []

    assert [lake.ids(name) for name in names] == [[2]] * len(names)


def test_tables_that_have_swapped_names_since_the_backup(lake):
    lake.client.write("db.a", rows([1]))
    lake.client.write("db.b", rows([2]))
    with forgotten(lake):
        rename(lake, ("a", "spare"), ("b", "a"), ("spare", "b"))

    assert lake.register()["warnings"] == []

    assert (lake.ids("db.a"), lake.ids("db.b")) == ([2], [1])


def test_a_name_that_was_used_before_the_registration_loses_neither_table(lake):
    lake.client.write("db.t", rows([1]))
    lake.lose_ledger()
    lake.client.write("db.t", rows([2]))

    (warning,) = lake.register()["warnings"]
    assert "rename" in warning
    rename(lake, ("t", "later"))
    lake.register()

    assert (lake.ids("db.t"), lake.ids("db.later")) == ([1], [2])


def test_the_command_registers_every_table_of_a_lost_ledger(lake, tmp_path):
    for n, name in enumerate(["db.t", "main.db.inner.t", "db.before", "db.dropped", "db.purged"]):
        lake.client.write(name, rows([n]))
    lake.client.write("db.t", rows([9]))
    lake.clean_up("db.t")
    rename(lake, ("before", "after"))
    lake.client.sql("DROP TABLE db.dropped")
    lake.client.sql("DROP TABLE db.purged PURGE")
    lake.client.stage("db.uncommitted", rows([8]))
    lake.lose_ledger()
    files = lake.files()
    kept = ["db.after", "db.inner.t", "db.t"]

    def register(*flags):
        return cli("--server", lake.server.address, "catalog", "register", LEDGER, *flags, cwd=tmp_path).stdout

    assert register("--dry-run").splitlines() == [f"would register main.{name}" for name in kept]
    assert lake.names() == []
    assert register().splitlines() == [f"registered main.{name}" for name in kept]
    assert "already" in register()

    assert (lake.names(), lake.files()) == (kept, files)
    lake.client.write("db.t", rows([10]))
    assert [lake.ids(name) for name in kept] == [[2], [1], [0, 9, 10]]


def test_a_namespace_whose_name_ends_with_a_uuid_is_searched(lake):
    lake.client.write(f"`tenant-{uuid.uuid4()}`.t", rows([1]))
    (name,) = lake.names()
    lake.lose_ledger()

    lake.register()

    assert lake.names() == [name]


def test_a_metadata_file_that_never_landed_is_left_out_with_a_warning(lake):
    lake.client.write("db.t", rows([1]))
    unlanded = f"{lake.key(lake.location('db.t'))}/metadata/00001-unlanded.metadata.json"
    lake.store.put(unlanded, b"{}")
    lake.lose_ledger()

    (warning,) = lake.register()["warnings"]

    assert unlanded in warning
    assert lake.ids("db.t") == [1]


def test_only_a_ledger_catalog_is_registered(unguarded):
    with refused("INVALID_REQUEST", "not of type ledger"):
        unguarded.client.call("RegisterTables", catalog=FOLDER)


@pytest.mark.long
def test_a_commit_whose_receipt_was_refused_outlives_the_ledger_once_acknowledged(proxied_lake, s3_proxy):
    lake = proxied_lake
    lake.client.write("db.t", rows([1]))
    run_id = lake.client.stage("db.t", rows([2]))
    s3_proxy.inject("PUT .*_lakerun_pointer.*", refuse(403))
    outcome(lake.client.commit, run_id)
    assert s3_proxy.seen("PUT .*_lakerun_pointer/0+2.json")
    s3_proxy.heal()
    lake.client.commit(run_id)

    lake.lose_ledger()
    lake.register()

    assert lake.ids("db.t") == [1, 2]


@pytest.mark.long
def test_a_joint_commit_is_acknowledged_only_once_every_table_has_its_receipt(proxied_lake, s3_proxy):
    lake = proxied_lake
    for name in ("db.a", "db.b"):
        lake.client.write(name, rows([1]))
    with forgotten(lake):
        runs = [{"run_id": lake.client.stage(name, rows([2]))} for name in ("db.a", "db.b")]
        s3_proxy.inject("PUT .*/db/b-.*_lakerun_pointer.*", refuse(403))
        assert outcome(lambda: lake.client.call("CommitRuns", runs=runs)) == "OUTCOME_UNKNOWN"
        assert s3_proxy.seen("PUT .*/db/b-.*_lakerun_pointer/0+2.json")
        s3_proxy.heal()
        lake.client.call("CommitRuns", runs=runs)

    lake.register()

    assert lake.ids("db.a") == lake.ids("db.b") == [1, 2]
