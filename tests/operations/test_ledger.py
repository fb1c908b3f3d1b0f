"""The PostgreSQL ledger: connecting, migrating, its clock, outages and pruning."""

import contextlib
import datetime
import sqlite3
from pathlib import Path

import psycopg2
import pytest
from cryptography import x509

from harness import wait_until
from harness.callers import outcome
from harness.replica import HTTP
from harness.rows import rows
from harness.runs import await_state
from operations.skew import clock_ahead, needs_preloading
from testbed.pki import Authority
from testbed.postgres import Postgres

pytestmark = pytest.mark.in_turn("fmt")


@pytest.fixture(scope="module")
def secure(authority):
    identity = authority.server()
    with Postgres((identity.certificate, identity.key)) as database:
        yield database


def verified(postgres: Postgres, roots: Path) -> dict:
    return {"ledger": f"{postgres.url()}?sslmode=verify-full&sslrootcert={roots}"}


def test_a_ledger_that_takes_tls_only(serve, secure, authority, iceberg):
    serve(verified(secure, authority.file)).client.write(iceberg.ref, rows([1]))

    iceberg.assert_holds([1])
    assert secure.sql("SELECT state FROM runs") == ["committed"]


def test_a_ledger_signed_by_another_authority_is_refused(serve, secure, tmp_path):
    with pytest.raises(RuntimeError, match="(?i)certificate"):
        serve(verified(secure, Authority(tmp_path).file))


def test_a_ledger_certified_for_another_name_is_refused(serve, authority):
    identity = authority.issue("elsewhere", x509.DNSName("elsewhere.invalid"))
    with Postgres((identity.certificate, identity.key)) as other, pytest.raises(RuntimeError, match="(?i)certificate"):
        serve(verified(other, authority.file))


def test_tls_that_is_asked_for_is_not_given_up(serve, postgres, authority):
    with pytest.raises(RuntimeError, match="(?i)tls|ssl"):
        serve(verified(postgres, authority.file))


def test_a_wrong_password_stops_the_start_and_is_not_shown(serve, postgres):
    with pytest.raises(RuntimeError, match="password authentication failed") as caught:
        serve({"ledger": postgres.url().replace(postgres.password, "wrong-dummy-secret")})

    assert "wrong-dummy-secret" not in str(caught.value)


def test_the_password_stays_out_of_the_log(serve, postgres, ledger, iceberg):
    replica = serve(ledger, {"LAKERUN_LOG": "debug"})
    run_id = replica.client.write(iceberg.ref, rows([1]))["run_id"]

    assert replica.stop() == 0
    assert run_id in replica.log()
    assert postgres.password not in replica.log()


def test_replicas_that_start_together_migrate_once(serve, ledger, iceberg, background):
    replicas = [serve(ledger, start=False) for _ in range(6)]

    list(background.map(lambda replica: replica.start(), replicas))

    run_id = replicas[0].client.begin(iceberg.ref)
    for n, replica in enumerate(replicas):
        replica.client.put(run_id, f"part-{n}", rows([n]))
    replicas[-1].client.commit(run_id, expected_streams=6)
    iceberg.assert_holds(range(6))


NEXT_MIGRATION = "INSERT INTO migrations (version) SELECT MAX(version) + 1 FROM migrations"


def test_a_newer_ledger_is_refused_and_left_alone(serve, postgres, database, ledger, iceberg):
    first = serve(ledger)
    run_id = first.client.begin(iceberg.ref)
    first.stop()
    (version,) = postgres.sql(f"{NEXT_MIGRATION} RETURNING version", database)

    with pytest.raises(RuntimeError, match=rf"ledger.*\b{version}\b.*upgrade"):
        serve(ledger)

    assert postgres.sql("SELECT MAX(version) FROM migrations", database) == [version]
    assert postgres.sql("SELECT id, state FROM runs", database) == [f"{run_id}|open"]


def test_a_newer_sqlite_ledger_is_refused(serve):
    server = serve()
    server.stop()
    connection = sqlite3.connect(server.data_dir / "ledger.db", isolation_level=None)
    connection.execute(NEXT_MIGRATION)
    connection.close()

    with pytest.raises(RuntimeError, match="ledger.*upgrade"):
        server.start()


