"""The console in headless Chromium: its views, users' text, and who may see what."""

import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from urllib.parse import urljoin, urlsplit

import pyarrow as pa
import pytest
from playwright.sync_api import expect

from harness import refused, wait_until
from harness.callers import Caller
from harness.pipes import events
from harness.runs import await_attempts
from harness.tables import fresh
from harness.tokens import token, tokens
from operations.console import chromium as chromium
from operations.console import client as client
from operations.console import own as own
from operations.console import shared as shared
from operations.console import short
from operations.console import tab as tab
from operations.console import visit as visit
from testbed import browser, web

ROWS = pa.table({"id": [1, 2, 3]})
# It has no slash, dot or backtick, so it is also a table's name.
MARKUP = """<img src=x onerror="alert('&amp;')"><b>#?%41"""
READING = {"ListRuns", "GetRun", "ListPipes", "GetPipe", "ListTables"}
READING |= {"DescribeTable", "GetTableHistory", "GetTableHealth"}


def post(server, action: str, body: dict | None = None, **headers: str) -> web.Reply:
    return web.send(server.http_url, "POST", f"/console/api/{action}", headers, json.dumps(body or {}).encode())


def test_an_empty_server_from_its_root_by_keyboard(own, visit):
    tab = visit(own().http_url)

    tab.page.goto(tab.origin)

    expect(tab.main).to_contain_text("No runs yet")
    assert tab.commands() == ["lakerun write db.sales sales.csv", "lakerun sql 'SELECT count(*) FROM db.sales'"]
    for _ in range(3):
        tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Enter")
    expect(tab.main).to_contain_text("No pipes to show")
    expect(tab.page.get_by_role("heading", name="Pipes")).to_be_focused()
    expect(tab.page.locator("header [aria-current=page]")).to_have_text("Pipes")
    tab.follow("Tables")
    expect(tab.main).to_contain_text("No tables to show")
    expect(tab.page).to_have_title("Tables · lakerun")


def test_runs_with_their_streams_attempts_and_errors(client, tab, table):
    committed = client.begin(table.ref, pipeline="nightly")
    client.put(committed, "part-0", ROWS)
    with refused("ROW_COUNT_MISMATCH"):
        client.upload(committed, "part-1", ROWS.schema).write(ROWS).seal(7)
    client.put(committed, "part-1", pa.table({"id": range(1200)}))
    version = client.commit(committed)["version"]
    aborted = client.abort(client.stage(table.ref, ROWS, "overwrite"), reason="the source was late")["run_id"]
    unfinished = client.begin(table.ref)
    upload = client.upload(unfinished, "slow", ROWS.schema).write(ROWS)
    await_attempts(client, unfinished, "open")

    tab.go("runs", query=f"table={table.name}")
    tab.shows("In progress", Run=short(unfinished), State=["open"])
    tab.shows("Recent", State=["aborted", "committed"], Mode=["overwrite", "append"], Rows=["0", "1,203"])
    expect(tab.section("Recent")).to_contain_text("the source was late")

    tab.follow(*short(committed))
    tab.states(Table=table.name, Format=table.fmt.title(), Version=version, Pipeline="nightly", Failed_attempts="1")
    tab.shows("Streams", Stream=["part-1", "part-1", "part-0"], Attempt=["1", "2", "1"])
    tab.shows("Streams", State=["failed", "sealed", "sealed"], Counts=["no", "yes", "yes"])
    tab.shows("Streams", Error=[re.compile("ROW_COUNT_MISMATCH"), "–", "–"])
    tab.go("runs", committed, "page=1").shows("Streams", Stream=["part-0"])
    tab.go("runs", aborted).alerts("the source was late")
    tab.go("runs", unfinished).shows("Streams", Stream=["slow"], State=["open"])
    upload.seal()


def test_runs_are_filtered_and_paged_and_an_old_open_run_stays_in_sight(client, tab, iceberg):
    pipeline = fresh()
    oldest = client.begin(iceberg.ref, pipeline=pipeline)
    newest_first = [client.abort(client.begin(iceberg.ref, pipeline=pipeline))["run_id"] for _ in range(52)][::-1]
    client.begin(iceberg.ref, pipeline="another")

    tab.go("runs").page.get_by_label("Pipeline").fill(pipeline)
    tab.press("Filter")

    tab.shows("In progress", Run=short(oldest))
    tab.shows("Recent", Run=short(*newest_first[:50]))
    tab.follow("Next page")
    tab.shows("Recent", Run=short(*newest_first[50:], oldest))
    tab.page.reload()
    tab.shows("Recent", Run=short(*newest_first[50:], oldest))
    expect(tab.page.get_by_label("Pipeline")).to_have_value(pipeline)
    tab.follow("Open")
    tab.shows("Recent", Run=short(oldest))
    tab.follow("Committed")
    expect(tab.main).to_contain_text("No runs match")


