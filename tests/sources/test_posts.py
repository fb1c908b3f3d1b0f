"""`POST /api/tables/NAME/rows`: the bodies that it takes, and what it says of a bad one."""

import gzip
import json
import os
import re
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from harness import REPO, clean_env, readers
from harness.replica import HTTP, Replica
from sources.posting import ARROW, CSV, JSON, LINES, PostedTable, arrow_stream, lines

ROWS = [
    {"id": 2**53 + 1, "name": 'é, "x"\ny', "day": date(2026, 1, 2), "price": 0.5},
    {"id": 2, "name": None, "day": None, "price": -3.0},
]
AS_JSON = json.loads(json.dumps(ROWS, default=str))
BODIES = {
    "lines": (LINES, lines(AS_JSON).encode()),
    "array": (f"{JSON}; charset=utf-8", json.dumps(AS_JSON, indent=2, ensure_ascii=False).encode()),
    "csv": (CSV, '\ufeffid,name,day,price\r\n9007199254740993,"é, ""x""\ny",2026-01-02,0.5\r\n2,,,-3\r\n'.encode()),
    "arrow": (ARROW, arrow_stream(pa.Table.from_pylist(ROWS))),
}
ONE = arrow_stream(pa.table({"id": [7, 8]}))


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with Replica(tmp_path_factory.mktemp("posts"), HTTP) as server:
        yield server
        assert "panicked" not in server.log()


@pytest.fixture(scope="module")
def strict(replica):
    """It has one row, and every post to it is refused."""
    table = PostedTable(replica)
    schema = pa.schema([pa.field("id", pa.int32(), nullable=False), ("name", pa.string())])
    replica.client.write(table.ref, pa.table({"id": [1], "name": ["a"]}, schema))
    return table


@pytest.mark.in_turn("fmt")
@pytest.mark.parametrize("kind", BODIES)
def test_a_body_creates_its_table_and_appends_to_it_gzipped(replica, fmt, kind):
    table = PostedTable(replica, fmt)
    media, body = BODIES[kind]

    replies = [table.post(body, media), table.post(gzip.compress(body), media, {"content-encoding": "gzip"})]

    readers.assert_same_rows(table.read(), ROWS * 2)
    assert [(reply["rows"], reply["replayed"]) for reply in replies] == [(2, False)] * 2
    assert [reply["run_id"] for reply in replies] == table.run_ids()
    readers.assert_same_rows(table.read(version=int(replies[0]["version"])), ROWS)


@pytest.mark.in_turn("fmt")
def test_values_take_the_types_of_the_table(replica, fmt):
    table = PostedTable(replica, fmt)
    columns = {"total": pa.decimal128(30, 10), "code": pa.string(), "at": pa.timestamp("us", "UTC")}
    columns |= {"tags": pa.list_(pa.int32()), "place": pa.struct([("x", pa.float64())]), "note": pa.string()}
    replica.client.write(table.ref, pa.schema(columns).empty_table())

    table.post(
        '{"total": 12345678901234567890.0123456789, "CODE": 1.50, "at": "2026-01-02T03:04:05+01:00",'
        ' "tags": [1, null], "place": {"x": 1}}'
    )

    expected = {"total": Decimal("12345678901234567890.0123456789"), "code": "1.50", "tags": [1, None], "note": None}
    expected |= {"at": datetime(2026, 1, 2, 2, 4, 5, tzinfo=UTC), "place": {"x": 1.0}}
    assert table.read().to_pylist() == [expected]


def test_other_delimiters(replica):
    table = PostedTable(replica)
    assert "?delimiter=" in table.refusal(400, "id;name\n1;a\n", CSV)["message"]
    table.post("id;name\n1;a,b\n", CSV, delimiter=";")
    table.post("id\tname\n2\tc\n", "text/tab-separated-values")
    readers.assert_same_rows(table.read(), [{"id": 1, "name": "a,b"}, {"id": 2, "name": "c"}])


@pytest.mark.in_turn("fmt")
def test_a_new_column_needs_schema_evolution(replica, fmt):
    table = PostedTable(replica, fmt)
    table.post([{"id": 1}])
    grown = [{"id": 2}, {"id": 3, "size": 4}]

    message = table.refusal(400, grown)["message"]
    table.post(grown, schema_evolution="true")

    assert "line 2" in message and "size" in message
    readers.assert_same_rows(table.read(), [{"id": 1, "size": None}, {"id": 2, "size": None}, {"id": 3, "size": 4}])


