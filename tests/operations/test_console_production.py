"""The console as production has it: TLS, JWTs that expire, stuck runs, and replicas on PostgreSQL."""

import json

import pytest
from playwright.sync_api import expect

from harness import refused
from harness.callers import Caller
from harness.pipes import Pipe, events
from harness.replica import HTTP
from harness.rows import rows
from harness.tables import PathTable
from harness.tables.expiry import expire_all_but_the_head
from harness.tokens import replace
from operations.console import chromium as chromium
from operations.console import own as own
from operations.console import visit as visit
from operations.issuer import KEY, key_set, trusting
from operations.skew import clock_ahead, needs_preloading
from testbed import faults, web


@needs_preloading
def test_over_tls_an_expired_jwt_hides_the_data_and_a_new_one_returns_to_the_page(own, visit, authority, tmp_path):
    identity = authority.server()
    tls = {"tls": {"certificate": identity.certificate, "key": identity.key}}
    server = own(tls | trusting(replace(tmp_path / "keys.json", json.dumps(key_set(KEY)))))
    run = Caller(server.address, KEY.sign(), authority.file).write("sales.t", rows([1]))["run_id"]
    tab = visit(server.http_url.replace("http:", "https:"), ignore_https_errors=True).go("runs", run)
    tab.sign_in(KEY.sign(exp=3600))
    tab.states(Table="sales.t")

    server.flags += ["--http-listen", server.http_address]
    server.env |= clock_ahead(tmp_path)
    server.restart()

    tab.alerts("Expired")
    expect(tab.main).not_to_contain_text("sales.t")
    assert tab.page.evaluate("sessionStorage.length") == 0
    tab.sign_in(KEY.sign(exp=4 * 3600))
    tab.states(Table="sales.t")


@pytest.fixture
def stored(minio, rival):
    table = PathTable(minio, "delta")
    rival.write(table.ref, rows([0]), table_properties={"delta.checkpointInterval": "2"})
    return table


def test_a_commit_that_storage_refused_on_one_replica_is_finished_from_the_other(
    serve, ledger, proxied, s3_proxy, stored, visit
):
    first, second = (serve(HTTP | ledger | proxied) for _ in range(2))
    run = first.client.stage(stored.ref, rows([1]))
    s3_proxy.inject(stored.commit_request, faults.refuse(403), 1)
    with refused("ACCESS_DENIED"):
        first.client.commit(run)
    first.kill()

    tab = visit(second.http_url).go("overview")

    tab.needs(f"{stored.ref['path']}: The commit is stuck")
    tab.states(Committing_runs="1")
    expect(tab.main).to_contain_text("ACCESS_DENIED")
    tab.type_in(second, "run commit")
    expect(tab.main).to_contain_text("No run or pipe needs you")
    stored.assert_holds([0, 1])


def test_a_run_whose_history_is_gone_is_resolved(serve, proxied, s3_proxy, stored, rival, background, visit):
    server = serve(HTTP | proxied)
    run = server.client.stage(stored.ref, rows([1]))
    with faults.Hold(applied=True) as hold:
        s3_proxy.inject(stored.commit_request, hold, 1)
        background.submit(server.client.commit, run)
        hold.await_arrival()
        server.kill()
    rival.write(stored.ref, rows([2]), "overwrite")
    expire_all_but_the_head(stored)
    with refused("OUTCOME_UNKNOWN", "history"):
        server.start().client.commit(run)

    tab = visit(server.http_url).go("runs", run)

    tab.alerts("OUTCOME_UNKNOWN")
    assert tab.commands() == [f"lakerun run resolve --landed {run}", f"lakerun run resolve --not-landed {run}"]
    tab.type_in(server, "--landed")
    assert server.client.get(run)["state"] == "committed"


def test_behind_one_address_the_page_outlives_a_replica(own, ledger, visit, tmp_path):
    first, second = (own(ledger | {"warehouse": tmp_path / "lake"}) for _ in range(2))
    pipe = Pipe(second)
    producer = pipe.connect().send(events(1, {"id": [1, 2]})).tell(flush=True)
    producer.until(2)
    with web.Proxy(first.http_url) as balancer:
        tab = visit(balancer.url).go("pipes", pipe.name)
        tab.states(Committed_events="2", Producers_connected="1 of 1")

        balancer.upstream = second.http_url
        first.kill()
        producer.send(events(3, {"id": [3]})).close()

        tab.states(Committed_events="3", Producers_connected="0 of 1")
        expect(tab.page.get_by_role("status")).to_be_empty()
