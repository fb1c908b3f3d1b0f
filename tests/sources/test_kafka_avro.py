"""Avro records, as fastavro writes them. The broker is librdkafka's mock, and the schema registry is a fake."""

import base64
import json
import math
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from harness import wait_until
from sources.topics import DEAD_LETTERS
from testbed import web
from testbed.kafka import Registry


def record(name: str, /, **fields: object) -> dict:
    return {"type": "record", "name": name, "fields": [{"name": key, "type": it} for key, it in fields.items()]}


def logical(base: str, name: str, **more: object) -> dict:
    return {"type": base, "logicalType": name, **more}


ID = record("Row", id="long")
MOMENT = datetime(1969, 12, 31, 23, 59, 59, 123000)
UUID = uuid.UUID(int=7)
# A column's Avro type, the value that is sent, and the value in the table if that is another.
COLUMNS = {
    "flag": ("boolean", True),
    "small": ("int", -(2**31)),
    "large": ("long", -(2**63)),
    "single": ("float", -math.inf),
    "double": ("double", math.nan),
    "exact": ("double", 0.1 + 0.2),
    "text": ("string", 'é"\n\0'),
    "like_a_date": ("string", "2026-01-02"),
    "binary": ("bytes", b"\0\xff"),
    "digest": ({"type": "fixed", "name": "Digest", "size": 2}, b"\xfe\1"),
    "suit": ({"type": "enum", "name": "Suit", "symbols": ["HEARTS", "SPADES"]}, "SPADES"),
    "price": (logical("bytes", "decimal", precision=38, scale=9), Decimal("-12345678901234567890.000000001")),
    "fee": (logical("fixed", "decimal", precision=4, scale=2, size=2) | {"name": "Fee"}, Decimal("-0.05")),
    "same_fee": ("Fee", Decimal("99.99")),
    "day": (logical("int", "date"), date(1900, 1, 2)),
    "millis": (logical("long", "timestamp-millis"), MOMENT.replace(tzinfo=UTC)),
    "micros": (logical("long", "timestamp-micros"), MOMENT.replace(microsecond=1, tzinfo=UTC)),
    "local": (logical("long", "local-timestamp-micros"), MOMENT),
    "clock": (logical("long", "time-micros"), time(13, 5, 0, 500), "13:05:00.0005"),
    "uuid": (logical("string", "uuid"), UUID, str(UUID)),
    "numbers": ({"type": "array", "items": ["null", "int"]}, [1, None]),
    "counts": ({"type": "map", "values": "long"}, {"a": 1}, '{"a":1}'),
    "place": (record("Place", x="int"), {"x": 1}, '{"x":1}'),
    "either": (["long", "string"], 5, "5"),
}


@pytest.fixture
def registry(stream):
    stream.kafka.create_topic("t")
    with Registry() as fake:
        yield fake


def avro(registry: Registry, **more: object) -> dict:
    return {"format": "avro", "schema_registry": registry.url} | more


@pytest.mark.in_turn("fmt")
def test_every_type_keeps_its_value(stream, registry, fmt):
    types = {name: it[0] if isinstance(it[0], list) else [it[0]] for name, it in COLUMNS.items()}
    write = registry.writer(record("shop.Row", **{name: ["null", *it] for name, it in types.items()}))
    stream.kafka.send("t", [write({name: it[1] for name, it in COLUMNS.items()}), write(dict.fromkeys(COLUMNS))])
    stream.start(avro(registry))

    stream.sync()

    stream.assert_holds([{name: it[-1] for name, it in COLUMNS.items()}, dict.fromkeys(COLUMNS)])
    assert len(registry.requests) == 1


