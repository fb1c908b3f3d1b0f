"""Servers with an HTTP port and credentials, and the tables that they share."""

import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from harness import Client, Server, wait_until
from lakes import configs
from lakes.tables import PathTable, fresh
from operations.callers import Caller
from testbed import web
from testbed.faults import WAIT_SECONDS
from testbed.stores import Disk

HTTP = {"http_listen": "127.0.0.1:0"}


def token(principal: str) -> str:
    return f"dummy-token-of-{principal}"


def replace(path: Path, content: str) -> Path:
    """Writes a file in one step, so that no reader sees half of it."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(content)
    return draft.replace(path)


def tokens(folder: Path, principals: dict[str, dict], also: Iterable[str] = ()) -> dict:
    """Settings that give each principal its entry and its `token`. Those in `also` get a token only."""
    lines = "".join(f"{name} {token(name)}\n" for name in [*principals, *also] if name != "*")
    return {"auth": {"tokens_file": replace(folder / "tokens", lines)}, "principals": principals}


class Replica(Server):
    """A server whose configuration file holds `settings`."""

    def __init__(self, root: Path, settings: dict, **options):
        super().__init__(root, config=configs.toml(settings), **options)
        self._has_http = "http_listen" in settings

    def start(self) -> Self:
        super().start()
        if self._has_http:
            self.read_http_address()
        return self

    def read_http_address(self) -> None:
        line = self.process.stdout.readline().decode()
        assert line.startswith("http listening on "), line
        self.http_url = f"http://{line.split()[-1]}"

    def caller(self, principal: str) -> Caller:
        return Caller(self.address, token(principal))

    def http(self, path: str) -> web.Reply:
        return web.send(self.http_url, "GET", path)

    def await_readiness(self, status: int) -> None:
        wait_until(lambda: self.http("/readyz").status == status, f"/readyz to answer {status}")

    def samples(self) -> list:
        families = text_string_to_metric_families(self.http("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        found = (sample for sample in self.samples() if sample.name == f"lakerun_{name}")
        return sum(sample.value for sample in found if labels.items() <= sample.labels.items())

    def await_metric(self, name: str, value: float, **labels: str) -> None:
        """A figure may follow the reply that caused it."""
        try:
            wait_until(lambda: self.metric(name, **labels) == value, timeout=30)
        except TimeoutError:
            raise AssertionError(f"{name} {labels} is {self.metric(name, **labels)}, not {value}") from None

    def signal(self, number: int = signal.SIGTERM) -> None:
        self.process.send_signal(number)

    def exit_code(self) -> int:
        return self.process.wait(WAIT_SECONDS)


class NamedTable(PathTable):
    """A new name in a local warehouse. `ref` goes by that name."""

    def __init__(self, warehouse: Disk, fmt: str = "iceberg", namespace: str = "sales"):
        self.name = f"{namespace}.{fresh()}"
        super().__init__(warehouse, fmt, self.name.replace(".", "/"))
        self.path = warehouse.folder / self.key
        self.ref = {"name": self.name, "format": fmt}


class Hold:
    """An action for `inject` that keeps a request waiting, before it is served or with `applied` after.

    When its `with` block ends, a request that was not released is dropped.
    """

    def __init__(self, applied: bool = False):
        self._applied = applied
        self._arrived, self._over = threading.Event(), threading.Event()
        self._released = False

    def __call__(self, _request, serve):
        reply = serve() if self._applied else None
        self._arrived.set()
        self._over.wait(WAIT_SECONDS)
        return (reply or serve()) if self._released else None

    def await_arrival(self) -> None:
        assert self._arrived.wait(WAIT_SECONDS), "no request arrived"

    def release(self) -> None:
        self._released = True
        self._over.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._over.set()


def attempts(client: Client, run_id: str) -> list[str]:
    """The state of every attempt of every stream."""
    return [attempt["state"] for stream in client.get(run_id)["streams"] for attempt in stream["attempts"]]


def await_attempts(client: Client, run_id: str, *states: str) -> None:
    wait_until(lambda: attempts(client, run_id) == list(states), f"the attempts to be {states}")


def await_state(client: Client, run_id: str, state: str) -> dict:
    wait_until(lambda: client.get(run_id)["state"] == state, f"the run to be {state}", WAIT_SECONDS, 0.1)
    return client.get(run_id)


def await_only(table: PathTable, ids: Iterable[int]) -> None:
    """The table has exactly these rows, and in the end no other data file."""
    assert table.ids() == sorted(ids)
    live = table.live_files()
    wait_until(lambda: table.data_files() == live, "dead files to be deleted")
