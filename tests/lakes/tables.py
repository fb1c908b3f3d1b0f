"""Tables in any store or catalog, read by PyIceberg and deltalake from bytes that the store's own client fetched."""

import json
import re
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

import pyarrow as pa
from deltalake import DeltaTable
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table import StaticTable
from pyiceberg.table.metadata import TableMetadataUtil

from harness import readers
from testbed.stores import Disk
from testbed.web import send


def rows(ids: Iterable[int], part: str | None = "a") -> pa.Table:
    ids = list(ids)
    return pa.table({"id": pa.array(ids, pa.int64()), "part": pa.array([part] * len(ids), pa.string())})


def fresh() -> str:
    """A name that no other test uses."""
    return f"t{uuid.uuid4().hex[:12]}"


def key_of(store, location: str) -> str:
    """A location is a literal key, with no percent-decoding, as Java's FileIOs take it."""
    if isinstance(store, Disk):
        return str(readers.local(location).relative_to(store.folder))
    location = location.replace("s3a://", "s3://").replace("abfs://", "abfss://")
    assert location.startswith(f"{store.root}/"), f"{location} is outside {store.root}"
    return location.removeprefix(f"{store.root}/")


class _StoreIO(PyArrowFileIO):
    def __init__(self, store):
        super().__init__()
        self._store = store
        self._copies = tempfile.TemporaryDirectory()

    def new_input(self, location: str):
        copy = Path(self._copies.name) / fresh()
        copy.write_bytes(self._store.get(key_of(self._store, location)))
        return super().new_input(str(copy))


class PathTable:
    """The table in the folder `key` of a store. `ref` is its `TableRef`."""

    def __init__(self, store, fmt: str, key: str | None = None):
        self.store, self.fmt, self.key = store, fmt, key or fresh()
        self.location = f"{store.root}/{self.key}"
        self.ref = {"path": self.location, "format": fmt}

    @property
    def commit_request(self) -> str:
        """The pattern of the HTTP request that publishes a version."""
        return rf"^PUT \S*{self.key}/(metadata/v\d+\.metadata\.json|_delta_log/\d+\.json)$"

    def files(self) -> list[str]:
        return self.store.keys(self.key)

    def data_files(self) -> set[str]:
        """Whether a version names them or not."""
        return {key for key in self.files() if not re.search("/(metadata|_delta_log)/", key)}

    def versions(self) -> dict[int, str]:
        """The keys of the metadata files or commit files, by number."""
        found = (re.search(r"/(?:metadata/v(\d+)\.metadata|_delta_log/(\d+))\.json$", key) for key in self.files())
        return dict(sorted((int(match[1] or match[2]), match.string) for match in found if match))

    def exists(self) -> bool:
        return bool(self.versions())

    def metadata(self) -> dict:
        versions = self.versions()
        return json.loads(self.store.get(versions[max(versions)]))

    def iceberg(self) -> StaticTable:
        metadata = TableMetadataUtil.parse_obj(self.metadata())
        return StaticTable(("static",), metadata, "", _StoreIO(self.store), NoopCatalog("static"))

    def _delta(self, read):
        with tempfile.TemporaryDirectory() as folder:
            for key in self.files():
                Disk(Path(folder)).put(key.removeprefix(f"{self.key}/"), self.store.get(key))
            return read(folder)

    def read(self) -> pa.Table:
        return self.iceberg().scan().to_arrow() if self.fmt == "iceberg" else self._delta(readers.read_delta)

    def ids(self) -> list[int]:
        return sorted(self.read()["id"].to_pylist())

    def live_files(self) -> set[str]:
        if self.fmt == "iceberg":
            return {key_of(self.store, task.file.file_path) for task in self.iceberg().scan().plan_files()}
        paths = self._delta(lambda folder: pa.table(DeltaTable(folder).get_add_actions())["path"].to_pylist())
        return {f"{self.key}/{unquote(path)}" for path in paths}

    def run_ids(self) -> list[str | None]:
        """The run behind each version in history, oldest first. None stands for another writer."""
        if self.fmt == "delta":
            return [commit.get("lakerun.run-id") for commit in self._delta(lambda f: readers.commits("delta", f))]
        snapshots = sorted(self.metadata()["snapshots"], key=lambda snapshot: snapshot.get("sequence-number", 0))
        return [snapshot["summary"].get("lakerun.run-id") for snapshot in snapshots]

    def assert_holds(self, ids: Iterable[int]) -> None:
        """Exactly these rows, and no data file that the newest version does not name."""
        assert self.ids() == sorted(ids)
        assert self.data_files() == self.live_files()


class RestTable(PathTable):
    """A table of the catalog at `url`, which keeps it at `<namespace>/<name>` in `store`."""

    commit_request = r"^POST \S*/tables/[^/?]+(\?|$)"

    def __init__(self, url: str, store, namespace: tuple[str, ...] | None = None, name: str | None = None):
        self.url, self.namespace, self.name = url, namespace or (fresh(),), name or fresh()
        super().__init__(store, "iceberg", "/".join((*self.namespace, self.name)))
        self.identifier = ".".join((*self.namespace, self.name))
        self.ref = {"name": f"lake.{self.identifier}"}

    def _load(self):
        return send(
            self.url, "GET", f"/v1/namespaces/{'%1F'.join(map(quote, self.namespace))}/tables/{quote(self.name)}"
        )

    def exists(self) -> bool:
        return self._load().status == 200

    def metadata(self) -> dict:
        return self._load().json()["metadata"]

    def metadata_file(self) -> str:
        return self._load().json()["metadata-location"]

    def catalog(self) -> RestCatalog:
        return RestCatalog("rival", uri=self.url)

    def rival(self):
        """The table as PyIceberg writes to it."""
        return self.catalog().load_table(self.identifier)
