"""The server of `lakerun.start` serves its owner's workers, and ends with its owner."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import readers, wait_until
from tiers import long


@pytest.fixture
def own(on_path):
    """Runs `owner.py` in a process group of its own, and returns it and its server's pid."""
    with contextlib.ExitStack() as owners:

        def kill_group(owner):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(owner.pid, signal.SIGKILL)

        def own(*args):
            command = [sys.executable, Path(__file__).with_name("owner.py"), *args]
            owner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            owners.enter_context(owner)
            owners.callback(kill_group, owner)
            return owner, int(owner.stdout.readline())

        yield own


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["plain", "thread", "lasting_fork"])
def test_nothing_is_left_when_python_is_killed(own, how):
    owner, pid = own(how)
    server = psutil.Process(pid)
    processes = [server, *server.children(recursive=True)]
    assert not has_ended(server) and (len(processes) > 1 or how == "lasting_fork")

    owner.kill()

    wait_until(lambda: all(map(has_ended, processes)), "the end of the server and its workers")


def test_python_waits_for_its_server_as_it_exits(own):
    owner, pid = own("plain")

    owner.communicate(b"\n")

    assert owner.returncode == 0
    assert not psutil.pid_exists(pid)


def test_ctrl_c_leaves_the_server_to_python(own, tmp_path):
    owner, _ = own("plain")

    os.killpg(owner.pid, signal.SIGINT)
    owner.communicate(b"write\n")

    assert owner.returncode == 0
    assert readers.read_iceberg(tmp_path / "lake/warehouse/db/whole").num_rows == 1


@pytest.mark.parametrize("how", ["ending_fork", "fork_after_each_call"])
def test_a_forked_child_neither_stops_the_server_nor_hangs(own, tmp_path, how):
    own(how)

    assert readers.read_iceberg(tmp_path / "lake/warehouse/db/whole").num_rows == 1


@pytest.mark.long
def test_a_child_that_is_forked_during_a_call_is_told_to_use_spawn(own, tmp_path):
    own("fork_during_a_call")

    assert "forked while its parent had a call open" in (tmp_path / "refusal").read_text()


@pytest.mark.parametrize("method", ["fork", "spawn", *long("forkserver")])
def test_a_process_pool_makes_one_commit(own, tmp_path, method):
    own("pool", method)

    parts = tmp_path / "lake/warehouse/db/parts"
    readers.assert_same_rows(readers.read_iceberg(parts), [{"part": f"part-{number}"} for number in range(4)])
    assert len(readers.commits("iceberg", parts)) == 1
    assert readers.read_iceberg(tmp_path / "lake/warehouse/db/whole").num_rows == 1
