"""PyIceberg makes the same calls to lakerun and to Apache's REST handlers, and each must end alike.

The testbed does not route namespace properties, registration or transactions, so other files test those.
"""

import secrets

import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.sorting import SortField, SortOrder
from pyiceberg.transforms import BucketTransform, IdentityTransform, TruncateTransform
from pyiceberg.types import IntegerType, ListType, LongType, MapType, NestedField, StringType, StructType

from catalog.protocol import FOLDER, LEDGER, Catalog
from harness.rows import rows

pytestmark = pytest.mark.long

FLAT = rows([]).schema
NESTED = Schema(
    NestedField(10, "id", LongType(), required=True),
    NestedField(20, "inner", StructType(NestedField(21, "n", IntegerType()), NestedField(22, "s", StringType()))),
    NestedField(30, "list", ListType(31, StructType(NestedField(32, "x", LongType())))),
    NestedField(40, "map", MapType(41, StringType(), 42, LongType()), doc="a comment"),
    identifier_field_ids=[10],
)
SPEC = PartitionSpec(PartitionField(10, 1007, BucketTransform(4), "bucket"), spec_id=3)
ORDER = SortOrder(SortField(22, IdentityTransform()), order_id=4)

# lakerun gives the first to every new table, so that old metadata files do not pile up. Apache's handlers give the
# second to a staged table.
OWN_PROPERTIES = ["write.metadata.delete-after-commit.enabled", "created-at"]
# The calls that end otherwise on purpose, with how they end in lakerun.
DIFFERENCES = {
    # A table may name any file in its folder, so the catalog chooses that.
    "create at a location": "ForbiddenError",
    # These properties hold the positions of pipes.
    "set a property of lakerun's": "BadRequestError",
    # The testbed's own routing answers 500 for this exception. The protocol says 409.
    "drop a namespace that has tables": "NamespaceNotEmptyError",
}
# In a folder catalog, a table's name is its folder.
FOLDER_DIFFERENCES = dict.fromkeys(["rename", "rename to a taken name", "rename a missing table"], "RESTError")
FOLDER_DIFFERENCES["load the new name"] = "NoSuchTableError"


def essence(table: Table) -> dict:
    """The metadata without times, paths and random ids. Snapshots are numbered by the order of their making."""
    metadata = table.metadata.model_dump(mode="json")
    numbers = {snapshot.snapshot_id: number for number, snapshot in enumerate(table.snapshots())}
    for key in ("location", "table-uuid", "last-updated-ms"):
        del metadata[key]
    for key in OWN_PROPERTIES:
        metadata["properties"].pop(key, None)
    return metadata | {
        "current-snapshot-id": numbers.get(metadata.get("current-snapshot-id")),
        "snapshots": [
            (numbers.get(each.parent_snapshot_id), each.sequence_number, each.schema_id, each.summary.operation)
            for each in table.snapshots()
        ],
        "snapshot-log": [numbers[entry["snapshot-id"]] for entry in metadata["snapshot-log"]],
        "metadata-log": len(metadata["metadata-log"]),
        "refs": {name: ref | {"snapshot-id": numbers[ref["snapshot-id"]]} for name, ref in metadata["refs"].items()},
        "rows": sorted(table.scan(selected_fields=("id",)).to_arrow()["id"].to_pylist()),
    }


def catalog_calls(catalog: RestCatalog, db: str, elsewhere: str) -> dict:
    def nested():
        return catalog.create_table(
            f"{db}.nested", NESTED, partition_spec=SPEC, sort_order=ORDER, properties={"a": "b"}
        )

    def staged():
        with catalog.create_table_transaction(f"{db}.staged", FLAT) as transaction:
            transaction.append(rows([1]))
            transaction.update_schema().add_column("more", LongType()).commit()
        return catalog.load_table(f"{db}.staged")

    return {
        "a missing namespace exists": lambda: catalog.namespace_exists(db),
        "create in a missing namespace": lambda: catalog.create_table(f"{db}.t", FLAT),
        "list a missing namespace": lambda: catalog.list_tables(db),
        "list under a missing namespace": lambda: catalog.list_namespaces(db),
        "drop a missing namespace": lambda: catalog.drop_namespace(db),
        "create a namespace": lambda: catalog.create_namespace(db, {"owner": "me"}),
        "create it again": lambda: catalog.create_namespace(db),
        "create it if it is missing": lambda: catalog.create_namespace_if_not_exists(db),
        "load its properties": lambda: catalog.load_namespace_properties(db),
        "create one in it": lambda: catalog.create_namespace((db, "inner")),
        "create one in that": lambda: catalog.create_namespace((db, "inner", "most")),
        "list those in it": lambda: catalog.list_namespaces(db),
        "list those in that": lambda: catalog.list_namespaces((db, "inner")),
        "drop the innermost": lambda: catalog.drop_namespace((db, "inner", "most")),
        "drop the inner one": lambda: catalog.drop_namespace((db, "inner")),
        "a missing table exists": lambda: catalog.table_exists(f"{db}.t"),
        "load a missing table": lambda: catalog.load_table(f"{db}.t"),
        "drop a missing table": lambda: catalog.drop_table(f"{db}.t"),
        "create a table": lambda: catalog.create_table(f"{db}.t", FLAT),
        "create the table again": lambda: catalog.create_table(f"{db}.t", FLAT),
        "stage the table again": lambda: catalog.create_table_transaction(f"{db}.t", FLAT),
        "create the table if it is missing": lambda: catalog.create_table_if_not_exists(f"{db}.t", NESTED),
        "create a nested table": nested,
        "create version 3": lambda: catalog.create_table(f"{db}.three", FLAT, properties={"format-version": "3"}),
        "create in a transaction": staged,
        "list the tables": lambda: sorted(catalog.list_tables(db)),
        "create at a location": lambda: catalog.create_table(f"{db}.placed", FLAT, location=elsewhere),
        "drop a namespace that has tables": lambda: catalog.drop_namespace(db),
        "rename to a taken name": lambda: catalog.rename_table(f"{db}.staged", f"{db}.t"),
        "rename a missing table": lambda: catalog.rename_table(f"{db}.missing", f"{db}.u"),
        "rename": lambda: catalog.rename_table(f"{db}.staged", f"{db}.renamed"),
        "load the new name": lambda: catalog.load_table(f"{db}.renamed"),
        "drop": lambda: catalog.drop_table(f"{db}.t"),
        "purge": lambda: catalog.purge_table(f"{db}.nested"),
        "a dropped table exists": lambda: catalog.table_exists(f"{db}.t"),
    }


