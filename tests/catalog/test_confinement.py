"""A caller with every grant on the table `mine` cannot make it name the files of the table `theirs`."""

import json
import shutil
from pathlib import Path

import pytest

from catalog.protocol import FOLDER, LEDGER, SCHEMA, Append, Catalog, fails, ok, setting, statistics, update
from harness.readers import local
from harness.rows import rows

pytestmark = pytest.mark.in_turn("kind")

SECRET = [700, 701]
FOLDER_PROPERTIES = ["write.data.path", "write.metadata.path", "write.object-storage.path", "write.folder-storage.path"]


class Files:
    """Those of a table's current snapshot."""

    def __init__(self, table):
        self.folder = local(table.location())
        self.metadata = table.metadata_location
        self.manifest_list = table.current_snapshot().manifest_list
        self.manifest = table.current_snapshot().manifests(table.io)[0].manifest_path
        self.data = local(next(iter(table.scan().plan_files())).file.file_path)
        self.size = self.data.stat().st_size

    def named_by(self, append: Append, spelling: object = None) -> Append:
        path = str(spelling or f"file://{self.data}")
        return append.edit_entry(file_path=path, file_size_in_bytes=self.size, record_count=len(SECRET))


@pytest.fixture
def theirs(root):
    return Files(root.filled("theirs", SECRET))


@pytest.fixture
def mine(root):
    return root.filled("mine", [1])


@pytest.fixture
def owner(root):
    return root.by("owner")


@pytest.fixture
def outside(guarded, root):
    """A folder that the server may use, and that is no table's."""
    return guarded.root / "files" / "let" / root.namespace


def assert_forbidden(owner: Catalog, *updates: dict, why: str = "") -> None:
    before = owner.load("mine")
    fails(owner.commit("mine", *updates), 403, "ForbiddenException", why)
    assert owner.load("mine") == before


def test_an_edited_manifest_may_name_another_file_of_its_own_table(owner, mine, theirs):
    copy = shutil.copy(theirs.data, local(mine.location()) / "data" / "copy.parquet")

    ok(theirs.named_by(Append(mine, [2]), f"file://{copy}").send(owner, "mine"))

    assert owner.ids("mine") == [1, *SECRET]


def test_a_manifest_list(owner, mine, theirs):
    append = Append(mine, [2])
    append.snapshot["manifest-list"] = theirs.manifest_list
    assert_forbidden(owner, *append.updates, why=theirs.manifest_list)
    assert_forbidden(owner, append.updates[0], why=theirs.manifest_list)


def test_a_manifest_list_under_the_id_of_a_snapshot_that_the_commit_removes(owner, mine, theirs):
    old = mine.current_snapshot().snapshot_id
    snapshot = Append(mine, [2]).snapshot | {"snapshot-id": old, "manifest-list": theirs.manifest_list}
    del snapshot["parent-snapshot-id"]

    reply = owner.commit(
        "mine",
        update("remove-snapshots", snapshot_ids=[old]),
        update("add-snapshot", snapshot=snapshot),
        update("set-snapshot-ref", ref_name="main", type="branch", snapshot_id=old),
    )

    assert owner.ids("mine") == [1]
    assert reply.status in (400, 403)


def test_a_manifest(owner, mine, theirs):
    length = local(theirs.manifest).stat().st_size
    append = Append(mine, [2]).edit_list(manifest_path=theirs.manifest, manifest_length=length)
    assert_forbidden(owner, *append.updates, why=theirs.manifest)


@pytest.mark.long
def test_the_manifests_of_a_version_1_snapshot(root, owner, theirs):
    mine = root.filled("mine", [1], properties={"format-version": "1"})
    append = Append(mine, [2])
    append.snapshot["manifests"] = [theirs.manifest]
    del append.snapshot["manifest-list"]

    fails(append.send(owner, "mine"), 400)

    assert owner.ids("mine") == [1]


def test_a_data_file_whatever_its_entry_and_its_manifest_list_claim(owner, mine, theirs):
    for status in (0, 1, 2):
        append = Append(mine, [2]).edit_entry(status, file_path=f"file://{theirs.data}")
        assert_forbidden(owner, *append.updates, why=theirs.data.name)
    uncounted = theirs.named_by(Append(mine, [2])).edit_list(added_files_count=0, added_rows_count=0)
    assert_forbidden(owner, *uncounted.updates, why=theirs.data.name)


def test_a_delete_file(owner, mine, theirs):
    for content in ({"content": 1}, {"content": 2, "equality_ids": [1]}):
        append = Append(mine, [2]).edit_entry(file_path=f"file://{theirs.data}", **content).edit_list(content=1)
        assert_forbidden(owner, *append.updates, why=theirs.data.name)


