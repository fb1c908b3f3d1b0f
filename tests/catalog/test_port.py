"""The HTTP port as a server: connections, stopping and the metric."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from catalog.protocol import FOLDER, LEDGER, Append, Catalog, fails, ok, setting
from harness import configs
from harness.fixtures import minio as minio
from harness.fixtures import s3_proxy as s3_proxy
from testbed.faults import Hold

PATIENT = {"grace_seconds": 3600}


def ask(connection: http.client.HTTPConnection, method: str, path: str, body: object = None) -> int:
    connection.request(method, f"/iceberg/v1{path}", body)
    reply = connection.getresponse()
    reply.read()
    return reply.status


def test_one_connection_serves_many_requests_and_outlives_refusals(unguarded):
    connection = http.client.HTTPConnection(unguarded.http_address)
    assert ask(connection, "GET", "/config") == 200
    first = connection.sock
    namespaces = f"/{FOLDER}/namespaces"

    assert ask(connection, "POST", namespaces, b"{") == 400
    assert ask(connection, "HEAD", f"{namespaces}/chunked") == 404
    assert ask(connection, "POST", namespaces, iter([b'{"namespace":', b'["chunked"]}'])) == 200
    assert ask(connection, "DELETE", f"{namespaces}/chunked") == 204

    assert connection.sock is first


def test_too_many_headers(unguarded):
    headers = {f"padding-{number}": "x" for number in range(200)}
    assert Catalog(unguarded, FOLDER).send("GET", "/config", headers=headers).status == 431


def test_a_body_that_is_cut_off_commits_nothing(ledger_catalog):
    catalog = ledger_catalog
    before = ok(catalog.create("t"))
    body = json.dumps({"updates": [setting(a="b")]}).encode()
    connection = http.client.HTTPConnection(catalog.server.http_address)

    connection.request("POST", f"/iceberg/v1/{LEDGER}/{catalog.path('t')}", body, {"content-length": len(body) + 1})
    connection.sock.shutdown(socket.SHUT_WR)

    assert connection.getresponse().status == 400
    assert catalog.load("t") == before


def test_requests_are_counted_by_status_and_probes_are_not(serve):
    replica = serve()
    catalog = Catalog(replica, FOLDER).with_new_namespace()
    for name in "ab":
        fails(catalog.send("GET", catalog.path(name)), 404)
    replica.http("/healthz")

    name = "lakerun_http_request_duration_seconds_count"
    counts = {(it.labels["area"], it.labels["status"]): it.value for it in replica.samples() if it.name == name}
    assert counts == {("iceberg", "200"): 1, ("iceberg", "404"): 2}


@pytest.mark.long
def test_idle_connections_do_not_delay_the_exit(serve):
    replica = serve(PATIENT)
    used, unused = (http.client.HTTPConnection(replica.http_address) for _ in range(2))
    unused.connect()
    assert ask(used, "GET", "/config") == 200

    replica.signal()

    assert replica.exit_code() == 0


def test_a_stopping_server_reads_the_request_that_has_begun_and_takes_no_new_one(serve):
    replica = serve(PATIENT)
    catalog = Catalog(replica, LEDGER).with_new_namespace()
    body = json.dumps({"updates": Append(catalog.filled("t"), [1]).updates}).encode()
    connection = http.client.HTTPConnection(replica.http_address)
    head = {"content-length": len(body), "expect": "100-continue"}
    connection.request("POST", f"/iceberg/v1/{LEDGER}/{catalog.path('t')}", None, head)
    assert connection.sock.recv(1024).startswith(b"HTTP/1.1 100")

    replica.signal()
    replica.await_readiness(503)
    fails(catalog.send("GET", "/config"), 503, "ServiceUnavailableException")
    connection.send(body)

    reply = connection.getresponse()
    assert reply.status == 200, reply.read()
    assert replica.exit_code() == 0
    replica.restart()
    assert catalog.ids("t") == [1]


@pytest.mark.long
@pytest.mark.parametrize("kind", [FOLDER, LEDGER])
def test_a_stopping_server_answers_the_commit_that_it_is_writing(serve, minio, s3_proxy, kind):
    warehouses = {
        "warehouse": f"{minio.root}/folder",
        "catalogs": {LEDGER: {"type": "ledger", "warehouse": f"{minio.root}/ledger"}},
    }
    replica = serve(PATIENT | warehouses | configs.for_store(minio, endpoint=s3_proxy.url))
    catalog = Catalog(replica, kind).with_new_namespace()
    ok(catalog.create("t"))
    hold = Hold()
    s3_proxy.inject(r"^PUT \S*\.metadata\.json", hold, times=1)

    with ThreadPoolExecutor(1) as pool, hold:
        reply = pool.submit(catalog.commit, "t", setting(a="b"))
        hold.await_arrival()
        replica.signal()
        replica.await_readiness(503)
        hold.release()
        committed = ok(reply.result())

    assert replica.exit_code() == 0
    replica.restart()
    assert catalog.load("t") == committed and committed["metadata"]["properties"]["a"] == "b"
