"""The alert rules under promtool, and the rules and the dashboard in a Prometheus that scrapes the binary."""

import json
import re
import subprocess
from urllib.parse import urlencode

import pyarrow as pa
import pytest
import yaml

from deploy.chart import CHART
from deploy.container import Container
from harness import REPO, configs, refused, wait_until
from harness.database import Database
from testbed import debian
from testbed.process import Process, free_port
from testbed.web import send

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
DEPLOYMENT = {"namespace": "data", "service": "lakerun-headless"}
REPLICA = DEPLOYMENT | {"job": "lakerun", "instance": "a"}
PIPE = DEPLOYMENT | {"pipe": "shop"}
RUNNING, HALTED, STOPPED = (
    f'lakerun_pipe_state{{pipe="shop",state="{it}"}}' for it in ("running", "halted", "stopped")
)
CONNECTED = 'lakerun_pipe_source_connected{pipe="shop"}'
RETAINED = 'lakerun_pipe_retained_wal_bytes{pipe="shop"}'

# An hour of a busy, healthy replica, a sample a minute, in promtool's notation.
HEALTHY = {
    "up": "1x60",
    "lakerun_open_runs": "3x60",
    "lakerun_oldest_unsettled_run_age_seconds": "0x40 0+60x8 0x10",
    "lakerun_memory_used_bytes": "500x45 1000x5 500x8",
    "lakerun_memory_budget_bytes": "1000x60",
    'lakerun_errors_total{reason="BAD_VALUE"}': "0+5x60",
    'lakerun_errors_total{reason="UNAVAILABLE"}': "0x55 9x4",
    'lakerun_errors_total{reason="INTERNAL"}': "_x10 1x50",
    'lakerun_attempts_total{outcome="sealed"}': "0+90x60",
    'lakerun_attempts_total{outcome="failed"}': "0+10x60",
    'lakerun_runs_total{outcome="expired"}': "2x60",
    'lakerun_commit_duration_seconds_bucket{le="30"}': "0+95x60",
    'lakerun_commit_duration_seconds_bucket{le="60"}': "0+100x60",
    'lakerun_commit_duration_seconds_bucket{le="+Inf"}': "0+100x60",
    RUNNING: "1x60",
    HALTED: "0x60",
    STOPPED: "0x60",
    CONNECTED: "1x55 0x4",
    RETAINED: "1e9x55 2e10x4",
    'lakerun_pipe_halted_tables{pipe="shop"}': "0x60",
    'lakerun_pipe_lag_seconds{pipe="shop"}': "60x55 2000x4",
    'lakerun_pipe_dead_letters_total{pipe="shop"}': "7x60",
}

# The one alert that is due at the hour's end, its labels, and how the hour differs.
TROUBLES = [
    (None, {}, {}),
    ("LakerunDown", DEPLOYMENT, {"up": "1x50 0x9"}),
    ("LakerunDown", {"job": "lakerun"}, {"up": "1x50 stale"}),
    ("LakerunLedgerUnreachable", DEPLOYMENT, {"lakerun_open_runs": "3x50 stale"}),
    ("LakerunRunUnsettled", DEPLOYMENT, {"lakerun_oldest_unsettled_run_age_seconds": "0x40 0+60x19"}),
    ("LakerunStorageFull", DEPLOYMENT, {'lakerun_errors_total{reason="STORAGE_FULL"}': "_x55 1x5"}),
    ("LakerunStorageFull", DEPLOYMENT, {'lakerun_errors_total{reason="STORAGE_FULL"}': "1x55 2x4"}),
    ("LakerunInternalError", DEPLOYMENT, {'lakerun_errors_total{reason="INTERNAL"}': "_x55 1x5"}),
    ("LakerunInternalError", DEPLOYMENT, {'lakerun_errors_total{reason="INTERNAL"}': "1x55 2x4"}),
    ("LakerunBackendFailing", DEPLOYMENT, {'lakerun_errors_total{reason="ACCESS_DENIED"}': "0x40 1+1x19"}),
    ("LakerunAttemptsFailing", DEPLOYMENT, {'lakerun_attempts_total{outcome="failed"}': "0+40x60"}),
    ("LakerunCommitsSlow", DEPLOYMENT, {'lakerun_commit_duration_seconds_bucket{le="30"}': "0+80x60"}),
    ("LakerunMemoryBudgetFull", REPLICA, {"lakerun_memory_used_bytes": "950x60"}),
    ("LakerunRunsExpiring", DEPLOYMENT, {'lakerun_runs_total{outcome="expired"}': "0x30 1x29"}),
    ("LakerunPipeHalted", PIPE, {RUNNING: "1x20 0x39", HALTED: "0x20 1x39", CONNECTED: "1x20 0x39"}),
    ("LakerunPipeTableHalted", PIPE, {'lakerun_pipe_halted_tables{pipe="shop"}': "0x55 1x4"}),
    ("LakerunSourceDisconnected", PIPE, {CONNECTED: "1x45 0x14"}),
    ("LakerunPipeLagging", PIPE, {'lakerun_pipe_lag_seconds{pipe="shop"}': "0x30 60+60x29"}),
    ("LakerunWalRetained", PIPE, {RETAINED: "1e9x45 2e10x14"}),
    ("LakerunMirrorPaused", PIPE, {RUNNING: "1x20 0x39", STOPPED: "0x20 1x39", CONNECTED: "1x20 0x39"}),
    (None, {}, {RUNNING: "0x60", STOPPED: "1x60", CONNECTED: "0x60", RETAINED: "stale"}),
    ("LakerunDeadLetters", PIPE, {'lakerun_pipe_dead_letters_total{pipe="shop"}': "7x50 8x9"}),
]


