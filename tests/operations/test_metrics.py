"""The HTTP port, read with Prometheus's own parser, and JSON logs."""

import json
import re

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import FORMATS, refused, wait_until
from harness.callers import outcome
from harness.metrics import documented_metrics, served_metrics
from harness.replica import HTTP
from harness.rows import rows
from harness.runs import await_state
from harness.tables import PathTable
from harness.tokens import token, tokens
from harness.wire import Wire
from testbed import faults
from testbed.faults import Hold

pytestmark = pytest.mark.in_turn("fmt")

SCHEMA = rows([]).schema


def test_there_is_no_http_port_unless_it_is_set(serve):
    replica = serve()
    replica.client.call("ListRuns")

    listening = [found.laddr for found in psutil.Process(replica.pid).net_connections() if found.status == "LISTEN"]

    assert [f"{host}:{port}" for host, port in listening] == [replica.address]


@pytest.mark.parametrize(
    "options", [{"flags": ["--http-listen", "127.0.0.1:0"]}, {"env": {"LAKERUN_HTTP_LISTEN": "127.0.0.1:0"}}], ids=list
)
def test_the_probes_and_the_page_of_metrics(serve, options):
    replica = serve(**options)

    replica.await_readiness(200)
    assert [replica.http(path).status for path in ("/healthz", "/metrics", "/other")] == [200, 200, 404]
    assert replica.http("/metrics").headers["content-type"].startswith("text/plain")


def test_a_taken_http_port_stops_the_start_and_is_named(serve):
    taken = serve().address

    with pytest.raises(RuntimeError, match=taken):
        serve({"http_listen": taken})


def test_rows_bytes_attempts_and_runs_are_counted_once(serve, table):
    replica = serve(HTTP)
    client, data = replica.client, rows(range(1000))
    run_id = client.stage(table.ref, data)
    with refused("MISSING_SEAL"):
        client.upload(run_id, "part-0", SCHEMA).write(rows(range(10))).finish()
    client.commit(run_id)
    client.commit(run_id)
    client.write(table.ref, rows(range(5)), "ignore")
    aborted = client.abort(client.stage(table.ref, rows([1])))["run_id"]
    client.abort(aborted)
    await_state(client, client.begin(table.ref, lease_seconds=1), "aborted")

    for ending in ("committed", "skipped", "aborted", "expired"):
        replica.await_metric("runs_total", 1, outcome=ending)
    replica.await_metric("received_rows_total", 1016)
    replica.await_metric("attempts_total", 3, outcome="sealed")
    replica.await_metric("attempts_total", 1, outcome="failed")
    replica.await_metric("errors_total", 1, reason="MISSING_SEAL")
    replica.await_metric("committed_rows_total", 1000, format=table.fmt)
    stored = sum(len(table.store.get(key)) for key in table.live_files())
    replica.await_metric("committed_bytes_total", stored, format=table.fmt)
    replica.await_metric("commit_duration_seconds_count", 1, format=table.fmt)
    assert replica.metric("commit_duration_seconds_bucket", le="+Inf") == 1
    assert replica.metric("commit_duration_seconds_sum") > 0
    assert data.nbytes <= replica.metric("received_bytes_total") < 2 * data.nbytes
    assert replica.metric("commit_retries_total") == replica.metric("commit_conflicts_total") == 0
    assert replica.metric("errors_total") == 1


def test_retries_and_conflicts_are_counted(serve, minio, s3_proxy, proxied, rival, fmt):
    replica, table = serve(HTTP | proxied), PathTable(minio, fmt)
    rival.write(table.ref, rows([0]))
    overwrite = replica.client.stage(table.ref, rows([9]), "overwrite")
    s3_proxy.inject(table.commit_request, faults.after(lambda: rival.write(table.ref, rows([1]))), 2)

    replica.client.write(table.ref, rows([2]))
    with refused("CONFLICT"):
        replica.client.commit(overwrite)

    replica.await_metric("commit_retries_total", 2, format=fmt)
    replica.await_metric("commit_conflicts_total", 1, format=fmt)
    replica.await_metric("errors_total", 1, reason="CONFLICT")
    replica.await_metric("runs_total", 1, outcome="aborted")
    assert table.ids() == [0, 1, 1, 2]


def test_open_streams_and_memory_rise_and_fall(serve, iceberg):
    replica = serve(HTTP | {"memory": "128MiB"})
    run_id = replica.client.begin(iceberg.ref)
    assert replica.metric("memory_budget_bytes") == 128 << 20
    for_the_connection = replica.metric("memory_used_bytes")

    sealed, cut = (replica.client.upload(run_id, name, SCHEMA).write(rows(range(10_000))) for name in "ab")

    replica.await_metric("open_streams", 2)
    wait_until(lambda: for_the_connection < replica.metric("memory_used_bytes") <= 128 << 20, "memory to be reserved")
    sealed.seal()
    replica.await_metric("open_streams", 1)
    assert outcome(cut.finish) == "MISSING_SEAL"
    replica.await_metric("open_streams", 0)
    replica.await_metric("memory_used_bytes", for_the_connection)


