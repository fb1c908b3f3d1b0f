"""Tokens, the OAuth exchange, TLS and grants."""

import base64
import http.client
import ssl
from urllib.parse import urlencode

import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import OAuthError

from catalog.protocol import FOLDER, LEDGER, Append, Catalog, fails, ok, setting, statistics, update
from harness.rows import rows
from harness.tokens import token, tokens
from testbed.pki import Authority
from tiers import long

pytestmark = pytest.mark.in_turn("kind")

WRITES = {"exists", "load", "tag", "append"}
ALLOWED = {
    "outsider": set(),
    "reader": {"exists", "load"},
    "blind": {"exists"},
    "committer": {"exists", "load", "tag"},
    "writer": WRITES,
    "owner": WRITES | {"roll back", "move a tag", "retain", "remove a tag", "expire", "alter", "statistics", "drop"},
}


def test_every_endpoint_needs_a_token(guarded):
    catalog = Catalog(guarded, LEDGER)
    endpoints = ok(catalog.by("reader").send("GET", f"/config?warehouse={LEDGER}"))["endpoints"]
    for endpoint in ["GET /v1/config", *endpoints]:
        method, path = endpoint.format(prefix=LEDGER, namespace="n", table="t").split()
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": token("root")}):
            reply = catalog.send(method, path.removeprefix("/v1"), headers=headers)
            assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer"), endpoint
    fails(catalog.send("GET", "/config"), 401, "NotAuthorizedException")


def test_the_oauth_exchange(guarded):
    def exchange(headers=None, **form):
        reply = Catalog(guarded, FOLDER).send("POST", "/oauth/tokens", urlencode(form).encode(), headers)
        return reply.status, reply.json().get("access_token") or reply.json()["error"]

    secret = token("reader")
    login = {"grant_type": "client_credentials"}
    renewal = {"grant_type": "urn:ietf:params:oauth:grant-type:token-exchange"}
    basic = {"authorization": "Basic " + base64.b64encode(f"reader:{secret}".encode()).decode()}

    assert exchange(**login, client_id="reader", client_secret=secret) == (200, secret)
    assert exchange(**login, client_secret=secret) == (200, secret)
    assert exchange(basic, **login) == (200, secret)
    assert exchange(**renewal, subject_token=secret) == (200, secret)
    assert exchange(**login, client_id="root", client_secret=secret) == (401, "invalid_client")
    assert exchange(**login, client_id="reader", client_secret="wrong") == (401, "invalid_client")
    assert exchange(**login) == (401, "invalid_client")
    assert exchange(**renewal, subject_token="wrong") == (401, "invalid_client")
    assert exchange(grant_type="password") == (400, "unsupported_grant_type")
    assert secret not in guarded.log()


def test_pyiceberg_logs_in_with_a_credential(root):
    def connect(credential):
        uri = f"{root.server.http_url}/iceberg"
        login = {"credential": credential, "oauth2-server-uri": f"{uri}/v1/oauth/tokens"}
        return RestCatalog("lake", uri=uri, warehouse=root.name, **login)

    writer = connect(f"writer:{token('writer')}")
    writer.create_table((root.namespace, "mine"), rows([]).schema).append(rows([1]))

    assert root.ids("mine") == [1]
    with pytest.raises(OAuthError, match="invalid_client"):
        connect("writer:wrong")


@pytest.mark.parametrize("principal", ["writer", *long("outsider", "reader", "blind", "committer", "owner")])
def test_each_call_on_a_table_needs_its_grants(root, principal):
    table = root.filled("mine", [1], [2])
    first, second = (snapshot.snapshot_id for snapshot in table.snapshots())

    def point(name, snapshot_id, kind="tag", **retention):
        return update("set-snapshot-ref", ref_name=name, type=kind, snapshot_id=snapshot_id, **retention)

    ok(root.commit("mine", point("old", first)))
    commits = {
        "tag": [point("new", second)],
        "append": Append(table, [3]).updates,
        "roll back": [point("main", first, "branch")],
        "move a tag": [point("old", second)],
        "retain": [point("main", second, "branch", min_snapshots_to_keep=5)],
        "remove a tag": [update("remove-snapshot-ref", ref_name="old")],
        "expire": [update("remove-snapshots", snapshot_ids=[first])],
        "alter": [setting(a="b")],
        "statistics": [statistics(second, f"{table.location()}/metadata/a.stats")],
    }
    caller = root.by(principal)
    replies = {"exists": caller.send("HEAD", root.path("mine")), "load": caller.send("GET", root.path("mine"))}
    for what, updates in commits.items():
        before = root.load("mine")
        replies[what] = caller.commit("mine", *updates)
        assert (root.load("mine") != before) == (what in ALLOWED[principal]), what
    replies["drop"] = caller.send("DELETE", root.path("mine"))

    assert {what for what, reply in replies.items() if reply.status in (200, 204)} == ALLOWED[principal]
    assert {reply.status for reply in replies.values()} <= {200, 204, 403}


