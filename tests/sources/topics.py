"""A mock Kafka cluster, and a server whose pipe `p` reads it into the namespace `lake`."""

from pathlib import Path

from harness import configs, readers, refused, wait_until
from harness.replica import Replica
from harness.tables import NamedTable
from testbed.kafka import Kafka
from testbed.stores import Disk

MAPPING = "kafka.%,lake.%"
DEAD_LETTERS = {"dead_letter_table": "lake.rejected"}


def numbered(ids) -> list[dict]:
    return [{"id": n} for n in ids]


class Stream:
    """The cluster has no topics, and the server is not yet started."""

    def __init__(self, root: Path, fmt: str = "iceberg"):
        self.fmt = fmt
        self.kafka = Kafka()
        self.server = Replica(root)
        self.warehouse = root.resolve() / "warehouse"

    def configure(self, source: dict | None = None, pipe: dict | None = None, **settings: object) -> dict:
        """By default the source takes the topic `t`. Returns the server's settings."""
        source = source or {}
        own = {"type": "kafka", "brokers": self.kafka.brokers, "properties": {"fetch.wait.max.ms": "50"}}
        own |= {} if "topic_pattern" in source else {"topics": ["t"]}
        pipes = {"p": {"source": "k", "mapping": MAPPING, "format": self.fmt} | (pipe or {})}
        settings = {"warehouse": self.warehouse, "sources": {"k": own | source}, "pipes": pipes} | settings
        self.server.config = configs.toml(settings)
        return settings

    def start(self, source: dict | None = None, **pipe: object) -> None:
        self.configure(source, pipe)
        self.server.start()

    def lose_ledger(self) -> None:
        """Kills the server, and deletes its ledger."""
        self.server.kill()
        files = list(self.server.data_dir.glob("ledger.db*"))
        assert files
        for file in files:
            file.unlink()

    def call(self, action: str, **body: object) -> dict:
        return self.server.client.call(action, name="p", **body)

    def sync(self) -> dict:
        """Returns the status of the source, once all records are committed."""
        (producer,) = self.call("SyncPipe")["producers"]
        return producer

    def halt(self) -> str:
        """Why the pipe halts before it has committed all records."""
        with refused("PIPE_HALTED"):
            self.sync()
        return self.call("GetPipe")["error"]

    def quiesce(self) -> None:
        self.call("QuiescePipe")
        wait_until(lambda: not any(each["connected"] for each in self.call("GetPipe")["producers"]))

    def table(self, name: str = "t") -> NamedTable:
        return NamedTable(Disk(self.warehouse), self.fmt, f"lake.{name}")

    def assert_holds(self, rows: list[dict], name: str = "t") -> None:
        readers.assert_same_rows(self.table(name).read(), rows)

    def dead_letters(self) -> list[dict]:
        return sorted(self.table("rejected").read().to_pylist(), key=lambda row: (row["producer"], row["position"]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.kill()
        self.kafka.__exit__()
        assert not self.server.log_path.exists() or "panicked" not in self.server.log(), self.server.log()
