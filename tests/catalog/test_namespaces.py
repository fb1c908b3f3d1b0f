"""The configuration, namespaces, listings and names."""

import secrets
from dataclasses import replace
from urllib.parse import quote

import pytest

from catalog.protocol import FOLDER, LEDGER, Catalog, fails, ok
from harness.rows import rows
from tiers import long

pytestmark = pytest.mark.in_turn("kind")

ODD_NAMES = [
    "a b",
    "a+b",
    "a%20b",
    "a.b",
    "a`b",
    "é日本",
    "a?b#c&d=e",
    "UPPER",
    "upper",
    "metadata",
    "views",
    "a:b;c'\"",
]
UNFIT_NAMES = ["", ".", "..", "a/b", "../up", "a\\b", "a\0b", "a\nb", "a\x1fb", "x" * 256]


def test_the_warehouse_chooses_the_catalog(unguarded):
    catalog = Catalog(unguarded, FOLDER)
    default = ok(catalog.send("GET", "/config"))
    ledger = ok(catalog.send("GET", f"/config?warehouse={LEDGER}"))

    assert (default["overrides"], ledger["overrides"]) == ({"prefix": FOLDER}, {"prefix": LEDGER})
    assert set(ledger["endpoints"]) - set(default["endpoints"]) >= {"POST /v1/{prefix}/transactions/commit"}
    fails(catalog.send("GET", "/config?warehouse=nowhere"), 404, "NoSuchWarehouseException", LEDGER)
    fails(catalog.send("GET", "/nowhere/namespaces"), 404, "NoSuchWarehouseException")


def test_every_endpoint_of_the_configuration_is_served(catalog):
    for endpoint in ok(catalog.send("GET", f"/config?warehouse={catalog.name}"))["endpoints"]:
        method, path = endpoint.format(prefix=catalog.name, namespace="missing", table="t").split()
        reply = catalog.send(method, path.removeprefix("/v1"), {} if method == "POST" else None)
        assert reply.status in (200, 204, 400, 404) and b"no such endpoint" not in reply.body, endpoint


def test_what_is_not_served_is_refused_in_the_protocols_form(catalog):
    views = f"namespaces/{catalog.namespace}/views"
    assert ok(catalog.send("GET", views)) == {"identifiers": []}
    fails(catalog.send("GET", f"{views}/v"), 404, "NoSuchViewException")
    fails(catalog.send("POST", views, {}), 406)
    fails(catalog.send("GET", catalog.path("t") + "/credentials"), 404)
    fails(catalog.send("PUT", catalog.path("t"), {}), 405)


def test_a_namespace_from_creation_to_drop(catalog):
    name = f"{catalog.namespace}_own"
    path = f"namespaces/{name}"
    creation = {"namespace": [name], "properties": {"a": "1", "b": "2"}}

    assert ok(catalog.send("POST", "namespaces", creation)) == creation
    fails(catalog.send("POST", "namespaces", creation | {"properties": {}}), 409, "AlreadyExistsException")
    assert ok(catalog.send("GET", path)) == creation
    assert catalog.send("HEAD", path).status == 204
    assert [name] in ok(catalog.send("GET", "namespaces"))["namespaces"]

    changed = ok(catalog.send("POST", f"{path}/properties", {"updates": {"c": "é"}, "removals": ["a", "z"]}))
    assert changed == {"updated": ["c"], "removed": ["a"], "missing": ["z"]}
    fails(catalog.send("POST", f"{path}/properties", {"updates": {"b": "9"}, "removals": ["b"]}), 422)
    assert ok(catalog.send("GET", path))["properties"] == {"b": "2", "c": "é"}

    assert catalog.send("DELETE", path).status == 204
    assert catalog.send("HEAD", path).status == 404
    assert [name] not in ok(catalog.send("GET", "namespaces"))["namespaces"]
    ok(catalog.send("POST", "namespaces", {"namespace": [name]}))
    assert ok(catalog.send("GET", path))["properties"] == {}


def test_a_missing_namespace(catalog):
    missing = replace(catalog, namespace="missing")
    for reply in (
        missing.send("GET", "namespaces/missing"),
        missing.send("GET", "namespaces?parent=missing"),
        missing.send("DELETE", "namespaces/missing"),
        missing.send("POST", "namespaces/missing/properties", {"updates": {"a": "b"}}),
        missing.send("GET", missing.tables),
        missing.create("t"),
        missing.create("t", stage_create=True),
    ):
        fails(reply, 404, "NoSuchNamespaceException")


def test_a_namespace_stays_until_it_is_empty_and_dropped(catalog):
    path = f"namespaces/{catalog.namespace}"
    ok(catalog.create("t"))
    fails(catalog.send("DELETE", path), 409, "NamespaceNotEmptyException")
    ok(catalog.send("DELETE", catalog.path("t") + "?purgeRequested=true"))
    ok(catalog.send("POST", "namespaces", {"namespace": [catalog.namespace, "inner"]}))
    fails(catalog.send("DELETE", path), 409, "NamespaceNotEmptyException")

    assert ok(catalog.send("GET", f"namespaces?parent={catalog.namespace}"))["namespaces"] == [
        [catalog.namespace, "inner"]
    ]
    assert catalog.names() == []
    ok(catalog.send("DELETE", f"{path}%1Finner"))
    ok(catalog.send("DELETE", path))
    assert catalog.send("HEAD", path).status == 404