def test_a_caller_that_may_not_read_learns_nothing_from_a_commit(root):
    ok(root.create("mine"))
    fails(root.by("blind").commit("mine"), 403)
    fails(
        root.by("blind").commit("mine", requirements=[{"type": "assert-current-schema-id", "current-schema-id": 5}]),
        403,
    )


def test_creating_needs_commit_and_a_namespace_needs_all_its_tables(root):
    path = f"namespaces/{root.namespace}"
    for staged in (True, False):
        fails(root.by("reader").create("mine", stage_create=staged), 403, "ForbiddenException")
        fails(root.by("committer").create("theirs", stage_create=staged), 403)
        ok(root.by("committer").create("mine", stage_create=staged))

    owner = root.by("owner")
    fails(owner.send("POST", "namespaces", {"namespace": [f"{root.namespace}_new"]}), 403)
    fails(owner.send("POST", f"{path}/properties", {"updates": {"a": "b"}}), 403)
    fails(owner.send("DELETE", path), 403)
    ok(root.by("outsider").send("POST", "namespaces", {"namespace": ["elsewhere"]}))
    ok(root.by("outsider").send("DELETE", "namespaces/elsewhere"))


def test_a_caller_sees_only_what_it_has_a_grant_on(root):
    for name in ("mine", "theirs"):
        ok(root.create(name))
    reader, outsider = root.by("reader"), root.by("outsider")

    assert reader.names() == ["mine"]
    assert [root.namespace] in ok(reader.send("GET", "namespaces"))["namespaces"]
    assert [root.namespace] not in ok(outsider.send("GET", "namespaces"))["namespaces"]
    for path in (f"namespaces/{root.namespace}", root.tables):
        fails(outsider.send("GET", path), 404, "NoSuchNamespaceException")
    for name in ("theirs", "missing"):
        fails(reader.send("GET", root.path(name)), 403)
        assert reader.send("HEAD", root.path(name)).status == 403


def test_a_web_page_is_refused(catalog):
    for headers in ({"origin": "http://127.0.0.1"}, {"sec-fetch-site": "cross-site"}, {"host": "rebound.invalid"}):
        fails(catalog.send("POST", "namespaces", {"namespace": ["of_a_page"]}, headers), 403)
    assert catalog.send("HEAD", "namespaces/of_a_page").status == 404


def test_tls_with_http_1_1_and_a_token_or_a_certificate(serve, tmp_path):
    authority = Authority(tmp_path)
    identity, certified = authority.server(), authority.issue("root")
    tls = {"certificate": identity.certificate, "key": identity.key}
    tls |= {"client_ca": authority.file, "client_certificate_optional": True}
    replica = serve(tokens(tmp_path, {"root": {"admin": ["*"]}}) | {"tls": tls})

    def status(*certificate):
        context = ssl.create_default_context(cafile=authority.file)
        context.set_alpn_protocols(["http/1.1"])
        if certificate:
            context.load_cert_chain(*certificate)
        connection = http.client.HTTPSConnection(replica.http_address, context=context)
        connection.request("GET", "/iceberg/v1/config")
        assert connection.sock.selected_alpn_protocol() == "http/1.1"
        return connection.getresponse().status

    assert (status(), status(certified.certificate, certified.key)) == (401, 200)
    fails(Catalog(replica, FOLDER, "root").send("GET", "/config"), 403, naming="https://")
    fails(Catalog(replica, FOLDER).send("POST", "/oauth/tokens", b"grant_type=client_credentials"), 403)

    with pytest.MonkeyPatch.context() as environment:
        # These would override the catalog's own bundle.
        for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            environment.delenv(name, raising=False)
        uri = f"https://{replica.http_address}/iceberg"
        theirs = RestCatalog("lake", uri=uri, token=token("root"), ssl={"cabundle": str(authority.file)})
        theirs.create_namespace("db")
        theirs.create_table("db.t", rows([]).schema).append(rows([1]))
        assert theirs.load_table("db.t").scan().to_arrow()["id"].to_pylist() == [1]
