"""A server whose ledger catalog is in any store, and whose ledger a test can back up, put back or lose."""

import contextlib
import secrets
import sqlite3
from pathlib import Path

import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.table import Table

from catalog.protocol import LEDGER
from harness import Client, configs
from harness.readers import local
from harness.replica import HTTP, Replica
from testbed.stores import Disk


class SqliteLedgers:
    def __init__(self, folder: Path):
        self._folder = folder

    def empty(self) -> str:
        return f"sqlite://{self._folder}/{secrets.token_hex(4)}.db"

    def copy(self, url: str) -> str:
        copy = self.empty()
        self.query(url, f"VACUUM INTO '{copy.removeprefix('sqlite://')}'")
        return copy

    def query(self, url: str, statement: str) -> list:
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite://"), timeout=60)) as ledger, ledger:
            return ledger.execute(statement).fetchall()


class PostgresLedgers:
    def __init__(self, postgres):
        self._postgres = postgres

    def empty(self) -> str:
        return self._postgres.url(self._postgres.create_database())

    def copy(self, url: str) -> str:
        """No server may be connected."""
        copy = f"copy_{secrets.token_hex(4)}"
        self._postgres.sql(f"CREATE DATABASE {copy} TEMPLATE {url.rpartition('/')[2]}")
        return self._postgres.url(copy)

    def query(self, url: str, statement: str) -> list:
        return self._postgres.sql(statement, url.rpartition("/")[2])


class Deployment:
    """The ledger catalog is the default, so a table's name needs no catalog. PyIceberg reads through `/iceberg`."""

    def __init__(self, folder: Path, ledgers, store, **profile: object):
        self.folder, self.ledgers, self.store = folder, ledgers, store
        self.prefix = f"warehouse_{secrets.token_hex(4)}"
        self.ledger = ledgers.empty()
        catalog = {"type": "ledger", "warehouse": f"{store.root}/{self.prefix}"}
        self._settings = HTTP | configs.for_store(store, **profile)
        self._settings |= {"catalogs": {LEDGER: catalog}, "default_catalog": LEDGER}
        self._replicas: list[Replica] = []

    def __enter__(self):
        self.server = self.add_replica()
        return self

    def __exit__(self, *_):
        self._kill()
        for replica in self._replicas:
            assert "panicked" not in replica.log(), replica.log()

    def _kill(self) -> None:
        for replica in self._replicas:
            replica.kill()

    def add_replica(self) -> Replica:
        replica = Replica(self.folder / f"replica-{len(self._replicas)}", self._settings | {"ledger": self.ledger})
        self._replicas.append(replica)
        return replica.start()

    @property
    def client(self) -> Client:
        return self.server.client

    def back_up(self) -> str:
        self._kill()
        backup = self.ledgers.copy(self.ledger)
        self.server.start()
        return backup

    def put_back(self, backup: str) -> None:
        self._kill()
        self.ledger = backup
        self.server = self.add_replica()

    def lose_ledger(self) -> None:
        self.put_back(self.ledgers.empty())

    def query(self, statement: str) -> list:
        return self.ledgers.query(self.ledger, statement)

    def register(self, **options: object) -> dict:
        return self.client.call("RegisterTables", catalog=LEDGER, **options)

    def maintain(self, action: str, name: str, **options: object) -> dict:
        return self.client.call(action, table={"name": name}, **options)

    def clean_up(self, name: str) -> None:
        """Keeps only what the newest version needs."""
        self.maintain("ExpireVersions", name, retain_seconds=0, confirm=True)
        self.maintain("RemoveOrphans", name, retain_seconds=0, no_other_writers=True, confirm=True)

    def names(self) -> list[str]:
        tables = self.client.call("ListTables", catalog=LEDGER)["tables"]
        return [table["name"].removeprefix(f"{LEDGER}.") for table in tables]

    def location(self, name: str) -> str:
        return self.maintain("DescribeTable", name)["location"]

    def key(self, uri: str) -> str:
        if isinstance(self.store, Disk):
            return str(local(uri).relative_to(self.store.folder))
        return uri.removeprefix(f"{self.store.root}/")

    def files(self, location: str | None = None, ending: str = "") -> list[str]:
        """The keys under a location, or by default in the whole warehouse."""
        return [key for key in self.store.keys(self.key(location) if location else self.prefix) if key.endswith(ending)]

    def pyiceberg(self) -> RestCatalog:
        access = {}
        if not isinstance(self.store, Disk):
            access = {
                "s3.endpoint": self.store.url,
                "s3.region": self.store.region,
                "s3.access-key-id": self.store.access_key,
                "s3.secret-access-key": self.store.secret_key,
            }
        return RestCatalog("lake", uri=f"{self.server.http_url}/iceberg", warehouse=LEDGER, **access)

    def table(self, name: str) -> Table:
        """Clean-ups then spare the table's young files, as they do for any client that may write."""
        return self.pyiceberg().load_table(name)

    def ids(self, name: str) -> list[int]:
        """What PyIceberg reads, which lakerun must read too."""
        found = sorted(self.table(name).scan().to_arrow()["id"].to_pylist())
        assert sorted(self.client.read(name)["id"].to_pylist()) == found
        return found


SETUPS = ["sqlite-disk", pytest.param("postgres-minio", marks=pytest.mark.long)]


def deploy(request: pytest.FixtureRequest, folder: Path) -> Deployment:
    """For a fixture whose parameter names a ledger and a store, as in `SETUPS`."""
    ledger, store = request.param.split("-")
    return Deployment(
        folder,
        SqliteLedgers(folder) if ledger == "sqlite" else PostgresLedgers(request.getfixturevalue("postgres")),
        Disk(folder.resolve()) if store == "disk" else request.getfixturevalue("minio"),
    )
