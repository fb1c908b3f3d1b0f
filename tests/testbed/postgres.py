"""A real PostgreSQL on loopback.

`python -m testbed.postgres COMMAND...` runs a command while one is up, with its URL in LAKERUN_TEST_POSTGRES.
Where PostgreSQL cannot be had, it runs the command without that variable, or fails under `CI=true`.
"""

import contextlib
import functools
import os
import platform
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from testbed import debian, fetch
from testbed.process import START_SECONDS, free_port

POSTGRES = "postgresql=18.6"
# PostgreSQL will not run as root, and the user that it then runs as cannot see into root's home folder.
CACHE_FOR_ROOT = Path("/var/cache/lakerun/testbed")


@functools.cache
def programs(package: str = POSTGRES) -> Path:
    """PostgreSQL's `bin` folder."""
    if os.geteuid() != 0:
        return fetch.conda(package)
    umask = os.umask(0o022)
    try:
        return fetch.conda(package, CACHE_FOR_ROOT)
    finally:
        os.umask(umask)


def _debian_major() -> int:
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    return {"bookworm": 15, "trixie": 17, "jammy": 14, "noble": 16}.get(release, 18)


class Postgres:
    """A server that lives as long as its `with` block. The role `user` may create databases, and is no superuser.

    With `tls`, the PEM files of a certificate and its key, it takes TLS connections only. With `logical`, `user` may
    read changes through `pgoutput`. With `decoding`, it may also read them through Debian's build of wal2json, and the
    server has the version that this was built for.
    """

    user = "lakerun"
    password = "postgres-dummy-secret"

    def __init__(self, tls: tuple[Path, Path] | None = None, decoding: bool = False, logical: bool = False):
        self.port = free_port()
        self._logical = logical or decoding
        self._decoding = decoding
        self._programs = programs(f"postgresql={_debian_major()}") if decoding else programs()
        self._child: subprocess.Popen[bytes] | None = None
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="lakerun-postgres-", dir="/tmp" if self._owner else None))
        try:
            self._initialize(tls)
            self.start()
            may = "LOGIN CREATEDB REPLICATION" if self._logical else "LOGIN CREATEDB"
            role = f"CREATE ROLE {self.user} {may} PASSWORD '{self.password}'"
            self._psql("postgres", "postgres", role, f"CREATE DATABASE {self.user} OWNER {self.user}")
        except BaseException:
            self.close()
            raise

    def url(self, database: str = user, role: str = user) -> str:
        """The superuser `postgres` has the same password."""
        return f"postgres://{role}:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self) -> str:
        """Returns the name of a new, empty database."""
        name = f"db_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name}")
        return name

    def sql(self, statement: str, database: str = user) -> list[str]:
        """The rows of the result, with `|` between columns."""
        return self._psql(self.user, database, statement)

    def pgbench(self, *arguments: str, database: str = user) -> None:
        fetch.run(self._programs / "pgbench", *arguments, self.url(database), env=self._environment())

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def start(self) -> None:
        """Returns once it accepts connections. The port stays the same across restarts."""
        self._child = self._spawn("postgres", "-D", "data")
        ready = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        deadline = time.monotonic() + START_SECONDS
        while subprocess.run(ready, env=self._environment(), check=False).returncode != 0:
            if self._child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{self.log()[-4000:]}")
            time.sleep(0.05)

    def stop(self) -> None:
        """Stops as a crash does: connections break, and the next start replays the log."""
        if self._child:
            self._child.send_signal(signal.SIGQUIT)
            self._child.wait()
            self._child = None

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """After the block, the server is put back to where it was before, as from a snapshot of its disk."""
        self.stop()
        fetch.run("cp", "-a", "data", "saved", cwd=self._folder)
        self.start()
        yield
        self.stop()
        shutil.rmtree(self._folder / "data")
        (self._folder / "saved").rename(self._folder / "data")
        self.start()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _initialize(self, tls: tuple[Path, Path] | None) -> None:
        self._hand_over(self._folder)
        self._write("password", self.password)
        options = ("-U", "postgres", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        if self._spawn("initdb", "-D", "data", *options).wait() != 0:
            raise RuntimeError(f"initdb failed:\n{self.log()[-4000:]}")
        # Without fsync, commits still outlive the server's processes: only a crash of the machine would lose them.
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", "fsync": "off"}
        settings |= {"max_connections": 300, "shared_buffers": "32MB", "jit": "off", "ssl": "on" if tls else "off"}
        if self._logical:
            settings["wal_level"] = "logical"
        if self._decoding:
            major = _debian_major()
            plugin = debian.program(f"postgresql-{major}-wal2json", f"usr/lib/postgresql/{major}/lib/wal2json.so")
            self._hand_over(Path(shutil.copy(plugin, self._folder)))
            settings["dynamic_library_path"] = f"$libdir:{self._folder}"
        self._write("data/postgresql.auto.conf", "".join(f"{key} = '{value}'\n" for key, value in settings.items()))
        self._write("data/pg_hba.conf", f"{'hostssl' if tls else 'host'} all all 127.0.0.1/32 scram-sha-256\n")
        if tls:
            self._write("data/server.crt", tls[0].read_text())
            self._write("data/server.key", tls[1].read_text())

    def _write(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text)
        (self._folder / name).chmod(0o600)
        self._hand_over(self._folder / name)

    def _hand_over(self, path: Path) -> None:
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)

    def _environment(self) -> dict[str, str]:
        """None of the developer's `PG*` settings."""
        return {"PATH": os.defpath, "LC_ALL": "C", "HOME": str(self._folder), "PGPASSWORD": self.password}

    def _spawn(self, program: str, *args: str) -> subprocess.Popen[bytes]:
        identity = {"user": self._owner.pw_uid, "group": self._owner.pw_gid, "extra_groups": []} if self._owner else {}
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                [self._programs / program, *args],
                cwd=self._folder,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **identity,
            )

    def _psql(self, user: str, database: str, *statements: str) -> list[str]:
        target = ("-h", "127.0.0.1", "-p", str(self.port), "-U", user, "-d", database)
        command = [self._programs / "psql", "-XqAtw", "-v", "ON_ERROR_STOP=1", *target]
        command += [f"--command={statement}" for statement in statements]
        done = subprocess.run(command, env=self._environment(), capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{statements} failed: {done.stderr}")
        return done.stdout.splitlines()


def main(command: list[str]) -> int:
    if not command:
        sys.exit("usage: python -m testbed.postgres COMMAND...")
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    env = dict(os.environ)
    with contextlib.ExitStack() as started:
        try:
            env["LAKERUN_TEST_POSTGRES"] = started.enter_context(Postgres()).url()
        except pytest.skip.Exception as skipped:
            print(f"SKIPPED the ledger's suite on PostgreSQL: {skipped}", file=sys.stderr)
        except pytest.fail.Exception as failure:
            sys.exit(f"FAILED the ledger's suite on PostgreSQL: {failure}")
        code = subprocess.call(command, env=env)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