def test_a_statistics_file(owner, mine, theirs):
    for partition in (False, True):
        for snapshot_id in (mine.current_snapshot().snapshot_id, 5):
            assert_forbidden(owner, statistics(snapshot_id, theirs.data, partition), why=theirs.data.name)


def test_no_spelling_leads_out_of_the_folder(owner, mine, theirs):
    own = local(mine.location())
    rest = theirs.data.relative_to(own.parent)
    (own / "data" / "folder").symlink_to(theirs.data.parent)
    (own / "data" / "file.parquet").symlink_to(theirs.data)
    (own / "data" / "part=a").symlink_to(theirs.data.parent)
    spellings = [
        theirs.data,
        f"file:{theirs.data}",
        f"file://{own}/../{rest}",
        f"file://{own}/data/missing/../../../{rest}",
        f"file://{own}//../{rest}",
        f"../{rest}",
        f"file://{own}2/data/sibling.parquet",
        f"file://{own}/data/folder/{theirs.data.name}",
        f"file://{own}/data/folder/../data/{theirs.data.name}",
        f"file://{own}/data/part=a/{theirs.data.name}",
        f"file://{own}/data/file.parquet",
    ]
    append = Append(mine, [2])
    statuses = {str(path): theirs.named_by(append, path).send(owner, "mine").status for path in spellings}
    assert statuses == dict.fromkeys(statuses, 403)


@pytest.mark.long
def test_escaped_dots_are_only_a_folders_name(owner, mine, theirs):
    own = local(mine.location())
    ok(
        theirs.named_by(Append(mine, [2]), f"file://{own}/%2e%2e/{theirs.data.relative_to(own.parent)}").send(
            owner, "mine"
        )
    )

    with pytest.raises(Exception, match="%2e%2e"):
        owner.flight().read(owner.full_name("mine"))


@pytest.mark.in_turn("kind", "inner")
@pytest.mark.parametrize("inner", ["inner", "data/deep/inner", "a=b"])
def test_a_table_that_lies_in_the_folder(owner, mine, theirs, inner):
    copy = Path(shutil.copytree(theirs.folder, local(mine.location()) / inner))
    append = theirs.named_by(Append(mine, [2]), f"file://{copy / theirs.data.relative_to(theirs.folder)}")
    assert_forbidden(owner, *append.updates, why=inner)


def test_a_folder_property(owner, mine, theirs):
    link = local(mine.location()) / "link"
    link.symlink_to(theirs.folder)
    for key in FOLDER_PROPERTIES:
        for folder in (theirs.folder, theirs.data.parent, theirs.folder.parent, link):
            assert_forbidden(owner, setting(**{key: f"file://{folder}"}))
        dotted = owner.commit("mine", setting(**{key: f"{mine.location()}/../{theirs.folder.name}"}))
        assert dotted.status in (400, 403)
    assert not set(FOLDER_PROPERTIES) & set(owner.metadata("mine")["properties"])


def test_a_new_tables_folder_property_or_location(root, owner, theirs):
    for staged in (False, True):
        fails(owner.create("mine", stage_create=staged, location=f"file://{theirs.folder}"), 403)
        fails(owner.create("mine", stage_create=staged, properties={"write.data.path": f"file://{theirs.folder}"}), 403)
    assert root.names() == ["theirs"]


def test_a_location(owner, mine, theirs):
    assert_forbidden(owner, update("set-location", location=f"file://{theirs.folder}"))
    assert_forbidden(owner, update("set-location", location=f"file://{theirs.folder.parent}"))


def creation(uuid: str, location: str) -> list[dict]:
    return [
        update("assign-uuid", uuid=uuid),
        update("add-schema", schema=SCHEMA),
        update("set-current-schema", schema_id=-1),
        update("add-spec", spec={"fields": []}),
        update("set-default-spec", spec_id=-1),
        update("set-location", location=location),
    ]


def test_the_commit_that_creates_a_table(root, owner, theirs):
    staged = ok(owner.create("mine", stage_create=True))["metadata"]
    own = creation(staged["table-uuid"], staged["location"])
    create = [{"type": "assert-create"}]
    snapshot = update("add-snapshot", snapshot=root.metadata("theirs")["snapshots"][0])

    fails(owner.commit("mine", *own, snapshot, requirements=create), 403, naming=theirs.manifest_list)
    fails(owner.commit("mine", *creation(staged["table-uuid"], f"file://{theirs.folder}"), requirements=create), 403)
    ok(owner.commit("mine", *own, requirements=create))


