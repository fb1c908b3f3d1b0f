"""Starts the binary as a container would be started."""

from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from harness import Server
from testbed.web import Reply, send


class Replica(Server):
    """Takes a container's arguments, but listens on loopback. `ports` are those that the arguments asked for."""

    def __init__(self, root: Path, args: list[str], env: dict[str, str]):
        command, *flags = args
        assert command == "serve"
        self.ports: dict[str, int] = {}
        for index, flag in enumerate(flags):
            name, _, address = flag.partition("=")
            if name in ("--listen", "--http-listen"):
                host, _, port = address.rpartition(":")
                assert host == "0.0.0.0"
                self.ports[name] = int(port)
                flags[index] = f"{name}=127.0.0.1:0"
        super().__init__(root, flags, env=env, listen=None)

    def start(self):
        super().start()
        line = self.process.stdout.readline().decode()
        assert line.startswith("http listening on "), self.log()
        self.http = line.split()[-1]
        return self

    def get(self, path: str) -> Reply:
        return send(f"http://{self.http}", "GET", path)

    def metrics(self) -> dict[str, float]:
        """One value for each name, whatever its labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return {sample.name: sample.value for family in families for sample in family.samples}