@pytest.mark.parametrize(("media", "body"), [(LINES, ""), (JSON, "[]"), (CSV, "id\n")])
def test_no_rows_make_no_table(replica, media, body):
    table = PostedTable(replica)
    assert table.post(body, media) == {"rows": 0, "replayed": False, "run_id": None, "version": None}
    assert not table.exists()


@pytest.mark.parametrize(
    ("media", "body", "line", "column"),
    [
        (LINES, '{"id": 2}\n\n{"id": "x"}\n{"id": 3}\n', 3, "id"),
        (LINES, '{"id": 2}\n{"id": 3000000000}\n', 2, "id"),
        (LINES, '{"id": 2}\n{"id": 2.5}\n', 2, "id"),
        (LINES, '{"id": 2}\n{"name": "no id"}\n', 2, "id"),
        (JSON, '[\n{"id": 2},\n{"id": [3]}\n]', 3, "id"),
        (CSV, 'id,name\n2,"a\nb"\nx,c\n', 4, "id"),
    ],
)
def test_a_bad_value_is_named_by_line_and_column(strict, media, body, line, column):
    before = strict.versions()
    refusal = strict.refusal(400, body, media)
    assert re.search(rf"\bline {line}\b", refusal["message"]), refusal
    assert (refusal["reason"], refusal["column"]) == ("BAD_VALUE", column)
    assert strict.versions() == before


MALFORMED = {
    "cut JSON": (LINES, '{"id": 2}\n{"id": ', "line 2 column"),
    "no object": (LINES, '{"id": 2}\n3\n', "line 2"),
    "a key twice": (LINES, '{"id": 2}\n{"id": 3, "id": 4}', "line 2"),
    "two arrays": (JSON, '[{"id": 2}]\n[{"id": 3}]', "line 2"),
    "no UTF-8": (CSV, b"id,name\n2,\xe9\n", "UTF-8"),
    "a short line": (CSV, "id,name\n2,a\n3\n", "line 3, column 2"),
    "a column twice": (CSV, "id,id\n2,3\n", "twice"),
    "an open quote": (CSV, 'id,name\n2,"a\n3,b\n4,c\n', "line 2"),
    "cut Arrow": (ARROW, ONE[:-12], ""),
    "two Arrow streams": (ARROW, ONE + ONE, ""),
    "no Arrow": (ARROW, "id\n2\n", ""),
    "a bad Arrow value": (ARROW, arrow_stream(pa.table({"id": [2, None]})), "id"),
    "another type": ("text/plain", '{"id": 2}', "Content-Type"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_body_lands_nothing(strict, case):
    media, body, naming = MALFORMED[case]
    before = strict.versions()
    assert naming in strict.refusal(400, body, media)["message"]
    assert strict.versions() == before


def test_a_malformed_request_lands_nothing(strict):
    before, body = strict.versions(), b'{"id": 2}\n' * 3
    for gzipped in body, gzip.compress(body)[:-4]:
        assert "gzip" in strict.refusal(400, gzipped, headers={"content-encoding": "gzip"})["message"]
    assert "br" in strict.refusal(400, body, headers={"content-encoding": "br"})["message"]
    assert "mode=overwrite" in strict.refusal(400, body, mode="overwrite")["message"]
    assert "Idempotency-Key" in strict.refusal(413, body, headers={"idempotency-key": "k" * 257})["message"]
    assert strict.versions() == before


def test_a_table_that_a_post_creates_is_compacted(replica):
    made, older = PostedTable(replica), PostedTable(replica)
    replica.client.write(older.ref, pa.table({"id": [1]}))
    for table in made, older:
        table.post([{"id": 2}])

    own, other = (replica.client.call("GetTableHealth", table=table.ref).get("policy") for table in (made, older))

    assert own["policy"]["compact"] and not other


def test_the_examples_of_the_page_run(replica):
    page = (REPO / "docs/http.md").read_text()
    examples = re.findall(r"```sh\n(curl .*?)```", page, re.DOTALL)
    script = "".join(examples).replace("localhost:8080", replica.http_address)
    env = clean_env() | {"PATH": os.environ["PATH"], "no_proxy": "*"}

    subprocess.run(["bash", "-ec", script], env=env, cwd=REPO, check=True, timeout=120)

    assert sorted(PostedTable(replica, name="web.clicks").read()["page"].to_pylist()) == ["/", "/cart", "/pay"]
    assert PostedTable(replica, "delta", "shop.orders").read().num_rows == 20
