"""A statement that outgrows its memory or its time is ended, and nothing else is."""

import concurrent.futures

import psutil
import pyarrow as pa
import pytest

from harness import refused, wait_until
from harness.memory import as_in_a_container
from harness.tables import fresh
from tiers import long

IDS = 20_000
BIG = "repeat(repeat(CAST(id AS STRING), 10000), 6)"
ENDLESS = "SELECT count(*) FROM range(1000000000000) WHERE id % 7 = 8"
# One call of one function, which nothing can interrupt.
SLOW_CALL = "levenshtein(repeat(repeat('a', 999), 1000), repeat(repeat('b', 999), 1000))"


def chain(first, step, length):
    """Common table expressions, each made of the one before, which `step` calls `{t}`."""
    steps = (f"t{n + 1} AS ({step.format(t=f't{n}')})" for n in range(length))
    return f"WITH t0 AS ({first}), {', '.join(steps)} SELECT * FROM t{length}"


GROWING = {
    "repeat": f"SELECT sum(length({BIG})) FROM {{n}}",
    "window": "SELECT sum(size(all_ids)) FROM (SELECT collect_list(id) OVER () AS all_ids FROM {n})",
    "running window": "SELECT max(length(s)) FROM "
    "(SELECT string_agg(lpad(string(id), 99), '') OVER (ORDER BY id) s FROM {n})",
    "replace": "SELECT max(length(replace(lpad(string(id), 9000, 'a'), 'a', repeat('b', 9000)))) FROM {n}",
    "arrays": "SELECT max(size(array_repeat(array_repeat(id, 10000), 10000))) FROM {n}",
    "constant": "SELECT length(repeat(repeat(repeat('abc', 10000), 10000), 7))",
    "broadcast": "SELECT id, repeat(repeat('x', 10000), 100) FROM {n}",
    "explode": "SELECT max(length(s) + e) FROM (SELECT repeat(repeat(string(id), 10000), 100) s, "
    "explode(array_repeat(id, 10000)) e FROM {n} WHERE id = 1)",
    "doubled text": chain("SELECT string(id) AS s FROM {n}", "SELECT s || s AS s FROM {t}", 30),
    "doubled plan": chain("SELECT 1 AS a", "SELECT * FROM {t} UNION ALL SELECT * FROM {t}", 40),
    "white space": "SELECT" + " " * 4_000_000 + "1",
}
QUICK = ["repeat", "window", "broadcast"]


@pytest.fixture(scope="module")
def numbers(small_server):
    name = f"db.{fresh()}"
    if not small_server.alive():
        small_server.restart()
    small_server.client.write(name, pa.table({"id": range(IDS)}))
    return name


def workers(server):
    return psutil.Process(server.pid).children()


def is_idle(server):
    processes = [psutil.Process(server.pid), *workers(server)]

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    try:
        before = spent()
        processes[0].cpu_percent(0.5)
        return spent() - before < 0.02
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("name", [*QUICK, *long(*(name for name in GROWING if name not in QUICK))])
def test_a_statement_that_outgrows_the_memory(server, client, numbers, name):
    with as_in_a_container(server), refused("LIMIT_EXCEEDED", "--memory"):
        client.sql(GROWING[name].replace("{n}", numbers))


def test_filters_checks_and_formats_that_outgrow_the_memory(server, client, numbers):
    condition = f"length({BIG}) < 0"
    run_id = client.stage(numbers, pa.table({"id": range(IDS)}))
    for call in (
        lambda: client.read(numbers, filter=condition),
        lambda: client.commit(run_id, checks=[condition]),
        lambda: client.call("DeleteRows", table={"name": numbers}, filter=condition),
        lambda: client.read(numbers, columns=[{"name": "id", "format": "x" * 1_000_000 + "0"}]),
    ):
        with as_in_a_container(server), refused("LIMIT_EXCEEDED", "--memory"):
            call()
    assert client.read(numbers).num_rows == IDS