def test_every_replica_reports_the_ledgers_open_and_unsettled_runs(serve, ledger, minio, s3_proxy, proxied, background):
    busy, watching = serve(ledger | proxied | HTTP), serve(ledger | proxied | HTTP)
    table, age = PathTable(minio, "iceberg"), "oldest_unsettled_run_age_seconds"
    run_id, _ = busy.client.stage(table.ref, rows([1])), busy.client.begin(table.ref)
    watching.await_metric("open_runs", 2)
    assert watching.metric(age) == 0

    with Hold() as hold:
        s3_proxy.inject(table.commit_request, hold)
        commit = background.submit(busy.client.commit, run_id)
        first = wait_until(lambda: watching.metric(age), "the run to count as unsettled")
        wait_until(lambda: min(watching.metric(age), busy.metric(age)) > first, "its age to grow")
        assert watching.metric("open_runs") == 2
        hold.release()

    commit.result()
    for replica in (busy, watching):
        replica.await_metric("open_runs", 1)
        replica.await_metric(age, 0)


def test_the_documented_metrics_exist_with_bounded_labels(serve, minio, s3_proxy, proxied, rival, tmp_path):
    replica = serve(HTTP | proxied | tokens(tmp_path, {"airflow": {"admin": ["s3://lake/*"]}}))
    client, table = replica.caller("airflow"), PathTable(minio, "delta")
    client.write(table.ref, rows([0]))
    overwrite = client.stage(table.ref, rows([1]), "overwrite")
    s3_proxy.inject(table.commit_request, faults.after(lambda: rival.write(table.ref, rows([2]))), 1)
    client.write(table.ref, rows([3]))
    failures = [
        outcome(client.commit, overwrite),
        outcome(client.begin, "hr.salaries"),
        outcome(client.call, "MadeUpAction"),
        outcome(replica.client.call, "ListRuns"),
    ]
    assert failures == ["CONFLICT", "NOT_PERMITTED", "INVALID_REQUEST", "UNAUTHENTICATED"]
    with Wire(replica.address, token("airflow")) as wire:
        assert outcome(wire.send, "made.Up/Method") == "UNIMPLEMENTED"
    assert replica.http("/console/").status == 200

    for failure in failures:
        replica.await_metric("errors_total", 1, reason=failure)
    families = list(text_string_to_metric_families(replica.http("/metrics").body.decode()))
    found = {f"{family.name}_total" if family.type == "counter" else family.name: family for family in families}
    assert served_metrics(replica, of_pipes=False) == documented_metrics(of_pipes=False)
    assert found["lakerun_commit_duration_seconds"].type == "histogram"
    assert all(family.documentation and family.type != "unknown" for family in families)
    values = " ".join(value for sample in replica.samples() for value in sample.labels.values())
    assert not re.search(f"{table.key}|{overwrite}|airflow|salaries|(?i:made)", values), values
    assert {sample.labels["format"] for sample in found["lakerun_committed_rows_total"].samples} <= set(FORMATS)


@pytest.mark.parametrize("level", ["info", "debug"])
def test_json_logs_carry_the_run_id(serve, table, level):
    options = {"flags": ["--log-format", "json"]} if level == "info" else {"settings": {"log_format": "json"}}
    replica = serve(env={"LAKERUN_LOG": level}, **options)
    client = replica.client
    committed = client.write(table.ref, rows([1]))["run_id"]
    aborted = client.stage(table.ref, rows([2]))
    assert outcome(client.upload(aborted, "unsealed", SCHEMA).finish) == "MISSING_SEAL"
    client.abort(aborted, reason='a "quoted"\nreason')
    expired = await_state(client, client.begin(table.ref, lease_seconds=1), "aborted")["run_id"]
    assert replica.stop() == 0

    lines = [json.loads(line) for line in replica.log().splitlines()]

    assert all({"timestamp", "level", "message"} <= line.keys() for line in lines)
    for run_id, word in [(committed, "committed"), (aborted, "aborted"), (expired, "expired")]:
        about = [line for line in lines if run_id in json.dumps(line)]
        assert [line for line in about if line.get("run_id") != run_id] == []
        assert any(word in line["message"] for line in about)


def test_an_unknown_log_format_stops_the_start(serve):
    with pytest.raises(RuntimeError, match="yaml"):
        serve(env={"LAKERUN_LOG_FORMAT": "yaml"})
