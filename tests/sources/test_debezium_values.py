"""Debezium's unusual events and values, through `lakerun pipe feed --debezium`. The events are written here."""

import base64
import json
from datetime import date, datetime
from decimal import Decimal

import pytest

from harness import cli, readers
from harness.pipes import Pipe

SOURCE = {"connector": "postgresql", "schema": "src", "table": "t", "ts_ms": 0}


def decimal(precision: int, scale: int) -> dict:
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters}


def moment(name: str, base: str) -> dict:
    return {"type": base, "name": f"io.debezium.time.{name}"}


def insert(key: int, field: dict, value: str) -> str:
    """`value` is JSON, as it is to be spelled."""
    schema = {"fields": [{"field": "after", "fields": [{"field": "id", "type": "int32"}, {"field": "v"} | field]}]}
    payload = {"op": "c", "after": {"id": key, "v": "VALUE"}, "source": SOURCE}
    return json.dumps({"schema": schema, "payload": payload}).replace('"VALUE"', value)


def feed(pipe: Pipe, folder, lines: list[str], check: bool = True) -> str:
    (folder / "events").write_text("".join(f"{line}\n" for line in lines))
    options = ("--debezium", "--server", pipe.server.url)
    return cli("pipe", "feed", pipe.name, "events", *options, cwd=folder, check=check).stderr


LARGEST = 10**78 - 1
VALUES = {
    "a zero with an exponent": (decimal(20, 8), "0E-8", Decimal(0)),
    "a small decimal": (decimal(20, 8), "-1.2E-7", Decimal("-0.00000012")),
    "78 digits": (decimal(78, 0), f'"{base64.b64encode(LARGEST.to_bytes(33)).decode()}"', str(LARGEST)),
    "78 digits as a number": (decimal(78, 0), str(-LARGEST), str(-LARGEST)),
    "IsoDate": (moment("IsoDate", "string"), '"2026-01-02Z"', date(2026, 1, 2)),
    "IsoTimestamp": (moment("IsoTimestamp", "string"), '"2026-01-02T03:04:05Z"', datetime(2026, 1, 2, 3, 4, 5)),
}


@pytest.mark.parametrize("case", VALUES)
def test_a_value_is_read(server, tmp_path, case):
    field, sent, expected = VALUES[case]
    pipe = Pipe(server)
    feed(pipe, tmp_path, [insert(1, field, sent)])
    assert pipe.table().read().to_pylist() == [{"id": 1, "v": expected}]


def test_sql_servers_schema_history_is_passed_over(server, tmp_path):
    history = {"source": SOURCE | {"connector": "sqlserver"}, "databaseName": "shop", "ddl": None, "tableChanges": []}
    pipe = Pipe(server)
    feed(pipe, tmp_path, [json.dumps(history), insert(1, {"type": "int32"}, "2")])
    assert pipe.table().ids() == [1]


def test_an_infinite_timestamp_is_a_bad_event(server, tmp_path):
    counts = [0, 9223372036825200000, -9223372036832400000]
    pipe = Pipe(server, dead_letter_table="NS.rejected")

    feed(pipe, tmp_path, [insert(n, moment("MicroTimestamp", "int64"), str(it)) for n, it in enumerate(counts)])

    readers.assert_same_rows(pipe.table().read(), [{"id": 0, "v": datetime(1970, 1, 1)}])
    assert ["infinite" in reason for reason in pipe.table("rejected").read()["reason"].to_pylist()] == [True, True]


def test_an_event_of_mongodb_is_refused_by_name(server, tmp_path):
    source = {"connector": "mongodb", "db": "src", "collection": "t", "ts_ms": 0}
    pipe = Pipe(server)

    error = feed(pipe, tmp_path, [json.dumps({"op": "c", "after": '{"_id": 1}', "source": source})], check=False)

    assert "MongoDB" in error
    assert pipe.call("GetPipe")["state"] == "halted"