@pytest.mark.parametrize("operand", ["part", "'aaaaaaaaaa'"], ids=["column", "constant"])
def test_a_constraint_that_outgrows_the_memory(server, client, operand):
    text = "length(" + "replace(" * 9 + operand + ", 'a', 'aaaaaaaaaa')" * 9 + ") > 0"
    with as_in_a_container(server), refused("LIMIT_EXCEEDED", "constraint"):
        table = {"name": f"db.{fresh()}", "format": "delta"}
        client.write(table, pa.table({"part": ["a" * 10]}), table_properties={"delta.constraints.c": text})


def test_a_constraint_with_large_steps_is_computed_in_pieces(server, client):
    table = {"name": f"db.{fresh()}", "format": "delta"}
    properties = {"delta.constraints.c": f"length(replace(part, 'a', '{'b' * 1000}')) = 100000"}
    client.write(table, pa.table({"part": ["a" * 100] * 400}), table_properties=properties)
    with refused("BAD_VALUE", "row 399"):
        client.write(table, pa.table({"part": ["a" * 100] * 399 + ["a"]}))


@pytest.mark.long
def test_a_statement_beside_one_that_is_ended_goes_on(server, client, numbers):
    writer, reader = client.exchange("SELECT id FROM range(3000000)")
    writer.done_writing()
    count = reader.read_chunk().data.num_rows
    with as_in_a_container(server), refused("LIMIT_EXCEEDED"):
        client.sql(GROWING["repeat"].replace("{n}", numbers))
    assert count + reader.read_all().num_rows == 3_000_000


@pytest.mark.long
def test_many_growing_statements_at_once(server, client, numbers):
    def grow(_):
        with refused("LIMIT_EXCEEDED", "--memory"):
            client.sql(GROWING["repeat"].replace("{n}", numbers))

    with as_in_a_container(server), concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(grow, range(8)))


@pytest.mark.long
def test_more_open_results_than_workers(client):
    """Each result is too large for the connection to hold, and none is read on until all have begun."""
    begun = []
    for _ in range(8):
        writer, reader = client.exchange("SELECT id FROM range(4000000)")
        writer.done_writing()
        begun.append((writer, reader, reader.read_chunk().data))
    for _, reader, first in begun:
        ids = pa.chunked_array([first["id"], *reader.read_all()["id"].chunks])
        assert ids.equals(pa.chunked_array([pa.arange(0, 4_000_000)]))


SLOW = {
    "planning": f"SELECT {SLOW_CALL}",
    "running": f"SELECT {SLOW_CALL.replace('), 1000)', '), 1000 + id)')} FROM range(1)",
    "doubled type": chain("SELECT 1 AS s", "SELECT named_struct('a', s, 'b', s) AS s FROM {t}", 40),
}


@pytest.mark.parametrize("name", ["planning", *long("running", "doubled type")])
def test_work_stops_at_the_time_limit(start_server, name):
    server = start_server(config="limits.sql_seconds = 1")
    with refused("TIME_LIMIT"):
        server.client.sql(SLOW[name])
    wait_until(lambda: is_idle(server), "the server to fall idle", timeout=20)


def busy_worker(server):
    return wait_until(lambda: [it for it in workers(server) if it.cpu_times().user > 0.5], "a busy worker")[0]


def test_a_worker_ends_with_its_server(start_server):
    server = start_server()
    writer, _ = server.client.exchange(f"SELECT {SLOW_CALL}")
    writer.done_writing()
    worker = busy_worker(server)

    server.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the worker to end")


@pytest.mark.long
def test_a_worker_leaves_sigterm_to_its_server(start_server):
    server = start_server()
    writer, reader = server.client.exchange("SELECT id FROM range(10000000)")
    writer.done_writing()
    count = reader.read_chunk().data.num_rows
    (worker,) = workers(server)

    worker.terminate()

    assert count + sum(chunk.data.num_rows for chunk in reader) == 10_000_000


def test_a_write_whose_worker_dies_leaves_no_trace(start_server):
    server = start_server()
    writer, reader = server.client.exchange(f"CREATE TABLE db.t AS {ENDLESS}")
    writer.done_writing()

    busy_worker(server).kill()

    with refused("UNAVAILABLE", "worker"):
        reader.read_all()
    assert [run["state"] for run in server.client.call("ListRuns")["runs"]] == ["aborted"]
    assert server.client.sql("SELECT 1 AS n")["n"].to_pylist() == [1]
