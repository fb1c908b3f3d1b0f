"""A real Trino server on loopback. Its Delta Lake connector shares no code with the Delta kernel."""

import os
import uuid
from pathlib import Path
from urllib.parse import urlparse

from testbed import fetch
from testbed.process import Process, free_port
from testbed.web import send

JVM_OPTIONS = (
    "-Xmx2g",
    "-XX:TieredStopAtLevel=1",
    "-Dfile.encoding=UTF-8",
    "-Duser.timezone=UTC",
    "-Djdk.attach.allowAttachSelf=true",
)


def _write_properties(file: Path, properties: dict[str, object]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    return file


class Trino(Process):
    """Statements run in the schema `delta.db`, whose metastore is a folder.

    `iceberg` is the text of a properties file, for a further catalog named `lakerun`.
    """

    def __init__(self, folder: Path, iceberg: str | None = None):
        home = fetch.trino()
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        (folder / "plugin").mkdir()
        (folder / "plugin" / "delta-lake").symlink_to(home / "plugin" / "delta-lake")
        delta = {
            "connector.name": "delta_lake",
            "hive.metastore": "file",
            "hive.metastore.catalog.dir": (folder / "metastore").as_uri(),
            "delta.register-table-procedure.enabled": "true",
            "delta.enable-non-concurrent-writes": "true",
        }
        _write_properties(folder / "etc" / "catalog" / "delta.properties", delta)
        if iceberg:
            (folder / "plugin" / "iceberg").symlink_to(home / "plugin" / "iceberg")
            (folder / "etc" / "catalog" / "lakerun.properties").write_text(iceberg)
        server = {
            "node.environment": "testbed",
            "node.bind-ip": "127.0.0.1",
            "node.internal-address": "127.0.0.1",
            "http-server.http.port": port,
            "http-server.log.enabled": "false",
            "discovery.uri": self.url,
            "web-ui.enabled": "false",
        }
        config = _write_properties(folder / "etc" / "config.properties", server)
        options = (*JVM_OPTIONS, f"-Djava.io.tmpdir={folder}", f"-Dconfig={config}")
        libraries = os.pathsep.join(map(str, sorted((home / "lib").glob("*.jar"))))
        command = [fetch.jdk() / "java", *options, "-cp", libraries, "io.trino.server.TrinoServer"]
        super().__init__(command, folder, {"AWS_EC2_METADATA_DISABLED": "true"})
        self.wait_until(lambda: "SERVER STARTED" in self.log.read_text())
        self.wait_until(self._can_scan)

    def _can_scan(self) -> bool:
        """For some seconds after its start, the server does not know that it has the connector."""
        try:
            self.sql("CREATE SCHEMA IF NOT EXISTS db")
            self.sql("CREATE TABLE IF NOT EXISTS probe AS SELECT 1 n")
            return self.sql("SELECT n FROM probe") == [{"n": 1}]
        except RuntimeError:
            return False

    def sql(self, statement: str) -> list[dict]:
        """The rows, as Trino's protocol has them. Raises RuntimeError with Trino's message."""
        headers = {"X-Trino-User": "testbed", "X-Trino-Catalog": "delta", "X-Trino-Schema": "db"}
        page = send(self.url, "POST", "/v1/statement", body=statement.encode(), headers=headers).json()
        rows = []
        while True:
            if "error" in page:
                raise RuntimeError(f"{statement}: {page['error']['message']}\n{page['error']['failureInfo']}"[:4000])
            names = [column["name"] for column in page.get("columns", [])]
            rows += [dict(zip(names, row, strict=True)) for row in page.get("data", [])]
            if "nextUri" not in page:
                return rows
            page = send(self.url, "GET", urlparse(page["nextUri"]).path, headers=headers).json()

    def register(self, table: Path) -> str:
        """Gives the Delta table in a folder a new name, and returns that."""
        name = f"t{uuid.uuid4().hex}"
        self.sql(f"CALL system.register_table('db', '{name}', 'file://{table}')")
        return name
