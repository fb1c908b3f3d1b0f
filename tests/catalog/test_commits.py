"""Each requirement and each update of a commit, and bodies that are none."""

import json
import time
import uuid

import pytest

from catalog.protocol import ID, PART, SCHEMA, Append, fails, ok, setting, statistics, update
from harness.readers import local
from harness.rows import rows

pytestmark = pytest.mark.in_turn("kind")

NOTE = {"id": 3, "name": "note", "type": "string", "required": False}
BY_PART = {"source-id": 2, "name": "part", "transform": "identity"}
BY_ID = {"source-id": 1, "transform": "identity", "direction": "asc", "null-order": "nulls-first"}


def schema_of(*fields: dict) -> list[dict]:
    return [update("add-schema", schema=SCHEMA | {"fields": fields}), update("set-current-schema", schema_id=-1)]


def spec_of(*fields: dict) -> list[dict]:
    return [update("add-spec", spec={"fields": fields}), update("set-default-spec", spec_id=-1)]


def order_of(*keys: dict) -> list[dict]:
    order = {"order-id": 1 if keys else 0, "fields": keys}
    return [update("add-sort-order", sort_order=order), update("set-default-sort-order", sort_order_id=-1)]


def reference(name: str, snapshot_id: int, kind: str = "branch", **retention: int) -> dict:
    return update("set-snapshot-ref", ref_name=name, type=kind, snapshot_id=snapshot_id, **retention)


@pytest.fixture
def change(catalog):
    """Commits to the table `t`, and returns the metadata. The reply, a load and the file must agree on it."""

    def commit(*updates):
        reply = ok(catalog.commit("t", *updates))
        assert reply == catalog.load("t")
        assert reply["metadata"] == json.loads(local(reply["metadata-location"]).read_text())
        return reply["metadata"]

    return commit


def test_every_requirement(catalog):
    table = catalog.filled("t", [1])
    snapshot_id = table.current_snapshot().snapshot_id
    main = {"type": "assert-ref-snapshot-id", "ref": "main"}
    other = {"type": "assert-ref-snapshot-id", "ref": "other"}
    numbers = {
        "last-assigned-field-id": 2,
        "current-schema-id": 0,
        "last-assigned-partition-id": 999,
        "default-spec-id": 0,
        "default-sort-order-id": 0,
    }
    met = [{"type": f"assert-{key}", key: number} for key, number in numbers.items()]
    met += [main | {"snapshot-id": snapshot_id}, other | {"snapshot-id": None}, other]
    met += [{"type": "assert-table-uuid", "uuid": str(table.metadata.table_uuid).upper()}]
    unmet = [{"type": f"assert-{key}", key: number + 1} for key, number in numbers.items()]
    unmet += [main | {"snapshot-id": 1}, main | {"snapshot-id": None}, other | {"snapshot-id": snapshot_id}]
    unmet += [{"type": "assert-table-uuid", "uuid": str(uuid.uuid4())}]

    for requirement in unmet:
        fails(catalog.commit("t", setting(a="b"), requirements=[*met, requirement]), 409, "CommitFailedException")
    fails(catalog.commit("t", setting(a="b"), requirements=[{"type": "assert-create"}]), 409, "CommitFailedException")
    fails(catalog.commit("t", setting(a="b"), requirements=[{"type": "assert-nothing"}]), 400)

    assert ok(catalog.commit("t", requirements=met))["metadata-location"] == table.metadata_location
    assert ok(catalog.commit("t", setting(a="b"), requirements=met))["metadata"]["properties"]["a"] == "b"


def test_schemas(catalog, change):
    catalog.filled("t", [1])

    wider = change(*schema_of(ID, PART, NOTE))
    assert (wider["current-schema-id"], wider["last-column-id"]) == (1, 3)
    again = change(*schema_of(ID, PART))
    assert (again["current-schema-id"], again["last-column-id"], len(again["schemas"])) == (0, 3, 2)
    assert [schema["schema-id"] for schema in change(update("remove-schemas", schema_ids=[1]))["schemas"]] == [0]
    assert catalog.ids("t") == [1]


def test_a_schema_that_differs_only_in_a_comment_or_a_key_is_new(catalog, change):
    key = ID | {"required": True}
    ok(catalog.create("t", schema=SCHEMA | {"fields": [key, PART]}))
    assert change(*schema_of(key, PART | {"doc": "new"}))["schemas"][1]["fields"][1]["doc"] == "new"
    keyed = schema_of(key, PART)
    keyed[0]["schema"]["identifier-field-ids"] = [1]
    assert change(*keyed)["schemas"][2]["identifier-field-ids"] == [1]


