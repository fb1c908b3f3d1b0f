"""Joint commits beside each other, beside readers, and through crashes."""

import contextlib
import itertools
import random
import threading
import time

import pytest

import lakerun
from harness import wait_until
from harness.rows import rows
from harness.runs import await_state
from joint.scene import BY_ID, commit_runs
from tiers import long


@pytest.mark.parametrize("count", [8, *long(60)])
def test_commits_in_every_order_all_land(serve, ledger, background, count):
    first = serve(ledger)
    catalog = {"catalogs": {"main": {"type": "ledger", "warehouse": first.catalog_folder}}}
    servers = [first, serve(ledger | catalog)] if ledger else [first]
    tables = [first.table([-1]) for _ in range(3)]
    orders = [order for size in (3, 2, 1) for order in itertools.permutations(tables, size)]
    chosen = [orders[number * 7 % len(orders)] for number in range(count)]

    def commit(number):
        client = servers[number % len(servers)].client
        rng = random.Random(number)
        modes = [("merge", BY_ID) if rng.random() < 0.3 else ("append", {}) for _ in chosen[number]]
        runs = [
            client.stage(table.name, rows([number]), mode, **options)
            for table, (mode, options) in zip(chosen[number], modes, strict=True)
        ]
        commit_runs(client, *runs)

    list(background.map(commit, range(count), timeout=240))

    for table in tables:
        assert table.ids() == [-1, *(number for number in range(count) if table in chosen[number])]
        table.await_no_orphans()


def test_the_same_call_from_many_callers_lands_once(server, client, background):
    tables = [server.table([1]), server.table([1]), server.table()]
    runs = [client.stage(table.name, rows([2]), "merge", **BY_ID) for table in tables[:1]]
    runs += [client.stage(table.name, rows([2])) for table in tables[1:]]

    replies = list(background.map(lambda step: commit_runs(client, *runs[::step]), [1, -1] * 4, timeout=120))

    assert len({(run["run_id"], run["version"]) for reply in replies for run in reply["runs"]}) == 3
    assert [table.ids() for table in tables] == [[1, 2], [1, 2], [2]]


@pytest.mark.parametrize(("commits", "kills"), [(6, 2), pytest.param(200, 20, marks=pytest.mark.long)])
def test_a_reader_never_sees_one_table_without_the_other(serve, ledger, background, commits, kills):
    server = serve(ledger)
    facts, latest = server.table([0]), server.table([0])
    lake = lakerun.connect(server.url)
    query = f"SELECT (SELECT count(*) - 1 FROM {facts.name}) AS facts, (SELECT max(id) FROM {latest.name}) AS latest"
    is_over = threading.Event()
    seen = []

    def poll():
        impatient = lakerun.connect(server.url, retry_seconds=0)
        while not is_over.wait(0.005):
            with contextlib.suppress(lakerun.errors.Unavailable):
                seen.extend(impatient.sql(query).to_pylist())

    def stage(number):
        runs = [lake.run(facts.name, "append"), lake.run(latest.name, "overwrite")]
        for run in runs:
            run.write(rows([number]))
        return runs

    reader = background.submit(poll)
    rng = random.Random(commits)
    commit_seconds = 0
    try:
        for number in range(1, commits + 1):
            runs = stage(number)
            began = time.monotonic()
            commit = background.submit(lake.commit_runs, runs)
            if number % (commits // kills) == 0:
                # Spreads the crashes over the steps of a commit.
                time.sleep(rng.uniform(0, commit_seconds))
                server.restart()
            commit.result(120)
            commit_seconds = time.monotonic() - began
            if number % (commits // kills) == 1:
                due = {"facts": number, "latest": number}
                wait_until(lambda due=due: due in seen or reader.done(), "the reader to catch up")
    finally:
        is_over.set()
    reader.result(120)

    assert [row for row in seen if row["facts"] != row["latest"]] == []
    assert len({row["facts"] for row in seen}) >= kills
    assert (facts.ids(), latest.ids()) == (list(range(commits + 1)), [commits])
    assert len(facts.versions()) == len(latest.versions()) == commits + 1


@pytest.mark.long
def test_frozen_runs_land_after_a_crash_with_no_caller(serve, ledger, disk, background):
    server = serve(ledger, env=disk.env)
    tables = [server.table([1, 2]), server.table()]
    runs = [server.client.stage(table.name, rows([2], "b"), "merge", **BY_ID) for table in tables]

    with disk.fault("hold-data"):
        background.submit(commit_runs, server.client, *runs)
        disk.await_hit("hold-data")
        server.kill()
    server.start()

    for run in runs:
        await_state(server.client, run, "committed")
    assert [table.rows() for table in tables] == [[(1, "a"), (2, "b")], [(2, "b")]]