def test_a_pipe_with_its_lag_and_exact_positions(client, tab, table):
    pipe, source, first = fresh(), table.name.replace("sales", "src"), 2**62 + 1
    client.call("CreatePipe", name=pipe, mapping="src.%,sales.%", format=table.fmt, upload_policy="interval:3600s")
    producer = client.producer(pipe, "web-1").send(events(first, ROWS, source)).tell(flush=True)
    producer.until(first + 2)
    late = datetime.now(UTC) - timedelta(days=3, minutes=1)
    producer.send(events(first + 3, {"id": [4, 5]}, source, time=[late, late]))
    wait_until(lambda: client.call("GetPipe", name=pipe)["producers"][0]["received_position"] == str(first + 4))

    row = tab.go("pipes").page.get_by_role("row").filter(has_text=pipe)
    expect(row.get_by_role("cell")).to_contain_text([pipe, "running", "–", "append only", "1 of 1", "3", "2", "3 d"])
    tab.follow(pipe)
    tab.states(Lag="3 d", Waiting_events="2", Mapping="src.%,sales.%")
    tab.shows("Tables", Table=[table.name], Position=[str(first + 2)], Lag=["3 d"])
    tab.shows("Producers", Producer=["web-1"], State=["connected"], Received_to=[str(first + 4)])

    producer.close()
    wait_until(lambda: not client.call("GetPipe", name=pipe)["producers"][0]["connected"])
    tab.press("Refresh")
    tab.states(Lag="none", Committed_events="5", Producers_connected="0 of 1")
    tab.follow(table.name)
    tab.states(Data_files="2")


def test_a_table_with_its_history_chart_and_advice(client, tab, table):
    runs = [client.write(table.ref, ROWS, pipeline="loader") for _ in range(21)]
    runs.append(client.write(table.ref, pa.table({"id": [hash((i, i)) for i in range(4000)]})))
    versions = [run["version"] for run in reversed(runs)]

    tab.go("tables", query="namespace=sales").follow(table.name)

    expect(tab.page.get_by_role("note")).to_have_text("Compact this table: 22 files would become about 1 file.")
    tab.states(Data_files="22", Small_files="22", Version=versions[0])
    tab.shows("Columns", Name=["id"])
    chart = tab.page.get_by_role("list", name="Data files by size")
    expect(chart.locator("text")).to_have_text(["21", "1", *"0000000"])
    expect(chart.locator(".class")).to_contain_text(["< 16 KiB", "< 64 KiB", "≥ 256 MiB"])
    heights = chart.locator("rect").evaluate_all("(bars) => bars.map((bar) => bar.getBoundingClientRect().height)")
    assert heights[0] > 0
    assert heights == pytest.approx([heights[0], heights[0] / 21, *[0] * 7], abs=0.1)
    tab.shows("History", Version=versions[:20], Pipeline=["–", *["loader"] * 19])
    tab.shows("History", Rows_written=["4,000", *["3"] * 19], Files_added=["1"] * 20)
    tab.follow("Next page")
    tab.shows("History", Version=versions[20:], Run=short(runs[1]["run_id"], runs[0]["run_id"]))

    compaction = client.call("CompactTable", table=table.ref)
    client.call("SetTablePolicy", table=table.ref, policy={"retain_seconds": 7 * 86400})
    tab.follow("First page")
    tab.states(Data_files="1", Policy="Every 5 min: compacts at 8 small files and keeps versions for 7 d")
    expect(tab.page.get_by_role("note")).to_have_count(0)
    tab.follow(*short(compaction["run_id"]))
    tab.states(Mode="compact", Version=compaction["version"], Files_removed="22", Files_added="1")