def test_specs_and_orders(catalog, change):
    catalog.filled("t", [1])

    parted = change(*spec_of(BY_PART), *order_of(BY_ID))
    assert parted["partition-specs"][1] == {"spec-id": 1, "fields": [BY_PART | {"field-id": 1000}]}
    assert (parted["default-spec-id"], parted["last-partition-id"], parted["default-sort-order-id"]) == (1, 1000, 1)
    plain = change(*spec_of(), *order_of())
    assert (plain["default-spec-id"], plain["last-partition-id"], plain["default-sort-order-id"]) == (0, 1000, 0)
    assert change(update("remove-partition-specs", spec_ids=[1]))["partition-specs"] == [{"spec-id": 0, "fields": []}]
    assert catalog.ids("t") == [1]


def test_properties_and_updates_that_change_nothing(catalog, change):
    before = ok(catalog.create("t"))["metadata"]
    same = [
        update("assign-uuid", uuid=before["table-uuid"]),
        update("set-location", location=before["location"] + "/"),
        update("upgrade-format-version", format_version=2),
        update("remove-snapshot-ref", ref_name="missing"),
        update("remove-snapshots", snapshot_ids=[5]),
    ]

    after = change(*same, setting(a="1", b="2"), update("remove-properties", removals=["a", "missing"]))

    assert after["properties"] == before["properties"] | {"b": "2"}
    assert {key for key in after if after[key] != before.get(key)} <= {"properties", "last-updated-ms", "metadata-log"}


def test_branches_tags_and_the_removal_of_snapshots(catalog, change):
    first, second, third = (snapshot.snapshot_id for snapshot in catalog.filled("t", [1], [2], [3]).snapshots())
    retention = {"min_snapshots_to_keep": 2, "max_snapshot_age_ms": 10**9, "max_ref_age_ms": 10**10}

    refs = change(reference("dev", second, **retention), reference("old", first, "tag"))["refs"]
    assert refs["dev"] == {"type": "branch", "snapshot-id": second} | {
        k.replace("_", "-"): v for k, v in retention.items()
    }
    assert change(reference("dev", second))["refs"]["dev"] == {"type": "branch", "snapshot-id": second}

    back = change(reference("main", second), update("remove-snapshot-ref", ref_name="dev"))
    assert [entry["snapshot-id"] for entry in back["snapshot-log"]] == [first, second, third, second]
    assert (back["current-snapshot-id"], set(back["refs"])) == (second, {"main", "old"})
    assert catalog.ids("t") == [1, 2]

    fewer = change(update("remove-snapshots", snapshot_ids=[first, third]))
    assert ([each["snapshot-id"] for each in fewer["snapshots"]], set(fewer["refs"])) == ([second], {"main"})
    assert [entry["snapshot-id"] for entry in fewer["snapshot-log"]] == [second]

    change(update("remove-snapshot-ref", ref_name="main"))
    assert catalog.ids("t") == []
    catalog.flight().write(catalog.full_name("t"), rows([4]))
    assert catalog.ids("t") == [4]


@pytest.mark.parametrize("key", ["statistics", "partition-statistics"])
def test_statistics(catalog, change, key):
    table = catalog.filled("t", [1], [2])
    first, second = (snapshot.snapshot_id for snapshot in table.snapshots())
    owners = {"a": first, "b": second, "c": second}
    a, b, c = (
        statistics(own, f"{table.location()}/metadata/{name}.stats", key != "statistics")
        for name, own in owners.items()
    )

    assert change(a, b, c)[key] == [a[key], c[key]]
    assert change(update("remove-snapshots", snapshot_ids=[first]))[key] == [c[key]]
    assert change(update(f"remove-{key}", snapshot_id=second))[key] == []


def test_encryption_keys(catalog, change):
    ok(catalog.create("t", properties={"format-version": "3"}))
    a, b = ({"key-id": name, "encrypted-key-metadata": "AAEC"} for name in "ab")

    assert change(*(update("add-encryption-key", encryption_key=key) for key in (a, b)))["encryption-keys"] == [a, b]
    assert change(update("remove-encryption-key", key_id="a"))["encryption-keys"] == [b]


def test_a_snapshot_that_another_commit_has_outdated_is_a_conflict(catalog):
    table = catalog.filled("t", [1])
    late = Append(table, [2])
    catalog.flight().write(catalog.full_name("t"), rows([3]))

    fails(late.send(catalog, "t"), 409, "CommitFailedException")
    fails(catalog.commit("t", *late.updates), 409, "CommitFailedException", "sequence number")

    assert catalog.ids("t") == [1, 3]


def test_a_snapshot_may_be_older_than_the_last_commit(catalog, change):
    append = Append(catalog.filled("t", [1]), [2])
    append.snapshot["timestamp-ms"] -= 600_000
    before = change(setting(a="b"))

    after = change(*append.updates)

    assert after["last-updated-ms"] >= before["last-updated-ms"]
    times = [entry["timestamp-ms"] for entry in after["snapshot-log"]]
    assert times == sorted(times)
    assert catalog.ids("t") == [1, 2]


