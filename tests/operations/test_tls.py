"""TLS and mutual TLS on the gRPC port, and certificates that change while it serves."""

import http.client
import re
import socket
import ssl
from pathlib import Path

import pytest
from cryptography import x509

from harness import refused, wait_until
from harness.callers import Caller, outcome
from harness.replica import HTTP, Replica
from harness.rows import rows
from harness.runs import await_attempts
from harness.tables import fresh
from harness.tokens import replace, token, tokens
from testbed.pki import Authority, Identity

SPIFFE = "spiffe://example.org/ns/etl/sa/loader"


def tls(identity: Identity, **more) -> dict:
    return {"tls": {"certificate": identity.certificate, "key": identity.key, **more}}


def install(identity: Identity, folder: Path) -> Identity:
    files = (("tls.crt", identity.certificate), ("tls.key", identity.key))
    return Identity(*(replace(folder / name, source.read_text()) for name, source in files))


def connect(replica: Replica) -> socket.socket:
    host, port = replica.address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def presented(replica: Replica, authority: Authority) -> bytes:
    """The certificate that a new connection gets, as OpenSSL sees it."""
    context = ssl.create_default_context(cafile=authority.file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(connect(replica), server_hostname="127.0.0.1") as peer:
        assert peer.selected_alpn_protocol() == "h2"
        return peer.getpeercert(binary_form=True)


@pytest.fixture(scope="module")
def secure(serve_for_module, authority):
    return serve_for_module(tls(authority.server()) | HTTP)


def test_a_run_over_tls(secure, authority, table):
    Caller(secure.address, trust=authority.file).write(table.ref, rows(range(50_000)))

    table.assert_holds(range(50_000))


def test_the_port_takes_tls_only_and_probes_need_none(secure):
    assert outcome(Caller(secure.address).call, "ListRuns") == "NO_ANSWER"
    secure.await_readiness(200)


def test_peers_that_never_finish_a_handshake_hold_up_nobody(secure, authority):
    with connect(secure), connect(secure) as halting, connect(secure) as noisy:
        halting.sendall(b"\x16\x03\x01\x02\x00")
        noisy.sendall(bytes(range(256)))

        assert outcome(Caller(secure.address, trust=authority.file).call, "ListRuns") == "OK"


def test_an_rsa_key_and_a_chain_through_an_intermediate(serve, authority, tmp_path):
    identity = Authority(tmp_path, parent=authority).server(legacy_rsa=True)

    assert presented(serve(tls(identity)), authority) == identity.der


def test_a_renewed_certificate_serves_new_connections_and_old_ones_go_on(serve, authority, iceberg, tmp_path):
    old, new = authority.server(), authority.server()
    replica = serve(tls(install(old, tmp_path)))
    client = Caller(replica.address, trust=authority.file)
    run_id = client.begin(iceberg.ref)
    upload = client.upload(run_id, "s", rows([]).schema).write(rows([1]))
    await_attempts(client, run_id, "open")
    assert presented(replica, authority) == old.der

    install(new, tmp_path)

    wait_until(lambda: presented(replica, authority) == new.der, "the new certificate")
    upload.write(rows([2])).seal()
    client.commit(run_id)
    iceberg.assert_holds([1, 2])


def test_a_secret_that_kubernetes_swaps_by_a_link_is_reloaded(serve, authority, tmp_path):
    def mount(identity: Identity) -> None:
        folder = tmp_path / fresh()
        folder.mkdir()
        install(identity, folder)
        (tmp_path / "..data_tmp").symlink_to(folder)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    mount(authority.server())
    for name in ("tls.crt", "tls.key"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    replica = serve(tls(Identity(tmp_path / "tls.crt", tmp_path / "tls.key")))
    new = authority.server()

    mount(new)

    wait_until(lambda: presented(replica, authority) == new.der, "the new certificate")


@pytest.mark.parametrize("damage", ["mismatched", "garbled", "missing"])
def test_the_last_good_certificate_stays_until_the_files_are_mended(serve, authority, tmp_path, damage):
    old, new = authority.server(), authority.server()
    files = install(old, tmp_path)
    replica = serve(tls(files))
    logged = len(replica.log())

    if damage == "missing":
        files.key.unlink()
    else:
        replace(files.certificate, new.certificate.read_text() if damage == "mismatched" else "not PEM")

    wait_until(lambda: re.search("(WARN|ERROR).*(?i:tls|certificate|key)", replica.log()[logged:]), "a warning")
    assert presented(replica, authority) == old.der
    install(new, tmp_path)
    wait_until(lambda: presented(replica, authority) == new.der, "the new certificate")


@pytest.mark.parametrize("key", ["certificate", "key", "client_ca"])
@pytest.mark.parametrize("content", [None, "not PEM"])
def test_a_bad_file_stops_the_start_and_is_named(serve, authority, tmp_path, key, content):
    bad = replace(tmp_path / "bad.pem", content) if content else tmp_path / "bad.pem"

    with pytest.raises(RuntimeError, match="bad.pem"):
        serve({"tls": tls(authority.server())["tls"] | {key: bad}})


def test_a_key_of_another_certificate_stops_the_start(serve, authority):
    with pytest.raises(RuntimeError, match="(?i)key"):
        serve(tls(Identity(authority.server().certificate, authority.server().key)))


@pytest.fixture(scope="module")
def clients_authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module")
def mutual(serve_for_module, authority, clients_authority):
    """Each principal may write to a namespace of its own."""
    namespaces = {SPIFFE: "by_uri", "loader": "by_common_name", "loader.example.org": "by_dns"}
    principals = {name: {"admin": [f"{namespace}.*"]} for name, namespace in namespaces.items()}
    return serve_for_module(tls(authority.server(), client_ca=clients_authority.file) | {"principals": principals})


URIS = [x509.UniformResourceIdentifier(SPIFFE), x509.UniformResourceIdentifier("spiffe://example.org/second")]
HOSTS = [x509.DNSName("loader.example.org"), x509.DNSName("second.example.org")]


@pytest.mark.parametrize(
    ("namespace", "names"),
    [("by_uri", ["loader", *HOSTS, *URIS]), ("by_common_name", ["loader", *HOSTS]), ("by_dns", [None, *HOSTS])],
)
def test_a_certificate_names_one_principal(mutual, authority, clients_authority, namespace, names):
    client = Caller(mutual.address, trust=authority.file, identity=clients_authority.issue(*names))

    found = {other: outcome(client.begin, f"{other}.t") for other in ("by_uri", "by_common_name", "by_dns")}

    assert found == dict.fromkeys(found, "NOT_PERMITTED") | {namespace: "OK"}


def test_a_certificate_with_no_name_is_nobody(mutual, authority, clients_authority):
    with refused("UNAUTHENTICATED"):
        Caller(mutual.address, trust=authority.file, identity=clients_authority.issue(None)).call("ListRuns")


@pytest.mark.parametrize("kind", ["none", "foreign", "expired"])
def test_a_client_without_a_good_certificate_gets_nowhere(mutual, authority, clients_authority, kind):
    identities = {"foreign": authority.issue("loader"), "expired": clients_authority.issue("loader", expired=True)}
    client = Caller(mutual.address, trust=authority.file, identity=identities.get(kind))

    assert outcome(client.call, "ListRuns") in ("NO_ANSWER", "UNAUTHENTICATED")


def test_a_changed_client_authority_is_reloaded(serve, authority, tmp_path):
    old, new = Authority(tmp_path), Authority(tmp_path)
    bundle = replace(tmp_path / "clients.pem", old.file.read_text())
    replica = serve(tls(authority.server(), client_ca=bundle) | {"principals": {"*": {"read": ["*"]}}})
    identities = [old.issue("loader"), new.issue("loader")]

    def admitted():
        clients = (Caller(replica.address, trust=authority.file, identity=identity) for identity in identities)
        return [outcome(client.call, "ListRuns") == "OK" for client in clients]

    assert admitted() == [True, False]
    replace(bundle, old.file.read_text() + new.file.read_text())
    wait_until(lambda: admitted() == [True, True], "both authorities to count")
    replace(bundle, new.file.read_text())
    wait_until(lambda: admitted() == [False, True], "the old authority to be dropped")


@pytest.mark.parametrize("optional", [False, True])
def test_tokens_beside_certificates(serve, authority, clients_authority, tmp_path, optional):
    access = tokens(tmp_path, {"loader": {"admin": ["certified.*"]}, "airflow": {"admin": ["bearing.*"]}})
    replica = serve(
        access | tls(authority.server(), client_ca=clients_authority.file, client_certificate_optional=optional)
    )
    loader = clients_authority.issue("loader")

    def outcomes(bearer, identity):
        client = Caller(replica.address, bearer, authority.file, identity)
        return {namespace: outcome(client.begin, f"{namespace}.t") for namespace in ("certified", "bearing")}

    assert outcomes(None, loader) == {"certified": "OK", "bearing": "NOT_PERMITTED"}
    assert outcomes(token("airflow"), loader) == {"certified": "NOT_PERMITTED", "bearing": "OK"}
    assert set(outcomes(token("unknown"), loader).values()) == {"UNAUTHENTICATED"}
    assert set(outcomes(None, None).values()) == {"UNAUTHENTICATED" if optional else "NO_ANSWER"}
    assert outcomes(token("airflow"), None)["bearing"] == ("OK" if optional else "NO_ANSWER")


def test_a_connection_that_is_opening_when_the_stop_begins_gets_its_answer(serve, authority, iceberg):
    replica = serve(tls(authority.server()) | HTTP | {"grace_seconds": 3600})
    client = Caller(replica.address, trust=authority.file)
    run_id = client.begin(iceberg.ref)
    # This attempt keeps the server from exiting.
    upload = client.upload(run_id, "s", rows([]).schema).write(rows([1]))
    await_attempts(client, run_id, "open")
    context = ssl.create_default_context(cafile=authority.file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    probe = http.client.HTTPSConnection(replica.http_address, context=context, timeout=60)
    probe.connect()
    replica.await_readiness(200)

    replica.signal()
    replica.await_readiness(503)
    probe.request("GET", "/readyz")

    assert probe.getresponse().status == 503
    upload.seal()
    assert replica.exit_code() == 0
