"""A table that remembers the rows of each of its versions, so that outside readers can be held to all of them."""

import io
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from changes.styles import ALL_STYLES, as_table
from harness import Client, Server, readers, wait_until
from harness.readers import assert_same_rows
from lakes import delta_logs
from lakes.tables import PathTable, fresh, key_of, rows
from testbed.stores import Disk

HOUR, DAY = 3600, 86_400
_TEXTS = ("stage", "run_id")


def numbers(reply: dict) -> dict:
    """A report or a table's health, with its 64-bit integers as numbers."""
    return {
        key: int(value) if isinstance(value, str) and key not in _TEXTS and value.lstrip("-").isdigit() else value
        for key, value in reply.items()
    }


def pick(reply: dict, *keys: str) -> tuple:
    return tuple(reply[key] for key in keys)


def age(path: Path, seconds: float) -> Path:
    """Makes a file, or a link itself, so many seconds old."""
    then = time.time() - seconds
    os.utime(path, (then, then), follow_symlinks=False)
    return path


def _hyphenated(fields: dict) -> dict:
    return {key.replace("_", "-"): value for key, value in fields.items()}


class Tended:
    """`rows` are what the head should hold, and `history` what each version should, both worked out here.

    With `java`, that reads the versions in place of PyIceberg, which refuses equality deletes.
    """

    def __init__(self, client: Client, table: PathTable, properties: dict | None = None, java=None):
        self.client, self.table, self.properties, self.java = client, table, dict(properties or {}), java
        self.fmt, self.ref, self.location = table.fmt, table.ref, table.location
        self.rows: list[dict] = []
        self.history: dict[int, list[dict]] = {}

    @classmethod
    def of(cls, server: Server, style: str = "iceberg-positions", properties: dict | None = None, name=None, java=None):
        """A new table in a server's warehouse."""
        (fmt, own), name = ALL_STYLES[style], name or f"db.{fresh()}"
        table = PathTable(Disk(server.warehouse), fmt, name.replace(".", "/"))
        tended = cls(server.client, table, own | (properties or {}), java)
        tended.name = name
        return tended

    @property
    def path(self) -> Path:
        return self.table.store.folder / self.table.key

    def note(self, version: int | str | None, expected: Iterable[dict] | None = None) -> int | None:
        """Records that a new head holds `expected`, or else the same rows as before."""
        if expected is not None:
            self.rows = list(expected)
        if version is None:
            return None
        self.history[int(version)] = self.rows
        return int(version)

    def adopt(self) -> None:
        """Takes the outside reader's word on the versions that others have made."""
        for version in self.versions():
            if version not in self.history:
                self.history[version] = self.read(version)
        self.rows = self.read()

    def append(self, data, **options) -> int:
        data = as_table(data)
        run = self.client.write(self.ref, data, table_properties=self.properties, **options)
        return self.note(run["version"], self.rows + data.to_pylist())

    def overwrite(self, data, **options) -> int:
        data = as_table(data)
        run = self.client.write(self.ref, data, "overwrite", table_properties=self.properties, **options)
        return self.note(run["version"], data.to_pylist())

    def upsert(self, data) -> int:
        data = as_table(data)
        run = self.client.write(self.ref, data, "merge", merge={"keys": ["id"]})
        return self.note(run["version"], self.without(data["id"].to_pylist()) + data.to_pylist())

    def remove(self, *ids: int) -> int:
        """Deletes by a merge."""
        run = self.client.write(
            self.ref, pa.table({"id": ids}), "merge", merge={"keys": ["id"], "when_matched": "delete"}
        )
        return self.note(run["version"], self.without(ids))

    def without(self, ids: Iterable[int]) -> list[dict]:
        ids = set(ids)
        return [row for row in self.rows if row["id"] not in ids]

    def fill(self, files: int = 3, parts: str = "a", **options) -> list[int]:
        """Appends so many times, with three rows for each of `parts`. Ids go on from the number of rows."""
        versions = []
        for _ in range(files):
            first = len(self.rows)
            shares = [rows(range(first + 3 * n, first + 3 * n + 3), part) for n, part in enumerate(parts)]
            partition_by = ["part"] if len(parts) > 1 else []
            versions.append(self.append(pa.concat_tables(shares), partition_by=partition_by, **options))
        return versions

    def call(self, action: str, **body) -> dict:
        return numbers(self.client.call(action, table=self.ref, **body))

    def compact(self, **options) -> dict:
        report = self.call("CompactTable", **options)
        self.note(report["version"])
        return report

    def delete(self, condition: str, ids: Iterable[int], **options) -> dict:
        """`ids` are those of the rows that meet the condition."""
        left = self.without(ids)
        report = self.call("DeleteRows", filter=condition, **options)
        assert report["deleted_rows"] == len(self.rows) - len(left)
        self.note(report["version"], left)
        return report

    def _deleting(self, action: str, **body) -> dict:
        """The report must name exactly the data, delete and manifest files that have gone."""
        before = self.stored()
        report = self.call(action, confirm=True, **body)
        named = {key_of(self.table.store, path) for path in report["deleted_paths"]}
        assert {key for key in named if not self._is_log(key)} == before - self.stored()
        assert report["deleted_files"] == len(named)
        return report

    def expire(self, retain_seconds: int = 0, **options) -> dict:
        return self._deleting("ExpireVersions", retain_seconds=retain_seconds, **options)

    def remove_orphans(self, retain_seconds: int = 0) -> dict:
        return self._deleting("RemoveOrphans", retain_seconds=retain_seconds, no_other_writers=retain_seconds < DAY)

    def restore(self, version: int) -> dict:
        report = self.call("RestoreTable", version=version)
        self.note(report["version"], self.history[version])
        return report

    def health(self, **options) -> dict:
        return self.call("GetTableHealth", **options)

    def runs(self, **filters) -> list[dict]:
        return self.client.call("ListRuns", table=self.ref, **filters)["runs"]

    def versions(self) -> list[int]:
        """Those that the table still lists, oldest first."""
        if self.fmt == "delta":
            return list(self.table.versions())
        snapshots = self.table.metadata()["snapshots"]
        snapshots.sort(key=lambda snapshot: (snapshot.get("sequence-number", 0), snapshot["timestamp-ms"]))
        return [snapshot["snapshot-id"] for snapshot in snapshots]

    def head(self) -> int:
        return max(self.versions()) if self.fmt == "delta" else self.table.metadata()["current-snapshot-id"]

    def read(self, version: int | None = None) -> list[dict]:
        if self.java:
            return self.java.rows(self.location, **({} if version is None else {"version": version}))
        if self.fmt == "iceberg":
            local = isinstance(self.table.store, Disk) and type(self.table) is PathTable
            table = readers.iceberg_table(self.location) if local else self.table.iceberg()
            return table.scan(snapshot_id=version).to_arrow().to_pylist()
        if isinstance(self.table.store, Disk):
            return readers.read_delta(self.location, version=version).to_pylist()
        return self.table._delta(lambda folder: readers.read_delta(folder, version=version)).to_pylist()

    def check(self, versions: Iterable[int] | None = None) -> None:
        """The table lists exactly `versions`, by default all that it ever had, and each has its rows."""
        listed = self.versions()
        assert sorted(listed) == sorted(self.history if versions is None else versions)
        assert_same_rows(self.read(), self.rows)
        assert_same_rows(self.client.read(self.ref), self.rows)
        head = self.head()
        for version in listed:
            if version != head:
                assert_same_rows(self.read(version), self.history[version])

    def _is_log(self, key: str) -> bool:
        inner = key.removeprefix(f"{self.table.key}/")
        return inner.startswith("_delta_log/") or inner.endswith((".metadata.json", "version-hint.text"))

    def stored(self) -> set[str]:
        """The keys of all files but Delta's log and Iceberg's metadata JSON."""
        return {key for key in self.table.files() if not self._is_log(key)}

    def contents(self) -> dict[str, bytes]:
        return {key: self.table.store.get(key) for key in self.table.files()}

    def live(self) -> set[str]:
        """The keys of the head's data files."""
        if self.fmt == "delta":
            return self.table.live_files()
        return {key_of(self.table.store, file.file_path) for file in self.entries() if file.content == 0}

    def entries(self) -> list:
        """The data and delete files of an Iceberg table's head."""
        table = self.table.iceberg()
        manifests = table.current_snapshot().manifests(table.io)
        return [entry.data_file for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]

    def delete_files(self) -> list:
        return [file for file in self.entries() if file.content != 0]

    def needed(self) -> set[str]:
        """Those of `stored` that the listed versions reach."""
        return self._iceberg_needs() if self.fmt == "iceberg" else self._delta_needs()

    def _iceberg_needs(self) -> set[str]:
        table = self.table.iceberg()
        manifests = {each.manifest_path: each for s in table.snapshots() for each in s.manifests(table.io)}
        paths = [*manifests, *(snapshot.manifest_list for snapshot in table.snapshots())]
        paths += [e.data_file.file_path for each in manifests.values() for e in each.fetch_manifest_entry(table.io)]
        paths += [file.statistics_path for file in table.metadata.statistics]
        return {key_of(self.table.store, path) for path in paths}

    def _delta_needs(self) -> set[str]:
        versions, files = self.versions(), []
        for key in self.table.files():
            if versions[0] and f"/_delta_log/{versions[0]:020}.checkpoint." in key:
                files += pq.read_table(io.BytesIO(self.table.store.get(key)))["add"].drop_null().to_pylist()
        for key in self.table.versions().values():
            actions = map(json.loads, self.table.store.get(key).splitlines())
            files += [action[kind] for action in actions for kind in ("add", "cdc") if kind in action]
        vectors = [file["deletionVector"] for file in files if file.get("deletionVector")]
        paths = [unquote(file["path"]) for file in files]
        paths += [delta_logs.vector_file(vector) for vector in vectors if vector["storageType"] == "u"]
        return {f"{self.table.key}/{path}" for path in paths}

    def check_tidy(self) -> None:
        """Storage holds what the listed versions need and, once ended runs have been swept, nothing else."""
        needed = self.needed()
        assert needed <= self.stored()
        try:
            wait_until(lambda: self.stored() == needed, timeout=30)
        except TimeoutError:
            raise AssertionError(f"no version needs {self.stored() - needed}") from None

    def amend(self, **changes) -> None:
        """Commits Iceberg metadata as another engine would."""
        number, changes = max(self.table.versions()) + 1, _hyphenated(changes)
        (self.path / f"metadata/v{number}.metadata.json").write_text(json.dumps(self.table.metadata() | changes))

    def add_ref(self, name: str, version: int, kind: str, **rules) -> None:
        ref = {"snapshot-id": version, "type": kind} | _hyphenated(rules)
        self.amend(refs=self.table.metadata()["refs"] | {name: ref})

    def backdate(self, ages: dict[int, float]) -> None:
        """Makes versions so many seconds old, behind the back of any server that has read the table."""
        now = time.time()
        millis = {version: int((now - seconds) * 1000) for version, seconds in ages.items()}
        files = {number: self.table.store.folder / key for number, key in self.table.versions().items()}
        if self.fmt == "iceberg":
            metadata = self.table.metadata()
            for entry in metadata["snapshots"] + metadata["snapshot-log"]:
                entry["timestamp-ms"] = millis.get(entry["snapshot-id"], entry["timestamp-ms"])
            files[max(files)].write_text(json.dumps(metadata))
            return
        for version, seconds in ages.items():
            actions = list(map(json.loads, files[version].read_text().splitlines()))
            for action in actions:
                action.get("commitInfo", {})["timestamp"] = millis[version]
            files[version].write_text("".join(f"{json.dumps(action)}\n" for action in actions))
            age(files[version], seconds)

    def age_files(self, seconds: float) -> None:
        for key in self.table.files():
            age(self.table.store.folder / key, seconds)

    def plant(self, name: str, seconds: float = 2 * DAY) -> Path:
        """A file in the table's folder that no version names."""
        self.table.store.put(f"{self.table.key}/{name}", b"stray")
        return age(self.path / name, seconds)