def test_a_snapshot_of_version_3_takes_row_ids(catalog, change):
    append = Append(catalog.filled("t"), [1, 2])
    change(update("upgrade-format-version", format_version=3))
    assert append.send(catalog, "t").status in (400, 409)
    append.snapshot |= {"first-row-id": 0, "added-rows": 2}
    assert change(*append.updates)["next-row-id"] == 2

    stale = append.snapshot | {"snapshot-id": 5, "sequence-number": 2, "first-row-id": 1}
    fails(catalog.commit("t", update("add-snapshot", snapshot=stale)), 409, naming="row ids")


def test_bad_updates_change_nothing(catalog):
    table = catalog.filled("t", [1], partition_spec={"fields": [BY_PART]})
    current = table.current_snapshot().snapshot_id
    append = Append(table, [2])
    garbage = local(table.location()) / "metadata" / "garbage.avro"
    garbage.write_text("no Avro")

    def snapshot(**fields):
        return [update("add-snapshot", snapshot=append.snapshot | {k.replace("_", "-"): v for k, v in fields.items()})]

    bad = {
        "an unknown action": [update("grow")],
        "no object": [7],
        "another UUID": [update("assign-uuid", uuid=str(uuid.uuid4()))],
        "a lower version": [update("upgrade-format-version", format_version=1)],
        "version 9": [update("upgrade-format-version", format_version=9)],
        "no schema": [update("add-schema")],
        "a field id twice": schema_of(ID, PART, NOTE | {"id": 1}),
        "a name twice": schema_of(ID, PART, NOTE | {"name": "id"}),
        "a type of version 3": schema_of(ID, PART, NOTE | {"type": "variant"}),
        "no partition source": schema_of(ID),
        "a missing schema": [update("set-current-schema", schema_id=9)],
        "no last schema": [update("set-current-schema", schema_id=-1)],
        "the current schema": [update("remove-schemas", schema_ids=[0])],
        "a missing spec": [update("set-default-spec", spec_id=9)],
        "the default spec": [update("remove-partition-specs", spec_ids=[0])],
        "an unfit transform": spec_of(BY_PART | {"name": "p", "transform": "hour"}),
        "a partition id twice": spec_of(
            BY_PART | {"field-id": 1000}, {"source-id": 1, "name": "id", "transform": "identity", "field-id": 1000}
        ),
        "a missing order": [update("set-default-sort-order", sort_order_id=9)],
        "no sort source": order_of(BY_ID | {"source-id": 9}),
        "a missing snapshot": [reference("b", 9)],
        "main as a tag": [reference("main", current, "tag")],
        "no snapshots to keep": [reference("b", current, min_snapshots_to_keep=0)],
        "a snapshot id twice": snapshot(snapshot_id=current),
        "the id that means no snapshot": snapshot(snapshot_id=-1),
        "tomorrow": snapshot(timestamp_ms=int(time.time() + 86400) * 1000),
        "the last sequence number": snapshot(sequence_number=2**63 - 1),
        "a missing manifest list": snapshot(manifest_list=f"{table.location()}/metadata/missing.avro"),
        "a damaged manifest list": snapshot(manifest_list=f"file://{garbage}"),
        "a property of lakerun's": [setting(**{"lakerun.position": "1"})],
        "a property that is no text": [setting(a=1)],
    }
    accepted = {}
    for why, updates in bad.items():
        reply = catalog.commit("t", setting(tried=why), *updates)
        if reply.status != 400:
            accepted[why] = reply.status

    assert accepted == {}
    assert catalog.load("t")["metadata-location"] == table.metadata_location


def test_bodies_that_are_no_request(catalog):
    before = ok(catalog.create("t"))
    namespace = f"namespaces/{catalog.namespace}"
    paths = ["namespaces", f"{namespace}/properties", f"{namespace}/register", catalog.tables, catalog.path("t")]
    for path in [*paths, "tables/rename", "transactions/commit"]:
        for body in (b"", b"{", b"null", b"7", b'"text"', b"\xff\xfe", b"[" * 100_000):
            fails(catalog.send("POST", path, body), 400, "BadRequestException")
    assert catalog.load("t") == before


@pytest.mark.long
def test_limits(catalog):
    before = ok(catalog.create("t"))

    fails(catalog.commit("t", *[update("remove-properties", removals=[])] * 20_001), 400, naming=20000)
    fails(catalog.commit("t", *[reference("b", 1)] * 1001), 400, naming=1000)
    fails(catalog.commit("t", update("remove-snapshots", snapshot_ids=[1] * 200_001)), 400, naming=200000)
    empty = len(json.dumps({"requirements": [], "updates": [setting(a="")]}))
    fails(catalog.commit("t", setting(a="x" * ((16 << 20) - empty + 1))), 400, naming=16 << 20)

    assert catalog.load("t") == before
