"""A program that starts a server, does what its arguments say, prints the server's pid, and waits for a line."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import lakerun


def write_part(stream: lakerun.Stream) -> lakerun.Receipt:
    return stream.write({"part": [stream.name]})


def write_table(lake: lakerun.Lake) -> int:
    return lake.write("db.whole", {"id": [1]}).rows


def plain() -> lakerun.LocalLake:
    lake = lakerun.start("lake")
    # A statement makes the server start a process of its own.
    lake.sql("SELECT 1")
    return lake


def thread() -> lakerun.LocalLake:
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(plain).result()


def lasting_fork() -> lakerun.LocalLake:
    """The child stays until standard input closes, as the worker of a killed pool does."""
    lake = lakerun.start("lake")
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    return lake


def ending_fork() -> lakerun.LocalLake:
    with lakerun.start("lake") as lake:
        if os.fork() == 0:
            lake.stop()
            sys.exit()
        os.wait()
        write_table(lake)
    return lake


def pool(method: str) -> lakerun.LocalLake:
    lake = lakerun.start("lake")
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as workers:
        with lake.run("db.parts") as run:
            run.add(workers.map(write_part, [run.stream(f"part-{number}") for number in range(4)]))
        workers.submit(write_table, lake).result()
    return lake


def fork_after_each_call() -> lakerun.LocalLake:
    lake = lakerun.start("lake")
    for _ in range(10):
        lake.pipes()
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
            workers.submit(lake.pipes).result()
    write_table(lake)
    return lake


def fork_during_a_call() -> lakerun.LocalLake:
    lake = lakerun.start("lake")
    with lake.connection.flight() as flight, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
        flight.list_actions(lake.connection.options())
        Path("refusal").write_text(repr(workers.submit(lake.pipes).exception()))
    return lake


if __name__ == "__main__":
    lake = globals()[sys.argv[1]](*sys.argv[2:])
    signal.signal(signal.SIGINT, lambda *_: None)
    print(lake.pid, flush=True)
    if sys.stdin.readline() == "write\n":
        write_table(lake)
