"""MinIO behind a proxy that makes each request wait. Servers go through the proxy, and checks go around it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable

from benchmark.bench import Bench
from benchmark.report import Measure
from benchmark.verify import verify_rows
from harness import Server, configs, readers
from testbed.distant import Distant, Trip
from testbed.postgres import Postgres
from testbed.stores import Minio

# Several round trips, so that work which goes on after a reply is not taken for finished between two requests.
QUIET_SECONDS = 0.3
MOST_SETTLING_SECONDS = 10


@dataclass(frozen=True)
class Store:
    """A table is given by a contender's folder, whose last two names are its place in the bucket."""

    bench: Bench
    minio: Minio
    proxy: Distant
    wait: float

    def server(self, *flags: str, **settings: object) -> contextlib.AbstractContextManager[Server]:
        storage = configs.for_store(self.minio, endpoint=self.proxy.url)
        return self.bench.server(*flags, config=configs.toml({"warehouse": self.minio.root} | settings | storage))

    @contextlib.contextmanager
    def replicas(self, count: int) -> Iterator[list[Server]]:
        """Servers on one PostgreSQL ledger."""
        with Postgres() as postgres, contextlib.ExitStack() as servers:
            yield [servers.enter_context(self.server(ledger=postgres.url())) for _ in range(count)]

    @contextlib.contextmanager
    def near(self) -> Iterator[None]:
        """No request waits, for preparations."""
        self.proxy.set_wait(0)
        try:
            yield
        finally:
            self.proxy.set_wait(self.wait)

    def take(self) -> list[Trip]:
        """The requests since the last call, with those that a server makes just after it has answered."""
        trips, deadline = self.proxy.take(), time.monotonic() + MOST_SETTLING_SECONDS
        while time.monotonic() < deadline:
            time.sleep(QUIET_SECONDS)
            if not (later := self.proxy.take()):
                break
            trips += later
        return trips

    def uri(self, folder: Path) -> str:
        return f"{self.minio.root}/{folder.parent.name}/{folder.name}"

    def objects(self, folder: Path) -> dict[str, int]:
        """The size of each of a table's files, by its URI."""
        listing = self.minio.s3.get_paginator("list_objects_v2")
        pages = listing.paginate(Bucket=self.minio.bucket, Prefix=f"{folder.parent.name}/{folder.name}/")
        return {f"{self.minio.root}/{item['Key']}": item["Size"] for page in pages for item in page.get("Contents", [])}

    def verify(self, measure: Measure, fmt: str, folder: Path, expected: pa.Table) -> int:
        """Raises unless the format's own library finds these rows. Records the data files, and counts the commits."""
        objects = self.objects(folder)
        if fmt == "delta":
            delta = DeltaTable(self.uri(folder), storage_options=self.minio.environment())
            found, files, commits = readers.scan_delta(delta), delta.file_uris(), delta.version() + 1
        else:
            # The version hint may lag.
            versions = (uri for uri in objects if uri.endswith(".metadata.json"))
            newest = max(versions, key=lambda uri: int(uri.rpartition("/v")[2].partition(".")[0]))
            iceberg = readers.iceberg_table(newest, self._iceberg_properties())
            scan = iceberg.scan(selected_fields=tuple(expected.column_names))
            found, files = scan.to_arrow(), [task.file.file_path for task in scan.plan_files()]
            commits = iceberg.metadata.next_sequence_number() - 1
        verify_rows(measure, found, expected)
        measure.files.append(len(files))
        measure.bytes.append(sum(objects[file] for file in files))
        return commits

    def _iceberg_properties(self) -> dict[str, str]:
        return {
            "s3.endpoint": self.minio.url,
            # Without a region, PyIceberg would ask AWS for the bucket's.
            "s3.region": self.minio.region,
            "s3.access-key-id": self.minio.access_key,
            "s3.secret-access-key": self.minio.secret_key,
        }


@contextlib.contextmanager
def distant_store(bench: Bench, wait: float) -> Iterator[Store]:
    (bench.folder / "minio").mkdir()
    with Minio(bench.folder / "minio") as minio, Distant(minio.url, bench.folder / "proxy", wait) as proxy:
        yield Store(bench, minio, proxy, wait)
