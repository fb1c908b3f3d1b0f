"""The Iceberg REST protocol as plain JSON, and commits that PyIceberg has prepared and not sent."""

import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote

import fastavro
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.table import Table

from harness.readers import local
from harness.replica import HTTP, Replica
from harness.rows import rows
from harness.tokens import token
from testbed.web import Reply, send

FOLDER = "lakerun"
LEDGER = "main"

ID = {"id": 1, "name": "id", "type": "long", "required": False}
PART = {"id": 2, "name": "part", "type": "string", "required": False}
SCHEMA = {"type": "struct", "fields": [ID, PART]}


def two_catalogs(root: Path) -> dict:
    return HTTP | {"catalogs": {LEDGER: {"type": "ledger", "warehouse": root / "main"}}}


def ok(reply: Reply) -> dict:
    assert reply.status in (200, 204), f"{reply.status}: {reply.body}"
    return reply.json() if reply.status == 200 else {}


def fails(reply: Reply, status: int, exception: str | None = None, naming: object = "") -> None:
    """Also asserts that the error has the protocol's form."""
    assert reply.status == status, f"{reply.status}: {reply.body[:600]}"
    error = reply.json()["error"]
    assert error["code"] == status
    assert exception in (None, error["type"]), error
    assert str(naming) in error["message"]


def update(action: str, **fields: object) -> dict:
    return {"action": action} | {name.replace("_", "-"): value for name, value in fields.items()}


def setting(**properties: str) -> dict:
    return update("set-properties", updates=properties)


@dataclass(frozen=True)
class Catalog:
    """One principal's calls to one catalog. Tables are in `namespace`."""

    server: Replica
    name: str
    principal: str | None = None
    namespace: str = ""

    def with_new_namespace(self) -> Self:
        namespace = f"ns_{secrets.token_hex(4)}"
        ok(self.send("POST", "namespaces", {"namespace": [namespace]}))
        return replace(self, namespace=namespace)

    def by(self, principal: str | None) -> Self:
        return replace(self, principal=principal)

    def send(self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None) -> Reply:
        """`path` follows the catalog's prefix, unless it starts with a slash."""
        login = {"authorization": f"Bearer {token(self.principal)}"} if self.principal else {}
        content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        target = f"/iceberg/v1{path}" if path.startswith("/") else f"/iceberg/v1/{self.name}/{path}"
        return send(self.server.http_url, method, target, login | (headers or {}), content)

    @property
    def tables(self) -> str:
        return f"namespaces/{quote(self.namespace, safe='')}/tables"

    def path(self, table: str) -> str:
        return f"{self.tables}/{quote(table, safe='')}"

    def identifier(self, table: str) -> dict:
        return {"namespace": [self.namespace], "name": table}

    def full_name(self, table: str) -> str:
        """As lakerun's own calls spell it."""
        return f"{self.name}.{self.namespace}.{table}"

    def create(self, table: str, **fields: object) -> Reply:
        more = {name.replace("_", "-"): value for name, value in fields.items()}
        return self.send("POST", self.tables, {"name": table, "schema": SCHEMA} | more)

    def load(self, table: str) -> dict:
        return ok(self.send("GET", self.path(table)))

    def metadata(self, table: str) -> dict:
        return self.load(table)["metadata"]

    def names(self) -> list[str]:
        return [table["name"] for table in ok(self.send("GET", self.tables))["identifiers"]]

    def commit(self, table: str, *updates: dict, requirements: Iterable[dict] = ()) -> Reply:
        return self.send("POST", self.path(table), {"requirements": list(requirements), "updates": updates})

    def rename(self, source: str, destination: str) -> Reply:
        names = {"source": self.identifier(source), "destination": self.identifier(destination)}
        return self.send("POST", "tables/rename", names)

    def register(self, table: str, metadata_file: object) -> Reply:
        body = {"name": table, "metadata-location": str(metadata_file)}
        return self.send("POST", f"namespaces/{self.namespace}/register", body)

    def transaction(self, **updates: Iterable[dict]) -> Reply:
        changes = [
            {"identifier": self.identifier(table), "requirements": [], "updates": list(own)}
            for table, own in updates.items()
        ]
        return self.send("POST", "transactions/commit", {"table-changes": changes})

    def pyiceberg(self) -> RestCatalog:
        login = {"token": token(self.principal)} if self.principal else {}
        return RestCatalog("lake", uri=f"{self.server.http_url}/iceberg", warehouse=self.name, **login)

    def table(self, table: str) -> Table:
        return self.pyiceberg().load_table((self.namespace, table))

    def filled(self, table: str, *appends: Iterable[int], **fields: object) -> Table:
        """A new table, with a snapshot of PyIceberg's for each of `appends`."""
        ok(self.create(table, **fields))
        created = self.table(table)
        for ids in appends:
            created.append(rows(ids))
        return created

    def ids(self, table: str) -> list[int]:
        """What PyIceberg reads, which lakerun must read too."""
        found = sorted(self.table(table).scan().to_arrow()["id"].to_pylist())
        assert sorted(self.flight().read(self.full_name(table))["id"].to_pylist()) == found
        return found

    def flight(self):
        return self.server.caller(self.principal) if self.principal else self.server.client


def edit_avro(file: Path, edit: Callable[[list[dict]], object]) -> None:
    with file.open("rb") as source:
        reader = fastavro.reader(source)
        records = list(reader)
    edit(records)
    own = {key: value for key, value in reader.metadata.items() if not key.startswith("avro.")}
    with file.open("wb") as sink:
        fastavro.writer(sink, json.loads(reader.metadata["avro.schema"]), records, metadata=own)


class Append:
    """PyIceberg has written its files, and has not committed them."""

    def __init__(self, table: Table, ids: Iterable[int]):
        transaction = table.transaction()
        transaction.append(rows(ids))
        self.updates = [json.loads(each.model_dump_json()) for each in transaction._updates]
        self.requirements = [json.loads(each.model_dump_json()) for each in transaction._requirements]
        self.snapshot = self.updates[0]["snapshot"]
        self.manifest_list = local(self.snapshot["manifest-list"])
        manifest = transaction.table_metadata.current_snapshot().manifests(table.io)[0]
        self.manifest = local(manifest.manifest_path)
        self.data_file = local(manifest.fetch_manifest_entry(table.io)[0].data_file.file_path)

    def edit_list(self, **fields: object) -> Self:
        """Changes what the manifest list says of the new manifest."""
        edit_avro(self.manifest_list, lambda manifests: manifests[0].update(fields))
        return self

    def edit_entry(self, status: int = 1, **fields: object) -> Self:
        """Changes what the new manifest says of its file."""

        def edit(entries):
            entries[0]["data_file"].update(fields)
            entries[0]["status"] = status

        edit_avro(self.manifest, edit)
        return self.edit_list(manifest_length=self.manifest.stat().st_size)

    def send(self, catalog: Catalog, table: str) -> Reply:
        return catalog.commit(table, *self.updates, requirements=self.requirements)


def statistics(snapshot_id: int, path: object, partition: bool = False) -> dict:
    file = {"snapshot-id": snapshot_id, "statistics-path": str(path), "file-size-in-bytes": 10}
    if partition:
        return update("set-partition-statistics", partition_statistics=file)
    return update("set-statistics", statistics=file | {"file-footer-size-in-bytes": 4, "blob-metadata": []})
