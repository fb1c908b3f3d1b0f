"""The console tells an operator what needs attention. The commands that it shows are run as they stand."""

import re
import signal

import pyarrow as pa
import pytest
from playwright.sync_api import expect

from harness import refused, wait_until
from harness.database import Database
from harness.pipes import Pipe, events
from harness.runs import await_attempts, await_state
from operations.console import chromium as chromium
from operations.console import own as own
from operations.console import visit as visit
from testbed.postgres import Postgres

ROWS = pa.table({"id": [1, 2, 3]})


@pytest.fixture
def server(own):
    return own()


@pytest.fixture
def tab(visit, server):
    return visit(server.http_url)


def halt(pipe: Pipe) -> None:
    pipe.feed(events(1, {"id": [1]}))
    with refused("PIPE_HALTED"):
        pipe.feed(events(2, {"id": ["n/a"]}))


def test_a_refused_commit_is_shown_until_a_later_run_of_its_job_lands(server, client, tab):
    run = client.stage("db.t", ROWS, pipeline="nightly")
    client.begin("db.healthy")
    with refused("CHECK_FAILED"):
        client.commit(run, checks=["id > 1"])

    tab.go("overview").needs("db.t: The commit was refused")
    tab.states(Needs_attention="1", Open_runs="2")
    tab.type_in(server, "run renew")
    client.call("RenewRun", run_id=run, lease_seconds=1)
    await_state(client, run, "aborted")
    client.write("db.t", ROWS, pipeline="another")

    tab.go("overview").needs("db.t: The run published nothing")
    tab.follow("db.t")
    tab.alerts('its lease expired; its last commit was refused: CHECK_FAILED: "id > 1"')
    tab.type_in(server, "table history")
    client.write("db.t", ROWS, pipeline="nightly")
    expect(tab.go("overview").main).to_contain_text("No run or pipe needs you")


def test_a_halted_pipe_says_how_to_go_on_and_then_that_its_error_is_past(server, tab):
    pipe = Pipe(server)
    halt(pipe)

    tab.go("overview").needs(f"{pipe.name}: The pipe has halted")
    tab.follow(pipe.name)
    tab.alerts("n/a")
    tab.type_in(server, "--skip")
    tab.press("Refresh")

    tab.needs()
    tab.shows("Producers", Producer=[re.compile("before the last resume: PIPE_HALTED")])
    expect(tab.main.locator(".error")).to_have_count(0)
    tab.go("pipes").shows(Pipe=[pipe.name], State=["running"])
    pipe.call("StopPipe")
    tab.go("overview").needs(f"{pipe.name}: The pipe is stopped")
    tab.type_in(server, "pipe resume")
    assert pipe.call("GetPipe")["state"] == "running"


def test_a_mirror_with_a_halted_table_and_then_without_its_database(own, visit):
    with Postgres(logical=True) as postgres:
        database = Database(postgres)
        database.sql("CREATE TABLE prices (id int PRIMARY KEY, amount numeric(9, 2))")
        database.sql("CREATE TABLE items (id int PRIMARY KEY)", "INSERT INTO items VALUES (1), (2)")
        server = own({"sources": {"db": {"type": "postgres", "url": database.url}}})
        server.client.call("CreatePipe", name="shop", source="db", mapping="public.%,shop.%")
        server.client.call("SyncPipe", name="shop")
        database.sql("INSERT INTO prices VALUES (1, 'NaN')")
        server.client.call("SyncPipe", name="shop")

        tab = visit(server.http_url).go("pipes")
        tab.shows(Source=["db"])
        tab.follow("shop")
        tab.shows("Tables", State=["following", "halted"], Rows_copied=["2", "0"])
        tab.states(Name="db", State="connected", Retained_WAL=re.compile(r"\d (Ki|Mi)?B$"), Backlog=re.compile("B$"))
        expect(tab.main).not_to_contain_text(database.url)
        tab.go("overview").needs("shop: The table shop.prices has halted")
        database.sql("UPDATE prices SET amount = 1")
        tab.type_in(server, "pipe recopy")
        server.client.call("SyncPipe", name="shop")
        tab.go("pipes", "shop").shows("Tables", State=["following"] * 2, Rows_copied=["2", "1"])

        postgres.stop()
        wait_until(lambda: not server.client.call("GetPipe", name="shop")["producers"][0]["connected"])
        tab.go("overview").needs("shop: The source db is not being read")


