"""A catalog client shares a table with lakerun's runs and maintenance, and neither loses a row."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pyiceberg.exceptions import CommitFailedException, ValidationException
from pyiceberg.types import StringType

from catalog.protocol import LEDGER, Append, Catalog, fails, ok, setting
from harness.ages import DAY, HOUR, age
from harness.callers import outcome
from harness.readers import assert_same_rows, local
from harness.rows import rows

pytestmark = pytest.mark.in_turn("kind")

TRIES = 200


def until_committed(catalog: Catalog, change, *arguments) -> None:
    for _ in range(TRIES):
        try:
            return change(catalog.table("t"), *arguments)
        except (CommitFailedException, ValidationException):
            continue
    raise AssertionError("every try met a conflict")


def clean(catalog: Catalog, call: str, table: str = "t", **options) -> dict:
    name = {"name": catalog.full_name(table)}
    return catalog.flight().call(call, table=name, retain_seconds=0, confirm=True, **options)


def remove_orphans(catalog: Catalog, table: str = "t") -> dict:
    return clean(catalog, "RemoveOrphans", table, no_other_writers=True)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
def test_pyiceberg_appends_and_alters_while_lakerun_merges_and_cleans(catalog, mode):
    rounds = range(8)
    catalog.filled("t", rounds, properties={"write.merge.mode": mode})
    client, name = catalog.flight(), catalog.full_name("t")

    def append():
        for number in rounds:
            until_committed(catalog, lambda table, own: table.append(rows([own], "appended")), 100 + number)
            # PyIceberg fails in its own retry of an append if another thread has changed the spec.
            if number == 3:
                until_committed(catalog, lambda table: table.update_spec().add_identity("part").commit())

    def add_column(table, column):
        table.update_schema().add_column(column, StringType()).commit()

    def alter():
        for number in range(3):
            until_committed(catalog, add_column, f"c{number}")

    def merge():
        for number in rounds:
            merged = rows([number, 200 + number], "merged")
            ends = (outcome(client.write, name, merged, "merge", merge={"keys": ["id"]}) for _ in range(TRIES))
            assert next(end for end in ends if end != "CONFLICT") == "OK"

    def maintain():
        for _ in range(3):
            assert outcome(client.call, "CompactTable", table={"name": name}) in ("OK", "CONFLICT")
            clean(catalog, "ExpireVersions")
            remove_orphans(catalog)

    with ThreadPoolExecutor(4) as pool:
        for work in [pool.submit(each) for each in (append, alter, merge, maintain)]:
            work.result()

    parts = {0: "merged", 100: "appended", 200: "merged"}
    expected = [{"id": first + number, "part": part} for first, part in parts.items() for number in rounds]
    for read in (catalog.table("t").scan().to_arrow(), client.read(name)):
        assert read.column_names == ["id", "part", "c0", "c1", "c2"]
        assert_same_rows(read.select(["id", "part"]), expected)


def test_a_run_that_began_before_a_clients_commits_lands_on_top_of_them(catalog):
    table = catalog.filled("t", [1])
    run_id = catalog.flight().stage(catalog.full_name("t"), rows([2]))
    table.append(rows([3]))
    table.update_schema().rename_column("part", "piece").commit()

    catalog.flight().commit(run_id)

    assert_same_rows(table.refresh().scan().to_arrow(), rows([1, 2, 3]).rename_columns(["id", "piece"]))


def test_orphan_removal_spares_a_write_in_progress(catalog):
    table = catalog.filled("t", [1])
    append = Append(table, [2])
    for file in (append.data_file, append.manifest, append.manifest_list):
        age(file, 23 * HOUR)
    stray = local(table.location()) / "data" / "stray.parquet"
    stray.touch()
    age(stray, DAY + HOUR)

    report = remove_orphans(catalog)

    assert list(map(local, report["deleted_paths"])) == [stray]
    assert "client" in report["warnings"][-1]
    ok(append.send(catalog, "t"))
    assert catalog.ids("t") == [1, 2]


def test_a_client_is_spared_after_the_tables_name_was_used_again(catalog):
    catalog.filled("t", [0])
    catalog.flight().sql(f"DROP TABLE {catalog.full_name('t')} PURGE")
    catalog.flight().write(catalog.full_name("t"), rows([1]))
    append = Append(catalog.table("t"), [2])

    assert remove_orphans(catalog)["deleted_paths"] == []

    ok(append.send(catalog, "t"))
    assert catalog.ids("t") == [1, 2]


def test_expiry_spares_the_version_that_a_client_has_loaded(catalog):
    loaded = catalog.filled("t", [1])
    catalog.flight().write(catalog.full_name("t"), rows([2]), "overwrite")

    report = clean(catalog, "ExpireVersions")

    assert "client" in report["warnings"][-1]
    assert loaded.scan().to_arrow()["id"].to_pylist() == [1]


def test_a_client_that_only_commits_is_spared_too(catalog):
    catalog.flight().write(catalog.full_name("t"), rows([1]))
    ok(catalog.commit("t", setting(a="b")))
    assert any("client" in warning for warning in remove_orphans(catalog)["warnings"])


def test_a_run_that_creates_the_table_first_wins_over_a_staged_one(catalog):
    staged = catalog.pyiceberg().create_table_transaction((catalog.namespace, "t"), rows([]).schema)
    staged.append(rows([1]))
    catalog.flight().write(catalog.full_name("t"), rows([2]))

    with pytest.raises(CommitFailedException):
        staged.commit_transaction()

    assert catalog.ids("t") == [2]


def test_a_reader_holds_up_no_cleaning(root):
    for ids in ([1], [2]):
        root.flight().write(root.full_name("mine"), rows(ids), "overwrite")
    stray = local(root.by("reader").metadata("mine")["location"]) / "stray.parquet"
    stray.touch()
    age(stray, HOUR)

    reports = [clean(root, "ExpireVersions", "mine"), remove_orphans(root, "mine")]

    assert [report["warnings"] for report in reports] == [[], []]
    assert not stray.exists()
    assert len(root.metadata("mine")["snapshots"]) == 1


@pytest.mark.long
def test_a_client_is_still_spared_after_a_restart(serve):
    replica = serve()
    catalog = Catalog(replica, LEDGER).with_new_namespace()
    append = Append(catalog.filled("t", [1]), [2])

    replica.restart()
    remove_orphans(catalog)

    ok(append.send(catalog, "t"))
    fails(append.send(catalog, "t"), 409)
    assert catalog.ids("t") == [1, 2]