def test_tables_are_listed_by_namespace_in_pages(client, tab, warehouse):
    namespace = fresh()
    names = [f"{namespace}.t{number:03}" for number in range(101)]
    client.commit(client.begin({"name": names[0], "format": "delta"}, schema=ROWS.schema))
    first, *others = (warehouse.folder / name.replace(".", "/") for name in names)
    for folder in others:
        shutil.copytree(first, folder)

    tab.go("tables").page.get_by_label("Namespace").fill(namespace)
    tab.page.keyboard.press("Enter")

    tab.shows(Table=names[:100])
    tab.follow("Next page")
    tab.shows(Table=names[100:], Format=["Delta"])
    tab.follow(names[100])
    expect(tab.section("File sizes")).to_contain_text("no data files")


def test_a_table_by_its_path(client, tab, table):
    run = client.write({"path": str(table.path), "format": table.fmt}, ROWS)

    tab.go("runs", run["run_id"]).follow(str(table.path))

    tab.shows("History", Version=[run["version"]])
    tab.follow("Show runs")
    tab.shows("Recent", Run=short(run["run_id"]))


def test_a_damaged_table_still_shows_its_history(client, tab, iceberg):
    version = client.write(iceberg.ref, ROWS)["version"]
    for manifest in iceberg.path.glob("metadata/*.avro"):
        manifest.unlink()

    tab.go("tables", iceberg.name)

    expect(tab.section("File sizes")).to_contain_text("CORRUPT_TABLE")
    tab.shows("History", Version=[version])


def test_links_to_nothing_say_so(tab):
    tab.go("runs", "00000000-0000-7000-8000-000000000000").alerts("RUN_NOT_FOUND")
    expect(tab.main).to_contain_text("A finished run is kept for 7 days")
    tab.go("pipes", "missing").alerts("PIPE_NOT_FOUND")
    tab.go("tables", "sales.missing").alerts("TABLE_NOT_FOUND")
    tab.go("constructor").alerts("no such page")
    tab.page.goto(f"{tab.origin}/console/#/pipes/%E0%")
    tab.alerts("INVALID_REQUEST")


def test_a_refresh_keeps_focus_typing_and_scrolling(client, tab, iceberg):
    older = [client.abort(client.begin(iceberg.ref))["run_id"] for _ in range(40)]
    tab.go("runs", query=f"table={iceberg.name}").page.get_by_label("Pipeline").fill("half typed")
    link = tab.page.get_by_role("link", name=short(older[10])[0])
    link.focus()
    place = link.bounding_box()["y"]
    assert tab.page.evaluate("scrollY") > 0

    client.abort(client.begin(iceberg.ref))

    expect(tab.cells("Run", "Recent")).to_have_count(41)
    expect(link).to_be_focused()
    expect(tab.page.get_by_label("Pipeline")).to_have_value("half typed")
    assert link.bounding_box()["y"] == pytest.approx(place, abs=1)
    tab.page.keyboard.press("Enter")
    tab.states(Table=iceberg.name)
    tab.page.go_back()
    assert link.bounding_box()["y"] == pytest.approx(place, abs=1)


def test_it_refreshes_only_while_live_and_focus_follows_a_run_that_ends(client, tab, iceberg):
    run = client.begin(iceberg.ref)
    tab.page.clock.install()
    tab.go("runs", query=f"table={iceberg.name}").page.get_by_role("link", name=short(run)[0]).focus()
    client.abort(run)

    tab.page.clock.fast_forward(6000)
    expect(tab.section("Recent").get_by_role("link", name=short(run)[0])).to_be_focused()

    tab.page.get_by_label("Live").uncheck()
    tab.follow(*short(run))
    tab.states(Table=iceberg.name)
    tab.page.clock.fast_forward(6000)
    tab.follow("Pipes")
    expect(tab.page).to_have_title("Pipes · lakerun")
    assert tab.urls.count(f"{tab.origin}/console/api/GetRun") == 1


def test_an_outage_leaves_the_last_data_and_says_so(own, visit):
    server = own()
    run = server.client.write("db.t", ROWS)
    tab = visit(server.http_url).go("tables", "db.t")
    tab.section("History").locator("summary").click()
    server.kill()

    tab.press("Refresh")

    expect(tab.page.get_by_role("status")).to_contain_text("out of date. The server does not answer")
    tab.shows("History", Run=short(run["run_id"]))
    server.flags += ["--http-listen", urlsplit(server.http_url).netloc]
    server.start().client.write("db.t", ROWS)
    tab.press("Refresh")
    tab.states(Data_files="2")
    expect(tab.page.get_by_role("status")).to_be_empty()
    expect(tab.section("History").locator("details[open]")).to_have_count(1)


