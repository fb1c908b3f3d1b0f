"""A REST catalog with the transactions endpoint. It is a second server's `ledger` catalog, behind a proxy."""

import pytest

from harness import configs, refused
from harness.callers import outcome
from harness.rows import rows
from harness.runs import await_state
from joint.scene import BY_ID, commit_runs, states
from testbed import faults
from testbed.web import Proxy, Reply

TRANSACTION = "POST .*/transactions/commit"


@pytest.fixture
def proxy(server):
    with Proxy(server.http_url) as started:
        yield started


@pytest.fixture
def writer(serve, server, proxy):
    return serve(
        configs.for_catalog(f"{proxy.url}/iceberg", warehouse="main") | {"allow": [str(server.catalog_folder)]}
    )


@pytest.fixture
def tables(server):
    return [server.table([1]), server.table([1])]


def stage(writer, tables):
    appended, merged = (f"lake.{table.identifier}" for table in tables)
    return [writer.client.stage(appended, rows([2])), writer.client.stage(merged, rows([1, 2]), "merge", **BY_ID)]


def assert_landed_once(tables):
    assert [(table.ids(), len(table.versions())) for table in tables] == [([1, 2], 2)] * 2


def test_one_request_carries_all_the_tables(writer, proxy, tables):
    assert commit_runs(writer.client, *stage(writer, tables))["atomic"]

    (request,) = proxy.seen("POST ")
    assert request.matches(TRANSACTION) and len(request.json()["table-changes"]) == 2
    assert_landed_once(tables)


@pytest.mark.in_turn("action")
@pytest.mark.parametrize("action", [faults.apply_then(None), faults.refuse(503)], ids=["reply lost", "not served"])
def test_a_request_with_no_answer_lands_once(writer, proxy, tables, action):
    fault = proxy.inject(TRANSACTION, action, times=1)

    commit_runs(writer.client, *stage(writer, tables))

    assert fault.hits == 1
    assert_landed_once(tables)


@pytest.mark.long
def test_a_late_request_cannot_land_after_its_successor(writer, proxy, tables):
    late = faults.Delayed()
    proxy.inject(TRANSACTION, late, times=1)

    commit_runs(writer.client, *stage(writer, tables))

    assert late.deliver().status == 409
    assert_landed_once(tables)


def test_a_rival_on_one_table_makes_all_try_again(server, writer, proxy, tables):
    proxy.inject(TRANSACTION, faults.after(lambda: server.client.write(tables[0].name, rows([3]))), times=1)

    commit_runs(writer.client, *stage(writer, tables))

    assert [request.status for request in proxy.seen(TRANSACTION)] == [409, 204]
    assert [table.ids() for table in tables] == [[1, 2, 3], [1, 2]]


def test_after_a_refusal_aborting_one_run_aborts_all(writer, proxy, tables):
    runs = stage(writer, tables)
    proxy.inject(TRANSACTION, faults.refuse(403))

    with refused("ACCESS_DENIED"):
        commit_runs(writer.client, *runs)
    writer.client.abort(runs[1])

    assert states(writer.client, *runs) == ["aborted"] * 2
    for table in tables:
        assert table.ids() == [1]
        table.await_no_orphans()


def crash_at_the_request(writer, proxy, background, runs, applied):
    with faults.Hold(applied) as hold:
        proxy.inject(TRANSACTION, hold, times=1)
        commit = background.submit(outcome, commit_runs, writer.client, *runs)
        hold.await_arrival()
        writer.kill()
    assert commit.result(60) == "NO_ANSWER"


@pytest.mark.in_turn("applied")
@pytest.mark.parametrize("applied", [False, True])
def test_after_a_crash_no_run_can_be_aborted_and_all_land(writer, proxy, tables, background, applied):
    runs = stage(writer, tables)
    crash_at_the_request(writer, proxy, background, runs, applied)
    writer.start()

    with refused("WRONG_STATE"):
        writer.client.abort(runs[0])
    writer.client.commit(runs[1])

    await_state(writer.client, runs[0], "committed")
    assert_landed_once(tables)


@pytest.mark.long
def test_a_run_that_changed_nothing_does_not_fail_after_the_others_have_landed(
    server, writer, proxy, tables, background
):
    idle = server.table([1])
    runs = [*stage(writer, tables), writer.client.stage(f"lake.{idle.identifier}", rows([]))]
    crash_at_the_request(writer, proxy, background, runs, applied=True)
    server.client.sql(f"DROP TABLE {idle.name}")
    writer.start()

    commit_runs(writer.client, *runs)

    assert states(writer.client, *runs) == ["committed"] * 3
    assert_landed_once(tables)


@pytest.mark.long
def test_a_run_that_changes_nothing_does_not_keep_the_others_in_doubt(server, writer, proxy, tables, background):
    idle = server.table([1])
    runs = [*stage(writer, tables), writer.client.stage(f"lake.{idle.identifier}", rows([]))]
    crash_at_the_request(writer, proxy, background, runs, applied=False)
    server.client.sql(f"DROP TABLE {idle.name}")
    writer.start()

    commit_runs(writer.client, *runs)

    assert_landed_once(tables)


@pytest.mark.long
def test_one_table_shows_that_a_run_on_a_dropped_table_has_landed_too(server, writer, proxy, tables, background):
    runs = stage(writer, tables)
    crash_at_the_request(writer, proxy, background, runs, applied=True)
    server.client.sql(f"DROP TABLE {tables[0].name}")
    writer.start()

    commit_runs(writer.client, *runs)

    assert states(writer.client, *runs) == ["committed"] * 2


def test_a_new_table_needs_allow_partial(server, writer):
    tables = [server.table([1]), server.table()]
    runs = stage(writer, tables)

    with refused("UNSUPPORTED_TABLE", tables[1].identifier, "is new"):
        commit_runs(writer.client, *runs)

    assert not commit_runs(writer.client, *runs, allow_partial=True)["atomic"]
    assert [table.ids() for table in tables] == [[1, 2]] * 2


def test_a_catalog_that_lists_no_such_endpoint_is_refused(proxy, tables, request):
    def without_transactions(_request, serve):
        config = serve().json()
        return Reply.of(config | {"endpoints": [it for it in config["endpoints"] if "transactions" not in it]})

    proxy.inject("GET .*/config", without_transactions)
    writer = request.getfixturevalue("writer")

    with refused("UNSUPPORTED_TABLE", "transactions endpoint"):
        commit_runs(writer.client, *stage(writer, tables))