def table_calls(catalog: RestCatalog, db: str, version: str) -> dict:
    catalog.create_namespace(db)
    table = catalog.create_table(f"{db}.t", FLAT, properties={"format-version": version})
    stale = catalog.load_table(f"{db}.t")

    def snapshot(number):
        return table.snapshots()[number].snapshot_id

    def several():
        with table.transaction() as transaction:
            transaction.append(rows([7]))
            transaction.append(rows([8]))
            transaction.set_properties(c="d")

    changes = {
        "append": lambda: table.append(rows([1, 2])),
        "append again": lambda: table.append(rows([3], "b")),
        "tag": lambda: table.manage_snapshots().create_tag(snapshot(0), "tag", 10**9).commit(),
        "branch": lambda: table.manage_snapshots().create_branch(snapshot(0), "dev", 10**9, 10**8, 2).commit(),
        "append to the branch": lambda: table.append(rows([4]), branch="dev"),
        "delete": lambda: table.delete("id = 1"),
        "overwrite": lambda: table.overwrite(rows([5, 6])),
        "several changes at once": several,
        "roll back": lambda: table.manage_snapshots().rollback_to_snapshot(snapshot(1)).commit(),
        "remove the refs": lambda: table.manage_snapshots().remove_tag("tag").remove_branch("dev").commit(),
        "expire": lambda: table.maintenance.expire_snapshots().by_ids([snapshot(0), snapshot(2)]).commit(),
        "add a column": lambda: table.update_schema().add_column("n", IntegerType()).commit(),
        "alter from a stale table": lambda: stale.update_schema().add_column("late", LongType()).commit(),
        "widen it": lambda: table.update_schema().update_column("n", LongType(), doc="wide").commit(),
        "rename and move it": lambda: table.update_schema().rename_column("n", "m").move_first("n").commit(),
        "drop it": lambda: table.update_schema().delete_column("m").commit(),
        "partition": lambda: table.update_spec().add_identity("part").commit(),
        "partition further": lambda: table.update_spec().add_field("id", TruncateTransform(10), "tens").commit(),
        "rename a partition field": lambda: table.update_spec().rename_field("tens", "decade").commit(),
        "remove a partition field": lambda: table.update_spec().remove_field("decade").commit(),
        "append to partitions": lambda: table.append(rows([9], "c")),
        "sort": lambda: table.update_sort_order().desc("id", IdentityTransform()).commit(),
        "remove a property": lambda: table.transaction().remove_properties("c").commit_transaction(),
        "upgrade": lambda: table.transaction().upgrade_table_version(2).commit_transaction(),
        "append after the upgrade": lambda: table.append(rows([10])),
        "set a property of lakerun's": lambda: (
            table.transaction().set_properties({"lakerun.x": "1"}).commit_transaction()
        ),
    }

    def then_load(change):
        change()
        return table.refresh()

    return {what: lambda change=change: then_load(change) for what, change in changes.items()}


def ends(calls: dict) -> dict:
    """What each call returns, or the name of its exception."""
    found = {}
    for what, call in calls.items():
        try:
            result = call()
        except Exception as error:
            result = type(error).__name__
        found[what] = essence(result) if isinstance(result, Table) else result
    return found


def assert_alike(ours: dict, apaches: dict, differences: dict) -> None:
    for what, end in ours.items():
        if what in differences:
            assert end == differences[what] != apaches[what], what
        else:
            assert end == apaches[what], what


@pytest.fixture(scope="module")
def apache(java, tmp_path_factory):
    return RestCatalog("apache", uri=java.start_catalog(tmp_path_factory.mktemp("apache")))


def test_the_catalogs_calls(unguarded, apache, tmp_path):
    db = f"db_{secrets.token_hex(4)}"
    expected = ends(catalog_calls(apache, db, str(tmp_path)))
    for name, differences in {LEDGER: DIFFERENCES, FOLDER: DIFFERENCES | FOLDER_DIFFERENCES}.items():
        ours = Catalog(unguarded, name).pyiceberg()
        assert_alike(ends(catalog_calls(ours, db, str(tmp_path))), expected, differences)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_tables_calls(unguarded, apache, version):
    db = f"db_{secrets.token_hex(4)}"
    expected = ends(table_calls(apache, db, version))
    assert {what for what, end in expected.items() if isinstance(end, str)} == {"alter from a stale table"}
    for name in (LEDGER, FOLDER):
        assert_alike(ends(table_calls(Catalog(unguarded, name).pyiceberg(), db, version)), expected, DIFFERENCES)