def test_the_colours_follow_the_system(tab):
    def brightness(scheme):
        tab.page.emulate_media(color_scheme=scheme)
        colours = tab.page.evaluate("['color', 'backgroundColor'].map((it) => getComputedStyle(document.body)[it])")
        return [sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in colours]

    tab.go("pipes")

    (ink, paper), (dark_ink, dark_paper) = brightness("light"), brightness("dark")
    assert max(ink, dark_paper) < 64 and min(paper, dark_ink) > 192


def test_users_text_stays_text(client, tab, fmt):
    def marked(what):
        return f"{what}{MARKUP}"

    def assert_text(*whats):
        for what in whats:
            expect(tab.main).to_contain_text(marked(what))
        expect(tab.page.locator("img, b, [onerror]")).to_have_count(0)

    namespace = fresh()
    name = f"{namespace}.{marked('table')}"
    options = {"pipeline": marked("pipeline"), "idempotency_key": marked("key")}
    options |= {"properties": {marked("tag"): marked("tagged")}, "table_properties": {marked("set"): marked("to")}}
    if fmt == "delta":
        options["table_properties"]["delta.columnMapping.mode"] = "name"
    run = client.begin({"name": name, "format": fmt}, **options)
    client.put(run, marked("stream"), pa.table({marked("column"): [1]}))
    client.commit(run, sequence={"writer": marked("writer"), "number": 1})
    failed = client.begin(name)
    with refused("SCHEMA_MISMATCH"):
        client.put(failed, "s", pa.table({"<img src=x><b>": [1]}))
    client.abort(failed, reason=marked("reason"))
    client.call("CreatePipe", name=namespace, mapping=f"src.%,{namespace}.% ColumnMap(a='<b>')", format=fmt)
    with refused("PIPE_HALTED"):
        bad = events(1, {"id": [1, 2]}, f"src.{marked('fed')}", error=[None, marked("event")])
        client.producer(namespace, marked("producer")).send(bad).tell(flush=True).until()

    tab.go("tables", query=f"namespace={namespace}")
    assert_text("table", "fed")
    tab.follow(name)
    assert_text("table", "column", "pipeline", "tag", "tagged", "set", "to", *(["writer"] if fmt == "iceberg" else []))
    expect(tab.page).to_have_title(f"{name} · lakerun")
    tab.follow("Show runs")
    assert_text("table", "pipeline", "reason")
    expect(tab.page.get_by_role("searchbox", name="Table")).to_have_value(name)
    tab.follow(*short(run))
    assert_text("stream", "key", "pipeline")
    tab.go("runs", failed).shows("Streams", Error=[re.compile("<img src=x><b>")])
    assert_text("reason")
    tab.go("pipes")
    expect(tab.main).to_contain_text(json.dumps(marked("event")))
    assert_text()
    tab.follow(namespace)
    assert_text("producer", "fed")
    tab.alerts(json.dumps(marked("event")))
    expect(tab.main).to_contain_text("ColumnMap(a='<b>')")
    # No pipe can have such a name, but a link to one can.
    tab.go("pipes", marked("pipe")).alerts("INVALID_REQUEST")
    assert_text("pipe")


def test_the_browser_itself_refuses_markup_and_other_origins(tab, dead_end):
    tab.go("pipes")

    outcomes = tab.page.evaluate(
        """async (other) => {
            const tries = [async () => { document.body.innerHTML = "<b>"; }, () => fetch(other, { mode: "no-cors" })];
            return (await Promise.allSettled(tries.map((it) => it()))).map((it) => it.status);
        }""",
        dead_end.url,
    )

    assert (outcomes, dead_end.requests) == (["rejected", "rejected"], [])
    wait_until(lambda: tab.page.title() and {"require-trusted-types-for", "connect-src"} <= set(tab.faults))
    tab.faults.clear()


def test_a_token_is_asked_for_and_stays_in_its_tab(own, visit, tmp_path):
    server = own(tokens(tmp_path, {"root": {"admin": ["*"]}}))
    run = server.caller("root").write("db.t", ROWS)["run_id"]
    assert {post(server, action).status for action in READING} == {401}
    tab = visit(server.http_url).go("runs", run)
    expect(tab.page.get_by_label("Token")).to_be_focused()

    tab.sign_in(token("nobody"))
    tab.alerts("UNAUTHENTICATED")
    tab.sign_in(token("root"))
    expect(tab.page.get_by_role("heading", name=run)).to_be_focused()
    tab.page.reload()
    tab.states(Table="db.t")

    assert not [url for url in [*tab.urls, tab.page.url] if "dummy-token" in url]
    assert tab.page.context.storage_state() == {"cookies": [], "origins": []}
    tab.press("Sign out")
    expect(tab.page.get_by_label("Token")).to_be_visible()
    expect(tab.main).not_to_contain_text("db.t")
    assert tab.page.evaluate("sessionStorage.length") == 0