@pytest.mark.long
def test_a_later_schema_adds_and_widens_columns(stream, registry):
    old, new = registry.writer(record("Row", id="int")), registry.writer(record("Row", id="long", name="string"))
    stream.kafka.send("t", [old({"id": 1}), new({"id": 2**40, "name": "b"}), old({"id": 3})])
    stream.start(avro(registry))
    stream.sync()
    stream.assert_holds([{"id": 1, "name": None}, {"id": 2**40, "name": "b"}, {"id": 3, "name": None}])


@pytest.mark.long
def test_a_schema_may_refer_to_another(stream, registry):
    registry.writer(record("common.Place", x="int"), "common/place")
    references = [{"name": "common.Place", "subject": "common/place", "version": 1}]
    write = registry.writer(record("Row", place="common.Place"), references=references)
    stream.kafka.send("t", [write({"place": {"x": 1}})])
    stream.start(avro(registry))
    stream.sync()
    stream.assert_holds([{"place": '{"x":1}'}])


@pytest.mark.long
@pytest.mark.parametrize("is_record", [True, False])
def test_a_tombstone_deletes_by_its_avro_key(stream, registry, is_record):
    write_key, write = registry.writer(ID if is_record else {"type": "long"}), registry.writer(record("V", n="int"))
    keys = [write_key({"id": n} if is_record else n) for n in range(2)]
    stream.kafka.send("t", [(keys[0], write({"n": 1})), (keys[1], write({"n": 2})), (keys[0], None)])
    stream.start(avro(registry, tombstones="delete", key_column="id"), mode="merge")
    stream.sync()
    stream.assert_holds([{"id": 1, "n": 2}])


@pytest.mark.long
def test_a_binary_key_is_passed_over(stream, registry):
    write = registry.writer(ID)
    stream.kafka.send("t", [((200).to_bytes(8), write({"id": 1})), (b"\xff" * 16, write({"id": 2}))])
    stream.start(avro(registry))
    stream.sync()
    assert stream.table().ids() == [1, 2]


def test_records_that_cannot_be_read_become_dead_letters(stream, registry):
    write = registry.writer(ID)
    protobuf = registry.register('syntax = "proto3";', schemaType="PROTOBUF")
    bad = {
        b'{"id": 9}': "schema's id",
        write({"id": 300})[:-1]: "shorter",
        write({"id": 9}) + b"\0": "longer",
        b"\0" + (99).to_bytes(4) + b"\2": "does not have it",
        b"\0" + (2**31).to_bytes(4) + b"\2": "schema's id",
        b"\0" + protobuf.to_bytes(4) + b"\2": "PROTOBUF",
        registry.writer(record("Chain", next=["null", "Chain"]))({"next": None}): "contains itself",
    }
    stream.kafka.send("t", [write({"id": 1}), *bad, write({"id": 2})])
    stream.start(avro(registry), **DEAD_LETTERS)

    stream.sync()

    assert stream.table().ids() == [1, 2]
    letters = stream.dead_letters()
    assert [naming in row["reason"] for row, naming in zip(letters, bad.values(), strict=True)] == [True] * 7, letters
    assert json.loads(letters[1]["event"])["line"] == f"hex:{list(bad)[1].hex()}"


@pytest.mark.long
@pytest.mark.parametrize("status", [503, 404])
def test_a_registry_that_fails_makes_no_dead_letter(stream, registry, status):
    stream.kafka.send("t", [registry.writer(ID)({"id": 1})])
    registry.inject("^GET", lambda *_: web.Reply.of({"error_code": status}, status))
    url = registry.url.replace("://", "://user:dummy-secret@")
    stream.start(avro(registry, schema_registry=url), **DEAD_LETTERS)
    error = wait_until(lambda: "".join(each["error"] for each in stream.call("GetPipe")["producers"]))

    registry.heal()
    stream.sync()

    assert str(status) in error and "dummy-secret" not in error + stream.server.log()
    assert stream.table().ids() == [1] and not stream.table("rejected").exists()
    assert registry.requests[-1].headers["authorization"] == f"Basic {base64.b64encode(b'user:dummy-secret').decode()}"
