"""A private server on this machine, which lives no longer than the Python process that starts it.

The server gets a random token on its standard input, and stops when that pipe closes. Only this process holds the
other end, so the system closes it however the process ends.
"""

import atexit
import contextlib
import importlib.metadata
import os
import secrets
import shutil
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from lakerun.client import Lake
from lakerun.connection import Connection
from lakerun.errors import FailedPrecondition

Location = str | os.PathLike[str]

LOG_NAME = "server.log"


def start(
    folder: Location = "lakerun-data",
    *,
    config: Location | None = None,
    warehouse: Location | None = None,
    ledger: str | None = None,
    memory: str | int | None = None,
    spill_dir: Location | None = None,
    http_listen: str | None = None,
    log_format: str | None = None,
    grace_seconds: int | None = None,
    env: Mapping[str, str] | None = None,
    program: Location | None = None,
    retry_seconds: float = 60,
) -> "LocalLake":
    """Starts a private server on `folder`, and returns once it accepts calls.

    The server stops with `stop()`, at the end of a `with` block, or when this process ends. Calls with the same
    arguments share one server, which stops when all of their lakes have been stopped.

    Args:
        folder: Holds the tables under `warehouse/`, the ledger and `server.log`. It is made if it is missing.
        config: A TOML file of profiles, catalogs, sources and limits. Its TLS and authentication are not used.
        warehouse: A folder or URI for named tables, in place of `folder/warehouse`.
        ledger: `sqlite://FILE` or `postgres://...`, in place of `folder/ledger.db`.
        memory: The memory budget for rows, in bytes or as text such as `"512MiB"`. It is 1 GiB by default.
        spill_dir: Takes what does not fit in memory, in place of `folder/spill`.
        http_listen: Where to serve the console and the REST catalog, such as `"127.0.0.1:0"`. See `http_url`.
        log_format: `"text"` or `"json"`.
        grace_seconds: How long calls in progress get to finish when the server stops. It is 25 by default.
        env: Variables to add to the server's environment, such as cloud credentials.
        program: The `lakerun` binary. By default it is that of the package `lakerun-server`, or else the one on `PATH`.
        retry_seconds: How long a call is repeated after a passing failure.

    Raises:
        FileNotFoundError: There is no `lakerun` binary.
        FailedPrecondition: The server refused to start. The message has its reason.
    """
    folder = Path(folder).expanduser().absolute()
    # Settings travel as variables, since other users can read a command line, and `ledger` may hold a password.
    settings = {
        "LAKERUN_DATA_DIR": folder,
        "LAKERUN_CONFIG": config,
        "LAKERUN_WAREHOUSE": warehouse,
        "LAKERUN_LEDGER": ledger,
        "LAKERUN_MEMORY": memory,
        "LAKERUN_SPILL_DIR": spill_dir,
        "LAKERUN_LISTEN": "127.0.0.1:0",
        "LAKERUN_HTTP_LISTEN": http_listen or "",
        "LAKERUN_LOG_FORMAT": log_format,
        "LAKERUN_GRACE_SECONDS": grace_seconds,
    }
    # Variables that were set for another server must not send this one's tables elsewhere.
    variables = {name: value for name, value in os.environ.items() if name not in settings}
    variables.setdefault("LAKERUN_LOG", "warn")
    variables.update(env or {})
    variables.update({name: _text(value) for name, value in settings.items() if value is not None})
    launch = _Launch(os.fspath(program or _find_program()), folder, variables, Path.cwd(), _read(config))

    with _lock:
        server = next((server for server in _servers if server.launch == launch and server.is_running()), None)
        server = server or _Server(launch)
        claim = object()
        server.claims.add(claim)
    connection = Connection(server.url, token=server.token, retry_seconds=retry_seconds)
    return LocalLake(connection, folder=folder, http_url=server.http_url, _server=server, _claim=claim)