@pytest.mark.parametrize("kind", [FOLDER, *long(LEDGER)])
def test_a_table_is_no_namespace(catalog):
    catalog.filled("t", [1])
    as_namespace = f"namespaces/{catalog.namespace}%1Ft"

    assert ok(catalog.send("GET", f"namespaces?parent={catalog.namespace}"))["namespaces"] == []
    for path in (as_namespace, f"{as_namespace}%1Fdata", f"{as_namespace}%1Fmetadata"):
        fails(catalog.send("GET", path), 404, "NoSuchNamespaceException")
        fails(catalog.send("POST", f"{path}/properties", {"updates": {"a": "b"}}), 404, "NoSuchNamespaceException")
        fails(catalog.send("DELETE", path), 404, "NoSuchNamespaceException")


def test_a_run_makes_its_namespace_and_delta_tables_are_not_shown(unguarded):
    catalog = Catalog(unguarded, FOLDER, namespace=f"ns_{secrets.token_hex(4)}")
    unguarded.client.write(catalog.full_name("iceberg"), rows([1]))
    delta = {"name": catalog.full_name("delta"), "format": "delta"}
    unguarded.client.write(delta, rows([2]))

    assert catalog.names() == ["iceberg"]
    assert catalog.ids("iceberg") == [1]
    for method in ("GET", "DELETE"):
        fails(catalog.send(method, catalog.path("delta")), 404, "NoSuchTableException")
    fails(catalog.create("delta"), 409, "AlreadyExistsException")
    assert unguarded.client.read(delta)["id"].to_pylist() == [2]


def pages(catalog: Catalog, path: str, key: str) -> list[list]:
    found = []
    token = ""
    while token is not None:
        page = ok(catalog.send("GET", f"{path}&pageSize=2&pageToken={quote(token, safe='')}"))
        found.append(page[key])
        token = page["next-page-token"]
    return found


def test_pages(catalog):
    for name in ("d", "a b", "a+b", "c", "é"):
        ok(catalog.create(name))
    for name in "wxyz":
        ok(catalog.send("POST", "namespaces", {"namespace": [catalog.namespace, name]}))

    tables = pages(catalog, f"{catalog.tables}?", "identifiers")
    namespaces = pages(catalog, f"namespaces?parent={catalog.namespace}", "namespaces")

    assert [[table["name"] for table in page] for page in tables] == [["a b", "a+b"], ["c", "d"], ["é"]]
    assert [[levels[1] for levels in page] for page in namespaces] == [["w", "x"], ["y", "z"]]
    for size in ("0", "-1", "many"):
        fails(catalog.send("GET", f"{catalog.tables}?pageSize={size}"), 400, naming="pageSize")


def test_odd_table_names(catalog):
    theirs = catalog.pyiceberg()
    for number, name in enumerate(ODD_NAMES):
        theirs.create_table((catalog.namespace, name), rows([]).schema, properties={"number": str(number)})

    assert catalog.names() == sorted(ODD_NAMES)
    for number, name in enumerate(ODD_NAMES):
        assert theirs.load_table((catalog.namespace, name)).properties["number"] == str(number), name
    assert ok(catalog.send("GET", f"{catalog.tables}/a+b")) == catalog.load("a b"), "Java's spelling of a space"


@pytest.mark.long
def test_odd_namespace_names(catalog):
    for name in ODD_NAMES:
        ok(catalog.send("POST", "namespaces", {"namespace": [catalog.namespace, name]}))
        inner = replace(catalog, namespace=f"{catalog.namespace}\x1f{name}")
        ok(inner.create("t"))
        assert ok(inner.send("GET", inner.tables))["identifiers"] == [
            {"namespace": [catalog.namespace, name], "name": "t"}
        ]

    listed = ok(catalog.send("GET", f"namespaces?parent={catalog.namespace}"))["namespaces"]
    assert listed == [[catalog.namespace, name] for name in sorted(ODD_NAMES)]


def test_a_namespace_with_the_name_of_a_catalog(unguarded):
    inner = replace(Catalog(unguarded, FOLDER), namespace=LEDGER)
    ok(inner.send("POST", "namespaces", {"namespace": [LEDGER]}))
    inner.filled("t", [1])
    assert inner.ids("t") == [1]


def test_unfit_names(catalog):
    for name in UNFIT_NAMES:
        fails(catalog.create(name), 400)
        fails(catalog.send("POST", "namespaces", {"namespace": [catalog.namespace, name]}), 400)
    for levels in ([], ["deep"] * 20):
        fails(catalog.send("POST", "namespaces", {"namespace": levels}), 400)
    for path in (f"{catalog.tables}/%2E%2E", f"{catalog.tables}/a%2Fb", "namespaces/%2E%2E/tables", "namespaces/a%1F"):
        fails(catalog.send("GET", path), 400)
    assert catalog.names() == []