def test_tables_sort_by_their_need_and_a_command_quotes_a_name(server, client, tab):
    crowded = "db.it's $HOME; too"
    client.write("db.big", pa.table({"id": [hash((i, i)) for i in range(20_000)]}))
    for _ in range(9):
        client.write(crowded, ROWS)

    tab.go("overview").follow("See which tables need compacting")
    tab.shows(Table=[crowded, "db.big"], Files=["9", "1"], Advice=[re.compile("^Compact this table"), "–"])
    tab.follow("Size")
    tab.shows(Table=["db.big", crowded])
    tab.follow(crowded)
    tab.type_in(server, "table compact")
    tab.type_in(server, "table policy")

    tab.go("tables").shows(Files=["1", "1"], Advice=["–", "–"])


def test_a_deletion_has_its_report_and_a_cut_off_stream_was_never_sealed(client, tab):
    client.write("db.t", ROWS)
    deletion = client.call("DeleteRows", table={"name": "db.t"}, filter="true")["run_id"]
    aborted = client.begin("db.t")
    upload = client.upload(aborted, "slow", ROWS.schema).write(ROWS)
    await_attempts(client, aborted, "open")
    client.abort(aborted)

    tab.go("runs", aborted).shows("Streams", State=["never sealed"])
    tab.go("runs", deletion).states(Rows_deleted="3", Files_removed="1", Files_added="0")
    with refused("WRONG_STATE"):
        upload.seal()


def test_a_part_of_a_name_is_a_filter(client, tab):
    for name, pipeline in [("shop.orders", "nightly"), ("shop.orders_old", "hourly"), ("hr.people", "nightly")]:
        client.write(name, ROWS, pipeline=pipeline)

    tab.go("runs", query="table=Order").shows("Recent", Table=["shop.orders_old", "shop.orders"])
    tab.go("runs", query="table=shop.orders").shows("Recent", Table=["shop.orders"])
    tab.go("runs", query="table=shop.&pipeline=night").shows("Recent", Table=["shop.orders"])
    expect(tab.go("runs", query="table=nothing").main).to_contain_text("No runs match")
    expect(tab.page.get_by_role("searchbox", name="Table")).to_have_value("nothing")
    tab.go("tables", query="namespace=peo").shows(Table=["hr.people"])
    expect(tab.go("tables", query="namespace=a..b").main).to_contain_text("No tables match")


@pytest.mark.parametrize("view", ["runs", "tables"])
def test_the_page_of_a_hung_server_is_marked_within_ten_seconds_of_its_own_clock(server, client, tab, view):
    client.write("db.t", ROWS)
    tab.page.clock.install(time=0)
    tab.go(view).page.clock.pause_at(3600)
    tab.press("Refresh")
    expect(tab.page.locator("#updated")).to_contain_text(":00:00")
    status = tab.page.get_by_role("status")
    expect(status).to_be_empty()

    server.signal(signal.SIGSTOP)
    tab.page.clock.run_for(10_000)

    expect(status).to_contain_text("This page is out of date")
    tab.shows(Table=["db.t"])
    server.signal(signal.SIGCONT)
    tab.press("Refresh")
    expect(status).to_be_empty()


def test_on_a_phone_nothing_is_off_the_screen(server, client, visit):
    pipe = Pipe(server)
    halt(pipe)
    run = client.abort(client.stage("db.t", ROWS), reason="the source was late, " * 8)["run_id"]
    tab = visit(server.http_url, viewport={"width": 360, "height": 740})
    beyond = "(all) => all.filter((it) => it.getBoundingClientRect().right > innerWidth).map((it) => it.outerHTML)"

    for view, name, text in [
        ("overview", "", "the source was late"),
        ("runs", "", "the source was late"),
        ("runs", run, "the source was late"),
        ("pipes", "", "n/a"),
        ("pipes", pipe.name, "n/a"),
        ("tables", "", pipe.name),
    ]:
        expect(tab.go(view, name).main.get_by_text(text).first).to_be_visible()
        assert tab.page.locator("body *").evaluate_all(beyond) == [], view