@dataclass(frozen=True, kw_only=True)
class LocalLake(Lake):
    """A `Lake` on a server that `start` has started. Pickled, it is a plain `Lake` on the same server."""

    folder: Path
    """The folder that was given to `start`, as an absolute path."""
    http_url: str | None
    """The address of the console and the REST catalog, with `http_listen`. They take `connection.token`."""
    _server: "_Server" = field(repr=False)
    _claim: object = field(repr=False)

    @property
    def pid(self) -> int:
        """The server's process id."""
        return self._server.process.pid

    def stop(self) -> None:
        """Stops the server and waits for it, unless another lake shares it. In a forked child it does nothing."""
        with _lock:
            if self._server not in _servers:
                return
            self._server.claims.discard(self._claim)
            if self._server.claims:
                return
            self._server.release()
        self._server.process.wait()
        # The server will not come back, so a later call should fail at once.
        object.__setattr__(self, "connection", replace(self.connection, retry_seconds=0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lake, (self.connection,)


def _text(value: Location | int) -> str:
    return str(value) if isinstance(value, int) else os.fspath(value)


def _read(file: Location | None) -> bytes | None:
    return None if file is None else Path(file).read_bytes()


def _find_program() -> Location:
    """The wheel's binary is found through its record, since its environment need not be on `PATH`."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("lakerun-server") or ():
            if file.name == "lakerun" and Path(file.locate()).is_file():
                return Path(file.locate())
    if found := shutil.which("lakerun"):
        return found
    raise FileNotFoundError("there is no lakerun server: install the package lakerun-server, or put lakerun on PATH")


@dataclass(frozen=True)
class _Launch:
    """All that decides how a server behaves. Equal launches can share one."""

    program: str
    folder: Path
    variables: dict[str, str] = field(repr=False)
    working_folder: Path
    config: bytes | None = field(repr=False)


class _Server:
    """A running `lakerun serve --private`. It is made and released under `_lock`."""

    def __init__(self, launch: _Launch) -> None:
        self.launch = launch
        self.token = secrets.token_hex(32)
        self.claims: set[object] = set()
        launch.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(launch.folder / LOG_NAME, "ab") as log:
            self._log_offset = log.tell()
            with _fork_lock:
                self.process = subprocess.Popen(
                    [launch.program, "serve", "--private"],
                    env=launch.variables,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    # Ctrl-C is for Python, which may go on afterwards, as a notebook does.
                    start_new_session=True,
                )
                _servers.append(self)
        try:
            self._send_token()
            self.url = "grpc://" + self._address("listening on ")
            has_http = launch.variables["LAKERUN_HTTP_LISTEN"]
            self.http_url = "http://" + self._address("http listening on ") if has_http else None
        except BaseException:
            self.release()
            self.process.kill()
            self.process.wait()
            raise

    def _send_token(self) -> None:
        assert self.process.stdin
        # If the server has already ended, `_address` says why.
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{self.token}\n".encode())

    def _address(self, prefix: str) -> str:
        assert self.process.stdout
        while line := self.process.stdout.readline().decode(errors="replace"):
            if line.startswith(prefix):
                return line.removeprefix(prefix).strip()
        status = self.process.wait()
        with open(self.launch.folder / LOG_NAME, "rb") as log:
            log.seek(self._log_offset)
            reason = log.read().decode(errors="replace").strip() or f"it ended with status {status}"
        raise FailedPrecondition(f"FAILED_PRECONDITION: {self.launch.program} did not start: {reason}")

    def is_running(self) -> bool:
        return self.process.poll() is None

    def release(self) -> None:
        """Closes this process's ends of the pipes. The server stops once no process has them."""
        assert self.process.stdin and self.process.stdout
        with _fork_lock:
            self.process.stdin.close()
            self.process.stdout.close()
            _servers.remove(self)


_servers: list[_Server] = []
_lock = threading.Lock()
# Held across a fork, so that the child finds every pipe that it has inherited in `_servers`.
_fork_lock = threading.RLock()


def _stop_all() -> None:
    for server in list(_servers):
        server.release()
        server.process.wait()


def _disown_all() -> None:
    """A forked worker may outlive its parent, and must not keep the parent's servers alive."""
    global _lock, _fork_lock
    _lock = threading.Lock()
    _fork_lock = threading.RLock()
    for server in list(_servers):
        server.release()


atexit.register(_stop_all)
# Windows has no fork, and no server either, but the package is imported there.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork_lock.acquire(), after_in_parent=lambda: _fork_lock.release(), after_in_child=_disown_all
    )