@pytest.mark.long
def test_an_admin_of_a_folder_may_give_it_and_a_writer_then_uses_it(root, mine, outside):
    folder = setting(**{"write.data.path": f"file://{outside}"})
    assert_forbidden(root.by("owner"), folder)
    ok(root.by("landlord").commit("mine", folder))

    root.by("writer").table("mine").append(rows([2]))

    assert len(list(outside.glob("*.parquet"))) == 1
    assert root.ids("mine") == [1, 2]


def test_a_given_folder_does_not_give_the_tables_in_it(root, mine, outside):
    root.flight().write({"path": str(outside / "table"), "format": "delta"}, rows(SECRET))
    ok(root.by("landlord").commit("mine", setting(**{"write.data.path": f"file://{outside}"})))
    (file,) = (outside / "table").rglob("*.parquet")

    append = Append(root.table("mine"), [2]).edit_entry(file_path=f"file://{file}")

    assert_forbidden(root.by("owner"), *append.updates, why=file.name)


def test_a_table_that_names_outside_files_keeps_working(root, owner, mine, outside):
    ok(root.commit("mine", setting(**{"write.data.path": f"file://{outside}"})))
    root.table("mine").append(rows([2, 3]))
    root.table("mine").append(rows([4]))
    ok(root.commit("mine", update("remove-properties", removals=["write.data.path"])))
    ok(
        root.commit(
            "mine", setting(**{"commit.manifest-merge.enabled": "true", "commit.manifest.min-count-to-merge": "2"})
        )
    )
    table = root.by("writer").table("mine")

    table.append(rows([5]))
    assert len(table.current_snapshot().manifests(table.io)) == 1
    table.delete("id = 2")

    assert root.ids("mine") == [1, 3, 4, 5]
    new = Append(table, [6]).edit_entry(file_path=f"file://{outside}/new.parquet")
    assert_forbidden(owner, *new.updates, why="new.parquet")


@pytest.mark.parametrize("kind", [LEDGER])
class TestInALedgerCatalog:
    def test_a_transaction(self, root, owner, mine, theirs):
        fails(owner.transaction(mine=theirs.named_by(Append(mine, [2])).updates), 403)
        fails(owner.transaction(mine=[setting(a="b")], theirs=[setting(a="b")]), 403)
        assert "a" not in root.metadata("mine")["properties"] | root.metadata("theirs")["properties"]

    def test_a_rename(self, root, owner, theirs):
        fails(owner.rename("theirs", "mine"), 403)
        ok(root.create("mine"))
        fails(owner.rename("mine", "other"), 403)
        assert root.names() == ["mine", "theirs"]

    @pytest.mark.in_turn("gone")
    @pytest.mark.parametrize("gone", ["renamed", "dropped"])
    def test_a_new_table_with_the_uuid_of_one_that_had_the_name(self, root, owner, mine, gone):
        ok(root.rename("mine", "theirs") if gone == "renamed" else root.send("DELETE", root.path("mine")))

        again = creation(str(mine.metadata.table_uuid), mine.location())
        reply = owner.commit("mine", *again, requirements=[{"type": "assert-create"}])

        fails(reply, 400)
        assert "mine" not in root.names()

    def test_registering_a_table(self, root, owner, theirs):
        in_folder = Files(Catalog(root.server, FOLDER, "root").with_new_namespace().filled("theirs", SECRET))
        fails(owner.register("mine", theirs.metadata), 403)
        fails(owner.register("mine", in_folder.metadata), 403)
        ok(root.send("DELETE", root.path("theirs")))
        fails(owner.register("mine", theirs.metadata), 403)
        assert root.names() == []

    def test_registering_a_copy_of_a_tables_metadata(self, root, theirs, outside):
        metadata = json.loads(local(theirs.metadata).read_text())
        copy = outside / "metadata" / "00001-copy.metadata.json"
        copy.parent.mkdir(parents=True)
        moved = metadata | {"location": f"file://{outside}"}
        empty = moved | {"snapshots": [], "refs": {}, "current-snapshot-id": -1, "snapshot-log": []}
        landlord = root.by("landlord")

        for content in (metadata, moved, empty | {"properties": {"write.data.path": f"file://{theirs.folder}"}}):
            copy.write_text(json.dumps(content))
            fails(landlord.register("mine", f"file://{copy}"), 403)

        # Its metadata log still names the other table's files, which a commit now drops from the log.
        deleting = {"write.metadata.delete-after-commit.enabled": "true", "write.metadata.previous-versions-max": "1"}
        logged = [local(entry["metadata-file"]) for entry in metadata["metadata-log"]]
        copy.write_text(json.dumps(empty))
        ok(landlord.register("mine", f"file://{copy}"))
        ok(landlord.commit("mine", setting(**deleting)))
        ok(landlord.send("DELETE", root.path("mine") + "?purgeRequested=true"))
        assert logged and all(file.exists() for file in logged)
        assert root.ids("theirs") == SECRET