@needs_preloading
def test_a_replica_whose_clock_is_ahead_expires_no_lease_early(serve, ledger, iceberg, tmp_path):
    punctual = serve(ledger)
    run_id = punctual.client.stage(iceberg.ref, rows([1]))
    punctual.kill()
    ahead = serve(ledger, clock_ahead(tmp_path))

    brief = await_state(ahead.client, ahead.client.begin(iceberg.ref, lease_seconds=1), "aborted")

    now, hour = datetime.datetime.now(datetime.UTC), datetime.timedelta(hours=1)
    assert datetime.datetime.fromisoformat(ahead.log().splitlines()[-1].split()[0]) > now + hour
    assert datetime.datetime.fromisoformat(brief["created_at"]) < now + hour
    assert ahead.client.get(run_id)["state"] == "open"


def test_a_replica_opens_at_most_16_connections(serve, postgres, database, ledger, iceberg, background):
    client = serve(ledger).client
    run_id = client.begin(iceberg.ref)
    others = f"FROM pg_stat_activity WHERE datname = '{database}' AND query NOT LIKE '%pg_sleep%'"
    lock = background.submit(postgres.sql, "BEGIN; LOCK runs; SELECT pg_sleep(120)", database)
    sleeper = f"FROM pg_stat_activity WHERE datname = '{database}' AND wait_event = 'PgSleep'"
    wait_until(lambda: postgres.sql(f"SELECT pid {sleeper}"), "the lock")

    calls = [background.submit(client.get, run_id) for _ in range(30)]
    wait_until(lambda: int(postgres.sql(f"SELECT COUNT(*) {others}")[0]) >= 12, "calls to queue")
    postgres.sql(f"SELECT pg_cancel_backend(pid) {sleeper}")

    assert {call.result()["state"] for call in calls} == {"open"}
    assert lock.exception()
    assert int(postgres.sql(f"SELECT COUNT(*) {others}")[0]) <= 16


def test_a_run_and_its_open_stream_outlive_a_crash_of_the_database(serve, postgres, ledger, table):
    client = serve(ledger).client
    run_id = client.stage(table.ref, rows([1]))
    upload = client.upload(run_id, "slow", rows([]).schema).write(rows([2]))
    wait_until(lambda: len(client.get(run_id)["streams"]) == 2)

    postgres.restart()

    upload.write(rows([3])).seal()
    client.commit(run_id, expected_streams=2)
    table.await_holds([1, 2, 3])


def test_a_replica_is_unready_but_healthy_while_the_ledger_is_down(serve, postgres, ledger, iceberg):
    replica = serve(ledger | HTTP)
    replica.await_readiness(200)

    postgres.stop()
    try:
        replica.await_readiness(503)
        assert (replica.http("/healthz").status, replica.http("/metrics").status) == (200, 200)
    finally:
        postgres.start()

    replica.await_readiness(200)
    replica.client.write(iceberg.ref, rows([1]))
    iceberg.assert_holds([1])


@pytest.mark.long
def test_finished_runs_are_pruned_and_open_ones_are_not(serve, postgres, database, ledger, table):
    settings = ledger | {"limits": {"keep_runs_seconds": 2}}
    first, second = serve(settings), serve(settings).client
    still_open = first.client.stage(table.ref, rows([1]))
    committed = first.client.write(table.ref, rows([2]), idempotency_key="k")["run_id"]
    aborted = first.client.abort(first.client.stage(table.ref, rows([3])))["run_id"]
    first.kill()

    for run_id in (committed, aborted):
        wait_until(lambda run_id=run_id: outcome(second.get, run_id) == "RUN_NOT_FOUND", "pruning", timeout=120)

    assert [run["run_id"] for run in second.call("ListRuns")["runs"]] == [still_open]
    parts = postgres.sql("SELECT table_name FROM information_schema.columns WHERE column_name = 'run_id'", database)
    owners = {owner for part in parts for owner in postgres.sql(f"SELECT run_id FROM {part}", database)}
    assert owners == {still_open}
    assert second.begin(table.ref, idempotency_key="k") != committed
    second.commit(still_open)
    table.assert_holds([1, 2])


def test_a_key_whose_run_is_pruned_during_the_call_begins_a_new_run(
    serve, postgres, database, ledger, iceberg, background
):
    client = serve(ledger).client
    pruned = client.begin(iceberg.ref, idempotency_key="k")
    # The call finds that the lease has ended, and so waits for the run's row.
    postgres.sql("UPDATE runs SET expires_ms = 0", database)
    with contextlib.closing(psycopg2.connect(postgres.url(database))) as pruning:
        pruning.cursor().execute("DELETE FROM runs")
        begun = background.submit(client.begin, iceberg.ref, idempotency_key="k")
        waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
        wait_until(lambda: postgres.sql(waiting, database), "the call to wait")
        pruning.commit()

    assert begun.result() != pruned
