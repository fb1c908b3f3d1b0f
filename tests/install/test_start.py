"""`lakerun.start`: its options, and who may call its server."""

import os
import pickle
import stat
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

import lakerun
from harness import binary, readers, wait_until
from lakerun import errors
from testbed.web import send

ROWS = [{"id": 1}, {"id": 2}]


def test_a_folder_gets_tables_that_outlive_the_server(start, tmp_path):
    with start("lake") as lake:
        lake.write("db.orders", ROWS)
        lake.write(tmp_path / "elsewhere", ROWS, format="delta")

    assert not psutil.pid_exists(lake.pid)
    assert lake.folder == tmp_path / "lake"
    readers.assert_same_rows(readers.read_iceberg(lake.folder / "warehouse/db/orders"), ROWS)
    readers.assert_same_rows(readers.read_delta(tmp_path / "elsewhere"), ROWS)
    assert start("lake").sql("SELECT id FROM db.orders ORDER BY id").to_pylist() == ROWS
    assert lake.connection.retry_seconds == 0
    with pytest.raises(errors.LakerunError):
        lake.write("db.late", ROWS)


def test_the_servers_options(start, tmp_path):
    (tmp_path / "lakerun.toml").write_text("[limits]\ncolumns = 2")
    lake = start(
        "lake",
        config="lakerun.toml",
        warehouse=tmp_path / "tables",
        ledger=f"sqlite://{tmp_path}/own.db",
        memory=128 << 20,
        spill_dir="spills",
        log_format="json",
        grace_seconds=1,
        env={"LAKERUN_LOG": "info"},
    )

    lake.write("db.orders", ROWS)
    with pytest.raises(errors.LimitExceeded):
        lake.write("db.wide", {"a": [1], "b": [2], "c": [3]})
    lake.stop()

    readers.assert_same_rows(readers.read_iceberg(tmp_path / "tables/db/orders"), ROWS)
    assert (tmp_path / "own.db").is_file() and (tmp_path / "spills").is_dir()
    assert [file.name for file in lake.folder.iterdir()] == ["server.log"]
    assert '"message":"stopping"' in (lake.folder / "server.log").read_text()


def test_settings_for_another_server_do_not_redirect_it(start, tmp_path, monkeypatch):
    for name in ("WAREHOUSE", "DATA_DIR", "CONFIG", "TOKEN_FILE"):
        monkeypatch.setenv(f"LAKERUN_{name}", str(tmp_path / "other"))

    start("lake").write("db.orders", ROWS)

    readers.assert_same_rows(readers.read_iceberg(tmp_path / "lake/warehouse/db/orders"), ROWS)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"memory": "1MiB"}, "memory must be at least 64MiB"), ({"grace_seconds": -1}, "--grace-seconds")],
)
def test_a_refusal_to_start_has_the_servers_reason_and_no_older_one(start, options, reason):
    children = psutil.Process().children()
    with pytest.raises(errors.FailedPrecondition, match="lots"):
        start("lake", memory="lots")

    with pytest.raises(errors.FailedPrecondition, match=reason) as refusal:
        start("lake", **options)

    assert "lots" not in str(refusal.value)
    assert set(psutil.Process().children()) <= set(children)


def test_a_missing_binary_says_how_to_get_one(start, tmp_path):
    (tmp_path / "bin/lakerun").rename(tmp_path / "moved")

    with pytest.raises(FileNotFoundError, match="install the package lakerun-server"):
        start("lake")

    assert start("lake", program=tmp_path / "moved").write("db.orders", ROWS).rows == 2


def test_only_the_owner_gets_in(start, tmp_path):
    (tmp_path / "tokens").write_text("other dummy-token-of-another\n")
    (tmp_path / "lakerun.toml").write_text(
        "listen = '127.0.0.1:0'\nhttp_listen = '127.0.0.1:0'\nallow_unauthenticated = true\n"
        "auth.tokens_file = 'tokens'\nprincipals.other.admin = ['*']"
    )
    lake = start("lake", config="lakerun.toml", ledger=f"sqlite://{tmp_path}/private.db")
    token = lake.connection.token
    lake.write("db.orders", ROWS)

    for guess in (None, "dummy-token-of-another", start("second").connection.token):
        stranger = lakerun.connect(lake.connection.url, token=guess)
        with pytest.raises(errors.Unauthenticated):
            stranger.write("db.orders", ROWS, "append")
        with pytest.raises(errors.Unauthenticated):
            stranger.sql("SELECT * FROM db.orders")

    server = psutil.Process(lake.pid)
    ports = [socket.laddr for socket in server.net_connections() if socket.status == psutil.CONN_LISTEN]
    assert [f"grpc://{port.ip}:{port.port}" for port in ports] == [lake.connection.url]
    assert ports[0].ip == "127.0.0.1"
    assert server.cmdline()[1:] == ["serve", "--private"]
    assert token not in repr(lake) + repr(server.environ())
    assert not [file for file in lake.folder.rglob("*") if file.is_file() and token.encode() in file.read_bytes()]
    assert stat.S_IMODE(lake.folder.stat().st_mode) == 0o700


def test_the_http_port_needs_the_token_too(start):
    lake = start("lake", http_listen="127.0.0.1:0")
    owner = {"authorization": f"Bearer {lake.connection.token}"}

    assert send(lake.http_url, "GET", "/iceberg/v1/config").status == 401
    assert send(lake.http_url, "GET", "/iceberg/v1/config", headers=owner).status == 200


@pytest.mark.parametrize("line", ["", "\n", "short\n"])
def test_a_private_server_refuses_a_weak_token(on_path, line):
    command = [binary(), "serve", "--private", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        server.stdin.write(line.encode())
        server.stdin.flush() if line else server.stdin.close()

        assert server.stdout.readline() == b""
        assert not line or b"at least 16" in server.stderr.read()


def test_equal_calls_share_a_server_until_the_last_stops(start):
    first, second, other = start("lake"), start(Path("lake").absolute()), start("lake", memory="128MiB")
    assert first.pid == second.pid != other.pid

    first.stop()
    first.stop()
    second.write("db.orders", ROWS)
    second.stop()

    assert not psutil.pid_exists(second.pid)
    assert other.sql("SELECT id FROM db.orders ORDER BY id").to_pylist() == ROWS


def test_a_server_that_has_died_is_not_shared(start):
    dead = start("lake")
    os.kill(dead.pid, 9)
    # Waits until it can be collected, and leaves that to the package.
    os.waitid(os.P_PID, dead.pid, os.WEXITED | os.WNOWAIT)

    assert start("lake").write("db.orders", ROWS).rows == 2


def test_the_server_outlives_the_thread_that_started_it(start):
    lakes = []
    thread = threading.Thread(target=lambda: lakes.append(start("lake")))
    thread.start()
    thread.join()
    wait_until(lambda: thread.native_id not in {it.id for it in psutil.Process().threads()}, "the thread's end")

    assert lakes[0].write("db.orders", ROWS).rows == 2


def test_a_pickled_lake_calls_the_same_server_and_cannot_stop_it(start):
    lake = start("lake")

    copy = pickle.loads(pickle.dumps(lake))

    assert type(copy) is lakerun.Lake
    assert copy.write("db.orders", ROWS).rows == 2
