"""Whatever a caller can nest or repeat is refused by name, long before a stack or the memory ends."""

import base64
import json
import struct

import adbc_driver_flightsql.dbapi as adbc
import grpc
import pyarrow as pa
import pyarrow.flight as fl
import pytest

from harness import refused
from harness.client import encode_schema
from harness.memory import MIB, as_in_a_container
from harness.pipes import Pipe, events
from harness.rows import rows
from harness.tables import fresh
from harness.wire import field

DEEP = 2000
TYPES = {
    "struct": "STRUCT<a: " * DEEP + "INT" + ">" * DEEP,
    "array": "ARRAY<" * DEEP + "INT" + ">" * DEEP,
    "map": "MAP<INT, " * DEEP + "INT" + ">" * DEEP,
    "suffix": "INT" + "[]" * 10 * DEEP,
}
CONDITIONS = {
    "type": f"CAST(NULL AS {TYPES['struct']}) IS NULL",
    "brackets": "(" * DEEP + "id > 0" + ")" * DEEP,
    "not": "NOT " * DEEP + "id > 0",
    "signs": "- " * DEEP + "id > 0",
    "case": "CASE WHEN id > 0 THEN " * DEEP + "true" + " END" * DEEP,
    "interval": "INTERVAL " * DEEP + "1 DAY IS NULL",
    "operators": "id" + "+1" * 10 * DEEP + " > 0",
    "casts": "id" + "::INT" * 5 * DEEP + " > 0",
    "between": "(" * 30 + "id > 0" + " BETWEEN false AND true)" * 30,
    "coalesce": "coalesce(" * 40 + "id" + ", id)" * 40 + " > 0",
    "backtracking": "CAST(" * 40 + "id +" + ")" * 40,
}
DEEP_JSON = "[" * DEEP + "]" * DEEP


def named(cases):
    return pytest.mark.parametrize("text", cases.values(), ids=cases)


@pytest.fixture
def table(client):
    name = f"db.{fresh()}"
    client.write(name, rows([1]))
    return name


def nested(depth):
    kind = pa.int32()
    for _ in range(depth):
        kind = pa.struct([("a", kind)])
    return kind


@named(TYPES)
def test_a_deep_type(client, table, text):
    for call in (
        lambda: client.sql(f"SELECT CAST(NULL AS {text})"),
        lambda: client.sql(f"CREATE TABLE db.deep (c {text})"),
        lambda: client.sql("SELECT $p", parameters={"p": {"value": "1", "type": text}}),
        lambda: client.sql("SELECT 1 AS n", fields=[{"name": "n", "type": text}]),
        lambda: client.read(table, columns=[{"name": "id", "type": text}]),
    ):
        with refused("LIMIT_EXCEEDED"):
            call()


def test_a_type_at_the_limit_is_served(client):
    text = "STRUCT<a: " * 59 + "INT" + ">" * 59
    assert client.sql(f"SELECT CAST(NULL AS {text}) AS c").schema.field("c").type == nested(59)
    with refused("BAD_VALUE"):
        client.sql("SELECT $p", parameters={"p": {"value": "1", "type": text}})


def test_a_type_that_functions_make_deep(client):
    with refused("LIMIT_EXCEEDED", "nests"):
        client.sql("SELECT " + "named_struct('a', " * 70 + "1" + ")" * 70)


@named(CONDITIONS)
def test_a_deep_condition(server, client, table, text):
    run_id = client.stage(table, rows([2]))
    for call in (
        lambda: client.sql(f"SELECT * FROM {table} WHERE {text}"),
        lambda: client.read(table, filter=text),
        lambda: client.commit(run_id, checks=[text]),
        lambda: client.call("DeleteRows", table={"name": table}, filter=text),
    ):
        with as_in_a_container(server), refused("LIMIT_EXCEEDED"):
            call()


@named(CONDITIONS)
def test_a_deep_constraint(server, client, text):
    properties = {"delta.constraints.deep": text}
    with as_in_a_container(server), refused("LIMIT_EXCEEDED"):
        client.write({"name": f"db.{fresh()}", "format": "delta"}, rows([1]), table_properties=properties)


def test_a_constraint_whose_long_text_planning_would_copy(server, client):
    text = "(" * 11 + f"part > '{'x' * 60_000}'" + " BETWEEN false AND true)" * 11
    table = {"name": f"db.{fresh()}", "format": "delta"}
    with as_in_a_container(server), refused("LIMIT_EXCEEDED", "copy"):
        client.write(table, pa.table({"part": ["a"]}), table_properties={"delta.constraints.c": text})


@pytest.mark.long
def test_a_long_constraint_is_enforced(client):
    table = {"name": f"db.{fresh()}", "format": "delta"}
    properties = {"delta.constraints.long": " OR ".join(f"id = {n}" for n in range(450))}
    client.write(table, rows([449]), table_properties=properties)
    with refused("BAD_VALUE", "long"):
        client.write(table, rows([450]))


