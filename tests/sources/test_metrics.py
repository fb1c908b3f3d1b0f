"""The pipes' metrics, read with Prometheus's own parser."""

from datetime import UTC, datetime, timedelta

import pytest

from harness import refused, wait_until
from harness.metrics import documented_metrics, served_metrics
from harness.pipes import Pipe, events
from harness.replica import HTTP, Replica


def states(replica: Replica) -> dict[str, float]:
    return {sample.labels["state"]: sample.value for sample in replica.samples() if sample.name == "lakerun_pipe_state"}


def test_events_dead_letters_lag_and_state_follow_a_pipe_and_end_with_it(tmp_path):
    with Replica(tmp_path, HTTP) as replica:
        pipe = Pipe(replica, dead_letter_table="NS.dead", upload_policy="interval:1h")
        producer = pipe.connect().send(events(1, {"id": [1, 2, 3]}, error=[None, "unreadable", None])).tell(flush=True)
        producer.until(3)
        yesterday = datetime.now(UTC) - timedelta(days=1)
        producer.send(events(4, {"id": [4]}, error=[None], time=[yesterday]))

        wait_until(lambda: replica.metric("pipe_lag_seconds", pipe=pipe.name), "a lag")
        assert replica.metric("pipe_lag_seconds") == pytest.approx(86_400, abs=600)
        counted = {name: replica.metric(f"pipe_{name}") for name in ("events_total", "dead_letters_total", "producers")}
        assert counted == {"events_total": 3, "dead_letters_total": 1, "producers": 1}
        assert states(replica) == {"running": 1, "quiesced": 0, "stopped": 0, "halted": 0}
        assert "lakerun_pipe_source_connected" not in served_metrics(replica, of_pipes=True)

        pipe.call("QuiescePipe")
        replica.await_metric("pipe_producers", 0)
        assert (replica.metric("pipe_events_total"), replica.metric("pipe_lag_seconds")) == (4, 0)
        assert states(replica) == {"running": 0, "quiesced": 1, "stopped": 0, "halted": 0}

        pipe.call("DeletePipe")
        wait_until(lambda: not served_metrics(replica, of_pipes=True), "the pipe's series to end", timeout=30)


@pytest.mark.long
def test_every_replica_shows_a_halt_and_counts_outlast_a_restart(tmp_path, postgres):
    settings = HTTP | {"ledger": postgres.url(postgres.create_database()), "warehouse": tmp_path.resolve() / "lake"}
    with Replica(tmp_path / "a", settings) as fed, Replica(tmp_path / "b", settings) as other:
        pipe = Pipe(fed)
        pipe.feed(events(1, {"id": [1, 2]}))
        with refused("PIPE_HALTED"):
            pipe.feed(events(3, {"id": ["n/a"]}))

        for replica in (other, fed.restart()):
            replica.await_metric("pipe_state", 1, state="halted")
            replica.await_metric("pipe_events_total", 2)


@pytest.mark.long
def test_a_mirror_has_every_documented_metric_and_shows_its_troubles(database, new_mirror):
    database.sql("CREATE TABLE prices (id int PRIMARY KEY, amount numeric(9, 2))", "CREATE TABLE notes (text text)")
    mirror = new_mirror().start()
    mirror.sync()
    replica = mirror.server

    # Nothing commits this, so the slot keeps it. Random text does not compress.
    database.sql("INSERT INTO notes SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 70000)")
    wait_until(lambda: replica.metric("pipe_retained_wal_bytes", pipe="shop") > 2**20, "the WAL to be counted")
    assert served_metrics(replica, of_pipes=True) == documented_metrics(of_pipes=True)
    assert (replica.metric("pipe_source_connected"), replica.metric("pipe_halted_tables")) == (1, 0)

    database.sql("INSERT INTO prices VALUES (1, 'NaN')")
    mirror.sync()
    replica.await_metric("pipe_halted_tables", 1)
    replica.await_metric("pipe_events_total", 1)
    replica.await_metric("pipe_backlog", 0)

    database.postgres.stop()
    try:
        replica.await_metric("pipe_source_connected", 0)
        assert states(replica)["running"] == 1
    finally:
        database.postgres.start()
    replica.await_metric("pipe_source_connected", 1)