def test_grants_limit_what_is_shown(own, visit, tmp_path):
    grants = {"root": {"admin": ["*"]}, "clerk": {"read": ["sales.*", "pipe:sales"], "write": ["logs.*"]}}
    server = own(tokens(tmp_path, grants))
    root = server.caller("root")
    runs = {name: root.write(f"{name}.t", ROWS)["run_id"] for name in ("sales", "logs", "hr")}
    for name in ("sales", "hr"):
        root.call("CreatePipe", name=name, mapping=f"src.%,{name}.%")
    tab = visit(server.http_url).go("runs")

    tab.sign_in(token("clerk"))

    tab.shows("Recent", Table=["logs.t", "sales.t"])
    tab.go("pipes").shows(Pipe=["sales"])
    tab.go("tables").shows(Table=["logs.t", "sales.t"])
    tab.go("tables", "sales.t").states(Data_files="1")
    for view, name in [("runs", runs["hr"]), ("pipes", "hr"), ("tables", "hr.t"), ("tables", "logs.t")]:
        tab.go(view, name).alerts("NOT_PERMITTED")


def test_with_tls_the_data_needs_https(own, visit, authority, tmp_path):
    identity = authority.server()
    tls = {"tls": {"certificate": identity.certificate, "key": identity.key}}
    server = own(tls | tokens(tmp_path, {"root": {"admin": ["*"]}}))
    Caller(server.address, token("root"), authority.file).write("db.t", ROWS)

    plain = visit(server.http_url).go("tables")
    secure = visit(server.http_url.replace("http:", "https:"), ignore_https_errors=True).go("tables")
    secure.sign_in(token("root"))

    secure.shows(Table=["db.t"])
    plain.alerts("https://")
    expect(plain.page.get_by_label("Token")).to_have_count(0)
    assert post(server, "ListTables", authorization=f"Bearer {token('root')}").status == 403


def test_a_client_certificate_needs_no_token(own, visit, authority):
    identity, clerk = authority.server(), authority.issue("clerk")
    tls = {"certificate": identity.certificate, "key": identity.key, "client_ca": authority.file}
    server = own({"tls": tls, "principals": {"clerk": {"admin": ["db.*"]}}})
    Caller(server.address, trust=authority.file, identity=clerk).write("db.t", ROWS)
    origin = server.http_url.replace("http:", "https:")
    certificate = {"origin": origin, "certPath": clerk.certificate, "keyPath": clerk.key}

    tab = visit(origin, ignore_https_errors=True, client_certificates=[certificate])

    tab.go("tables").shows(Table=["db.t"])


def test_the_page_and_what_it_links_to_are_served(shared):
    page = shared.http("/console/")
    links = re.findall(r'(?:src|href)="([^"#:]+)"', page.body.decode())

    assert page.status == 200
    assert any(link.endswith(".js") for link in links)
    assert {shared.http(urljoin("/console/", link)).status for link in links} == {200}


def test_no_action_that_writes_is_reachable(shared, client, iceberg):
    run = client.stage(iceberg.ref, ROWS)
    actions = {action.type for action in client.flight.list_actions()}
    assert {"CommitRun", "DeleteRows", "StopPipe", *READING} <= actions

    answers = {action: post(shared, action, {"run_id": run}).status for action in actions}

    assert {action for action, status in answers.items() if status != 404} == READING
    assert client.get(run)["state"] == "open"
    assert shared.http("/console/api/ListRuns").status == 405


def test_with_no_authentication_only_localhost_gets_data(shared, own, visit):
    def named(server, host):
        return visit(server.http_url.replace("127.0.0.1", host)).go("runs", query="pipeline=none")

    expect(named(shared, "localhost").main).to_contain_text("No runs match")
    named(shared, browser.ALIAS).alerts("only on localhost")
    expect(named(own({"allow_unauthenticated": True}), browser.ALIAS).main).to_contain_text("No runs match")
