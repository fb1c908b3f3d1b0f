"""Creating, loading, dropping, renaming and registering tables, and transactions."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from catalog.protocol import FOLDER, ID, PART, SCHEMA, Append, Catalog, fails, ok, setting, update
from harness.readers import local, read_iceberg
from harness.rows import rows

pytestmark = pytest.mark.in_turn("kind")


def files(location: str) -> list:
    return [file for file in local(location).rglob("*") if file.is_file()]


def test_a_new_table_gets_fresh_ids_and_keeps_its_definition(catalog):
    fields = [ID | {"id": 7, "required": True, "doc": "the key"}, PART | {"id": 3}]
    key = {"source-id": 3, "transform": "identity", "direction": "desc", "null-order": "nulls-last"}
    bucket = {"source-id": 7, "field-id": 1005, "name": "bucket", "transform": "bucket[4]"}

    created = ok(
        catalog.create(
            "t",
            schema={"type": "struct", "fields": fields, "identifier-field-ids": [7]},
            partition_spec={"spec-id": 5, "fields": [bucket]},
            write_order={"order-id": 9, "fields": [key]},
            properties={"a": "b"},
        )
    )

    assert created == catalog.load("t") and created["config"] == {}
    metadata = created["metadata"]
    (schema,) = metadata["schemas"]
    assert (schema["fields"], schema["identifier-field-ids"]) == ([fields[0] | {"id": 1}, PART], [1])
    assert metadata["partition-specs"] == [{"spec-id": 0, "fields": [bucket | {"source-id": 1, "field-id": 1000}]}]
    assert metadata["sort-orders"] == [{"order-id": 1, "fields": [key | {"source-id": 2}]}]
    assert (metadata["format-version"], metadata["properties"]["a"]) == (2, "b")
    assert read_iceberg(created["metadata-location"]).column_names == ["id", "part"]
    fails(catalog.create("t"), 409, "AlreadyExistsException")


@pytest.mark.long
@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_version_is_written_and_read(catalog, java, version):
    table = catalog.filled("t", properties={"format-version": str(version)})
    assert table.format_version == version and "format-version" not in table.properties
    catalog.flight().write(catalog.full_name("t"), rows([1]))
    # PyIceberg does not write version 3.
    if version < 3:
        table.refresh().append(rows([2]))
    else:
        catalog.flight().write(catalog.full_name("t"), rows([2]))

    ok(catalog.commit("t", update("upgrade-format-version", format_version=3)))
    catalog.flight().write(catalog.full_name("t"), rows([3]))

    assert catalog.ids("t") == [1, 2, 3]
    read = java.rows(catalog.load("t")["metadata-location"], lineage=True)
    assert sorted(row["_row_id"] for row in read) == [0, 1, 2]


def test_the_types_and_defaults_of_version_3(catalog):
    types = ["variant", "timestamp_ns", "timestamptz_ns", "unknown", "geometry", "geography"]
    for name in types:
        schema = SCHEMA | {"fields": [ID, PART | {"type": name}]}
        fails(catalog.create("t", schema=schema, properties={"format-version": "2"}), 400, naming="version")
    fields = [ID | {"write-default": 5, "initial-default": 4}]
    fields += [PART | {"id": number, "name": name, "type": name} for number, name in enumerate(types, 2)]

    ok(catalog.create("t", schema=SCHEMA | {"fields": fields}, properties={"format-version": "3"}))

    assert catalog.metadata("t")["schemas"][0]["fields"] == fields


def test_bad_definitions(catalog):
    def spec(**field):
        return {"fields": [{"source-id": 1, "name": "p", "transform": "identity"} | field]}

    def order(**key):
        return {
            "order-id": 1,
            "fields": [
                {"source-id": 1, "transform": "identity", "direction": "asc", "null-order": "nulls-first"} | key
            ],
        }

    bad = {
        "no schema": {"schema": None},
        "no struct": {"schema": "long"},
        "an unknown type": {"schema": SCHEMA | {"fields": [ID | {"type": "huge"}]}},
        "a wide decimal": {"schema": SCHEMA | {"fields": [ID | {"type": "decimal(99,2)"}]}},
        "a name twice": {"schema": SCHEMA | {"fields": [ID, PART | {"name": "id"}]}},
        "an optional key": {"schema": SCHEMA | {"identifier-field-ids": [1]}},
        "no partition source": {"partition_spec": spec(**{"source-id": 9})},
        "an unfit transform": {"partition_spec": spec(transform="day")},
        "no buckets": {"partition_spec": spec(transform="bucket[0]")},
        "a partition named as another column": {"partition_spec": spec(name="part")},
        "a spec that is a text": {"partition_spec": "id"},
        "no sort source": {"write_order": order(**{"source-id": 9})},
        "an unfit sort transform": {"write_order": order(transform="day")},
        "an unknown direction": {"write_order": order(direction="up")},
        "version 4": {"properties": {"format-version": "4"}},
        "version 0": {"properties": {"format-version": "0"}},
        "a property of lakerun's": {"properties": {"lakerun.x": "1"}},
    }
    statuses = {why: catalog.create(f"t{number}", **fields).status for number, (why, fields) in enumerate(bad.items())}
    assert statuses == dict.fromkeys(bad, 400)
    assert catalog.names() == []


@pytest.mark.in_turn("kind", "version")
@pytest.mark.parametrize("version", ["1", "2"])
def test_a_staged_table_appears_with_its_rows(catalog, version):
    name = (catalog.namespace, "t")
    first, second = (
        catalog.pyiceberg().create_table_transaction(name, rows([]).schema, properties={"format-version": version})
        for _ in range(2)
    )
    first.append(rows([1]))
    second.append(rows([2]))
    assert catalog.names() == [] and catalog.send("HEAD", catalog.path("t")).status == 404

    first.commit_transaction()
    with pytest.raises(Exception, match="already exists"):
        second.commit_transaction()

    assert catalog.ids("t") == [1]
    assert catalog.metadata("t")["format-version"] == int(version)


def test_of_racing_creations_one_wins(catalog):
    start = threading.Barrier(6)

    def create(number):
        start.wait()
        return catalog.create("t", properties={"by": str(number)}).status

    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(create, range(6)))

    assert sorted(statuses) == [200, 409, 409, 409, 409, 409]
    assert catalog.metadata("t")["properties"]["by"] == str(statuses.index(200))


def test_an_etag_holds_until_the_table_changes(catalog):
    path = catalog.path("t")

    def status(tag, query=""):
        return catalog.send("GET", path + query, headers={"if-none-match": tag}).status

    first = catalog.create("t").headers["etag"]
    assert [status(tag) for tag in (first, f"W/{first}", f'"other", {first}', '"other"')] == [304, 304, 304, 200]
    assert status(first, "?snapshots=refs") == 200

    second = catalog.commit("t", setting(a="b")).headers["etag"]
    assert (status(first), status(second)) == (200, 304)
    catalog.flight().write(catalog.full_name("t"), rows([1]))
    assert status(second) == 200

    ok(catalog.send("DELETE", path))
    assert status(first) == 404
    ok(catalog.create("t"))
    assert status(first) == 200


def test_a_load_of_only_the_referenced_snapshots(catalog):
    table = catalog.filled("t", [1], [2], [3])
    ids = [snapshot.snapshot_id for snapshot in table.snapshots()]
    table.manage_snapshots().create_tag(ids[0], "first").commit()

    def loaded(which):
        metadata = ok(catalog.send("GET", f"{catalog.path('t')}?snapshots={which}"))["metadata"]
        return [snapshot["snapshot-id"] for snapshot in metadata["snapshots"]]

    assert (loaded("refs"), loaded("all")) == ([ids[0], ids[2]], ids)
    fails(catalog.send("GET", f"{catalog.path('t')}?snapshots=some"), 400)


def test_a_missing_table(catalog):
    path = catalog.path("t")
    for reply in (catalog.send("GET", path), catalog.send("DELETE", path), catalog.commit("t", setting(a="b"))):
        fails(reply, 404, "NoSuchTableException")
    assert catalog.send("HEAD", path).status == 404


@pytest.mark.parametrize("query", ["", "?purgeRequested=false", "?purgeRequested=True"])
@pytest.mark.long
def test_a_drop_keeps_the_files_only_in_a_ledger_catalog(catalog, query):
    table = catalog.filled("t", [1])
    late = Append(table, [2])

    assert catalog.send("DELETE", catalog.path("t") + query).status == 204

    assert catalog.names() == []
    if catalog.name == FOLDER or query.endswith("True"):
        # A ledger that goes back learns of the drop from its receipt.
        left = [file.parent.name for file in files(table.location())]
        assert left == ([] if catalog.name == FOLDER else ["_lakerun_pointer"])
    else:
        assert read_iceberg(table.metadata_location)["id"].to_pylist() == [1]
    fails(late.send(catalog, "t"), 404)
    catalog.filled("t", [3])
    fails(late.send(catalog, "t"), 409, "CommitFailedException")
    assert catalog.ids("t") == [3]


def test_a_folder_catalog_refuses_what_needs_a_ledger(unguarded):
    catalog = Catalog(unguarded, FOLDER).with_new_namespace()
    first = ok(catalog.create("a"))
    ok(catalog.create("b"))

    for reply in (
        catalog.rename("a", "c"),
        catalog.register("c", first["metadata-location"]),
        catalog.transaction(a=[setting(x="1")], b=[setting(x="1")]),
    ):
        fails(reply, 406, "UnsupportedOperationException", "ledger")

    assert (catalog.names(), catalog.load("a")) == (["a", "b"], first)


def test_a_table_of_a_folder_catalog_neither_holds_nor_enters_another(unguarded):
    outer = Catalog(unguarded, FOLDER).with_new_namespace()
    ok(outer.send("POST", "namespaces", {"namespace": [outer.namespace, "inner"]}))
    inner = Catalog(unguarded, FOLDER, namespace=f"{outer.namespace}\x1finner")
    ok(inner.create("t"))

    assert outer.create("inner").status in (400, 409)
    for levels in (["t"], ["t", "data"]):
        assert outer.send("POST", "namespaces", {"namespace": [outer.namespace, "inner", *levels]}).status in (400, 409)

    assert (outer.names(), inner.names()) == ([], ["t"])


def test_a_rename(ledger_catalog):
    catalog = ledger_catalog
    table = catalog.filled("a", [1])
    late = Append(table, [2])
    ok(catalog.create("taken"))
    other = catalog.with_new_namespace()

    def move(destination):
        return catalog.send("POST", "tables/rename", {"source": catalog.identifier("a"), "destination": destination})

    fails(catalog.rename("a", "taken"), 409, "AlreadyExistsException")
    fails(catalog.rename("missing", "b"), 404, "NoSuchTableException")
    fails(move({"namespace": ["missing"], "name": "b"}), 404, "NoSuchNamespaceException")
    fails(catalog.rename("a", "x/y"), 400)
    assert move(other.identifier("b")).status == 204

    assert (catalog.names(), other.names()) == (["taken"], ["b"])
    fails(late.send(catalog, "a"), 404)
    ok(late.send(other, "b"))
    catalog.filled("a", [9])
    ok(catalog.send("DELETE", catalog.path("a") + "?purgeRequested=true"))
    assert other.ids("b") == [1, 2]


def test_a_dropped_table_is_registered_under_one_name(ledger_catalog):
    catalog = ledger_catalog
    file = catalog.filled("a", [1]).metadata_location
    ok(catalog.create("taken"))
    fails(catalog.register("b", file), 409, "AlreadyExistsException")
    ok(catalog.send("DELETE", catalog.path("a")))
    fails(catalog.register("taken", file), 409, "AlreadyExistsException")
    fails(catalog.register("b", file.replace(".metadata.json", "-missing.metadata.json")), 400)

    assert ok(catalog.register("b", file))["metadata-location"] == file

    catalog.table("b").append(rows([2]))
    catalog.flight().write(catalog.full_name("b"), rows([3]))
    assert catalog.ids("b") == [1, 2, 3]


def test_a_transaction_lands_whole_or_not_at_all(ledger_catalog):
    catalog = ledger_catalog
    appends = {name: Append(catalog.filled(name, [1]), [2]) for name in "ab"}

    def send(*names):
        changes = [
            {"identifier": catalog.identifier(name), "requirements": append.requirements, "updates": append.updates}
            for name, append in zip(names, appends.values(), strict=True)
        ]
        return catalog.send("POST", "transactions/commit", {"table-changes": changes})

    catalog.table("b").append(rows([3]))
    fails(send("a", "b"), 409, "CommitFailedException")
    fails(send("a", "missing"), 404, "NoSuchTableException")
    fails(send("a", "a"), 400)
    fails(catalog.transaction(a=[setting(x="1")], b=[update("set-current-schema", schema_id=9)]), 400)
    fails(catalog.send("POST", "transactions/commit", {"table-changes": [{"updates": []}]}), 400, naming="identifier")
    fails(catalog.transaction(**{f"t{number}": [] for number in range(101)}), 400, naming=100)
    assert catalog.ids("a") == [1] and "x" not in catalog.metadata("a")["properties"]

    appends["b"] = Append(catalog.table("b"), [2])
    assert send("a", "b").status == 204
    assert (catalog.ids("a"), catalog.ids("b")) == ([1, 2], [1, 2, 3])


@pytest.mark.long
def test_a_transaction_of_the_most_tables(ledger_catalog):
    names = [f"t{number}" for number in range(100)]
    for name in names:
        ok(ledger_catalog.create(name))

    ok(ledger_catalog.transaction(**{name: [setting(own=name)] for name in names}))

    assert [ledger_catalog.metadata(name)["properties"]["own"] for name in names] == names


@pytest.mark.long
def test_racing_transactions_leave_both_tables_alike(ledger_catalog):
    catalog = ledger_catalog
    for name in "ab":
        ok(catalog.create(name))

    def change(number):
        updates = [setting(last=str(number), **{f"key{number}": "set"})]
        ok(catalog.transaction(**dict.fromkeys("ab" if number % 2 else "ba", updates)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(change, range(12)))

    properties = catalog.metadata("a")["properties"]
    assert properties == catalog.metadata("b")["properties"]
    assert {f"key{number}" for number in range(12)} <= set(properties)