def test_a_long_filter_still_skips_and_keeps_the_right_rows(client, table):
    client.write(table, rows([2, 500]))
    chain = " OR ".join(f"id > {n} AND id < {n + 2}" for n in range(1, 200))
    alternating = "(id > 1 AND (id > 900 OR " * 25 + "id = 2" + "))" * 25
    assert [client.read(table, filter=text)["id"].to_pylist() for text in (chain, alternating)] == [[2], [2]]


def test_a_deep_partition_expression(client):
    with refused("LIMIT_EXCEEDED", "partition_by"):
        client.begin(f"db.{fresh()}", partition_by=["day(" * DEEP + "id" + ")" * DEEP])


def test_a_deep_mapping(server):
    with refused("LIMIT_EXCEEDED", "mapping"):
        Pipe(server, "src.%,NS.% PartitionBy(" + "day(" * DEEP + "id" + ")" * DEEP + ")")


def test_a_deep_arrow_schema(server, client, table):
    deep = pa.table({"c": pa.nulls(1, nested(62))})
    with refused("LIMIT_EXCEEDED"):
        client.put(client.begin(table), "s", deep)
    with refused("LIMIT_EXCEEDED"):
        client.begin(table, schema=encode_schema(pa.schema([("c", nested(DEEP))])))
    with refused("LIMIT_EXCEEDED"):
        client.sql("SELECT 1", {"t": deep})
    with refused("LIMIT_EXCEEDED"):
        Pipe(server).feed(events(1, deep))


def test_an_arrow_schema_that_repeats_one_field(server, client, table):
    count = 1500
    names = ["n" * MIB, *(f"c{n}" for n in range(1, count))]
    framed = bytearray(pa.schema([(name, pa.int8()) for name in names]).serialize())
    # The list of fields is their count, and then the distance to each. All are made to lead to the first.
    start = framed.index(struct.pack("<I", count), 8) + 4
    (first,) = struct.unpack_from("<I", framed, start)
    for place in range(count):
        struct.pack_into("<I", framed, start + 4 * place, first - 4 * place)
    with as_in_a_container(server), refused("LIMIT_EXCEEDED", "repeats"):
        client.begin(table, schema=base64.b64encode(framed).decode())


@named({"deep": DEEP_JSON, "wide": json.dumps(["a"] * 3_000_000, separators=(",", ":"))})
def test_json(server, client, text):
    body = f'{{"columns": {text}}}'.encode()
    for call in (
        lambda: client.flight.get_flight_info(fl.FlightDescriptor.for_command(body)),
        lambda: list(client.flight.do_action(("BeginRun", body))),
        lambda: client.fetch(fl.Ticket(body)),
        lambda: client.flight.do_exchange(fl.FlightDescriptor.for_command(body))[1].read_all(),
    ):
        with as_in_a_container(server), refused("LIMIT_EXCEEDED"):
            call()


def test_deep_json_beside_rows(client, table):
    upload = client.upload(client.begin(table), "s", rows([]).schema)
    with refused("LIMIT_EXCEEDED", "nests"):
        upload.metadata(DEEP_JSON.encode())
        upload.finish()


@pytest.mark.parametrize(
    "method, message",
    [
        ("/lakerun.v1.RunService/CommitRun", lambda: field(3, b"") * 8_000_000),
        ("/arrow.flight.protocol.FlightService/GetFlightInfo", lambda: field(3, b"") * 8_000_000),
        ("/arrow.flight.protocol.FlightService/DoPut", lambda: field(1, field(3, b"") * 8_000_000)),
    ],
    ids=["receipts", "descriptor", "upload"],
)
def test_millions_of_empty_protobuf_values(server, method, message):
    channel = grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])
    with channel, as_in_a_container(server), pytest.raises(grpc.RpcError, match="LIMIT_EXCEEDED.*values"):
        list(channel.unary_stream(method)(message(), timeout=120))


def test_over_flight_sql(server, client):
    sql = f"SELECT CAST(NULL AS {TYPES['struct']})"
    with adbc.connect(server.url, autocommit=True) as connection, connection.cursor() as cursor:
        with pytest.raises(adbc.Error, match="LIMIT_EXCEEDED"):
            cursor.execute(sql)
        with pytest.raises(adbc.Error, match="LIMIT_EXCEEDED"):
            cursor.execute("SELECT ?", pa.record_batch({"c": pa.nulls(1, nested(40))}))
    handle = field(1, sql.encode())
    ticket = field(1, b"type.googleapis.com/arrow.flight.protocol.sql.TicketStatementQuery") + field(
        2, field(1, handle)
    )
    with refused("LIMIT_EXCEEDED"):
        client.fetch(fl.Ticket(ticket))