def promtool(*args: object, text: str = "") -> str:
    command = [debian.program("prometheus", "usr/bin/promtool"), *args]
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_each_alert_fires_on_its_trouble_and_on_no_other(tmp_path):
    def labelled(series: str) -> str:
        name, _, own = series.removesuffix("}").partition("{")
        return name + "{" + "".join(f'{key}="{value}",' for key, value in REPLICA.items()) + own + "}"

    def scenario(due: str | None, labels: dict, changes: dict) -> dict:
        series = [{"series": labelled(name), "values": values} for name, values in (HEALTHY | changes).items()]
        checks = []
        for name, rule in RULES.items():
            alert = {"exp_labels": labels | rule["labels"], "exp_annotations": rule["annotations"]}
            checks.append({"eval_time": "1h", "alertname": name, "exp_alerts": [alert] if name == due else []})
        return {"name": f"{due} {changes}", "interval": "1m", "input_series": series, "alert_rule_test": checks}

    tests = {"rule_files": [str(ALERTS)], "tests": [scenario(*trouble) for trouble in TROUBLES]}
    (tmp_path / "tests.yaml").write_text(json.dumps(tests))

    assert f"{len(RULES)} rules found" in promtool("check", "rules", ALERTS)
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "tests.yaml")
    assert {due for due, _, _ in TROUBLES} == {None, *RULES}


def test_the_manual_lists_every_alert_and_the_protocol_every_reason_that_they_use():
    assert set(re.findall(r"`(Lakerun\w+)`", (REPO / "docs/deployment.md").read_text())) == set(RULES)
    reasons = "|".join(re.findall(r'reason=~?"([^"]+)"', ALERTS.read_text())).split("|")
    assert set(reasons) <= set(re.findall(r"`([A-Z_]+)`", (REPO / "docs/protocol.md").read_text()))


@pytest.fixture(scope="module")
def replica(postgres, tmp_path_factory):
    ledger = postgres.url(postgres.create_database())
    args = ["serve", "--listen=0.0.0.0:50051", "--http-listen=0.0.0.0:9090", f"--ledger={ledger}"]
    folder, database = tmp_path_factory.mktemp("replica"), Database(postgres)
    database.sql("CREATE TABLE items (id int PRIMARY KEY)", "INSERT INTO items VALUES (1)")
    (folder / "sources.toml").write_text(configs.toml({"sources": {"db": {"type": "postgres", "url": database.url}}}))
    with Container(folder, [*args, f"--config={folder}/sources.toml"], {}) as started:
        started.client.call("CreatePipe", name="shop", source="db", mapping="public.%,shop.%")
        started.client.call("SyncPipe", name="shop")
        started.await_metric("pipe_source_connected", 1)
        wait_until(lambda: b"lakerun_pipe_retained_wal_bytes{" in started.http("/metrics").body, "the WAL's size")
        started.client.write("db.orders", pa.table({"id": [1, 2, 3]}))
        with refused("TABLE_EXISTS"):
            started.client.begin("db.orders", "error_if_exists")
        yield started


@pytest.fixture(scope="module")
def query(replica, tmp_path_factory):
    """Asks a Prometheus that has scraped the replica at least twice."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    job = {"job_name": "lakerun", "static_configs": [{"targets": [replica.http_address], "labels": DEPLOYMENT}]}
    (folder / "config.yaml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(expression: str) -> list[dict]:
        reply = send(f"http://{address}", "GET", f"/api/v1/query?{urlencode({'query': expression})}")
        assert reply.status == 200, f"{expression}: {reply.body}"
        return reply.json()["data"]["result"]

    with Process([debian.program("prometheus", "usr/bin/prometheus"), *flags], folder) as prometheus:
        prometheus.wait_until(lambda: send(f"http://{address}", "GET", "/-/ready").status == 200)
        wait_until(lambda: ask("sum_over_time(up[5m]) >= 2"), "two scrapes", every=0.2)
        yield ask


def test_every_query_of_the_dashboard_finds_data(query):
    def filled(text: str) -> str:
        for name, value in (DEPLOYMENT | {"__rate_interval": "5m"}).items():
            text = text.replace(f"${name}", value)
        return text

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    wanted = [(target["expr"], re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) for target in targets]
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        wanted.append((selector, [label]))

    for expression, labels in wanted:
        found = query(filled(expression))
        assert found, expression
        assert all(label in series["metric"] for series in found for label in labels), expression


def test_the_alerts_select_series_that_exist_and_none_is_due(query):
    # A reason has no series until a call fails for it.
    expressions = [re.sub(r'reason=~?"[^"]+"', 'reason="TABLE_EXISTS"', rule["expr"]) for rule in RULES.values()]
    selectors = set(re.findall(r"\b(?:up|lakerun_\w+)(?:{[^}]*})?", " ".join(expressions)))

    assert len(selectors) >= len(RULES)
    assert [selector for selector in selectors if not query(selector)] == []
    assert [name for name, rule in RULES.items() if query(rule["expr"])] == []


def test_the_binarys_metrics_pass_prometheus_lint(replica):
    text = replica.http("/metrics").body.decode()

    assert "lakerun_commit_duration_seconds_bucket" in text
    assert promtool("check", "metrics", text=text) == ""


def test_a_lost_ledger_is_alerted_and_makes_the_replica_unready_but_not_dead(replica, query, postgres):
    alert = RULES["LakerunLedgerUnreachable"]["expr"]

    postgres.stop()
    try:
        wait_until(lambda: query(alert), "the alert", every=0.2)
        assert (replica.http("/readyz").status, replica.http("/healthz").status) == (503, 200)
    finally:
        postgres.start()

    wait_until(lambda: not query(alert), "the alert's end", every=0.2)
    assert replica.http("/readyz").status == 200
