"""Kafka's records as rows: topics, keys, tombstones and bad records. The broker is librdkafka's mock."""

import json
import re
import tomllib
from datetime import UTC, date, datetime

import pytest

from harness import REPO, cli, refused, wait_until
from sources.topics import DEAD_LETTERS, MAPPING, numbered

DELETING = {"tombstones": "delete"}


@pytest.mark.in_turn("fmt")
def test_every_partition_lands_and_is_a_lane(stream, fmt):
    stream.kafka.create_topic("t", 3)
    stream.kafka.send("t", [{"id": 1, "day": "2026-01-02"}, {"id": 2**53 + 1}])
    stream.kafka.send("t", [{"id": 3, "day": None}], partition=2)
    stream.start()
    stream.sync()
    stream.kafka.send("t", [{"id": 4, "name": "é"}], partition=2)

    source = stream.sync()

    rows = [{"id": 1, "day": date(2026, 1, 2)}, {"id": 2**53 + 1}, {"id": 3}, {"id": 4, "name": "é"}]
    stream.assert_holds([{"day": None, "name": None} | row for row in rows])
    assert (source["name"], source["lanes"]) == ("source", {"t/0": "1", "t/2": "1"})
    assert "t/0 at 1, t/2 at 1" in cli("pipe", "status", "p", "--server", stream.server.url, cwd=REPO).stdout


@pytest.mark.long
def test_every_compression_is_read(stream):
    stream.kafka.create_topic("t")
    for n, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        stream.kafka.send("t", [{"id": n, "text": "a" * 5000}], **{"compression.type": codec})
    stream.start()
    stream.sync()
    assert stream.table().ids() == [0, 1, 2, 3]


@pytest.mark.long
def test_the_mapping_has_a_records_origin(stream):
    stream.kafka.create_topic("t", 2)
    before = datetime.now(UTC).replace(microsecond=0)
    stream.kafka.send("t", [{"id": 1, "_table": "own"}, {"id": 2, "_table": "own"}], partition=1)
    after = datetime.now(UTC)
    origin = "topic=@METADATA(topic), part=@METADATA(partition), at=@METADATA(offset)"
    stream.start(mapping=f"{MAPPING} ColumnMap({origin})", time_column="sent")

    stream.sync()

    rows = sorted(stream.table().read().to_pylist(), key=lambda row: row["id"])
    assert all(before <= row.pop("sent") <= after for row in rows)
    assert rows == [{"id": n + 1, "_table": "own", "topic": "t", "part": 1, "at": n} for n in range(2)]


@pytest.mark.long
def test_a_pattern_finds_new_topics(stream):
    for topic in "shop_a", "my_shop_a":
        stream.kafka.create_topic(topic)
        stream.kafka.send(topic, numbered([1]))
    stream.start({"topic_pattern": "shop_.*"})
    stream.sync()
    stream.kafka.create_topic("shop_b", 2)
    stream.kafka.send("shop_b", numbered([2]), partition=1)

    assert stream.sync()["lanes"] == {"shop_a/0": "0", "shop_b/1": "0"}
    assert (stream.table("shop_a").ids(), stream.table("shop_b").ids()) == ([1], [2])


@pytest.mark.long
def test_a_missing_topic_is_a_warning_until_it_comes(stream):
    stream.start({"topics": ["web.clicks"]}, mapping="kafka.`web.clicks`,lake.t", upload_policy="interval:1s")
    assert "web.clicks" in wait_until(lambda: stream.call("GetPipe")["warnings"])[0]

    stream.kafka.create_topic("web.clicks")
    stream.kafka.send("web.clicks", numbered([1]))

    wait_until(stream.table().exists, "the first commit")
    assert stream.table().ids() == [1]
    wait_until(lambda: not stream.call("GetPipe")["warnings"], "the warning to end")


@pytest.mark.long
def test_a_new_partition_is_read_from_its_start(stream):
    """The mock cannot add a partition, so the topic is made again with the same records."""
    stream.kafka.create_topic("t")
    stream.kafka.send("t", numbered([1, 2]))
    stream.start()
    stream.sync()
    stream.quiesce()
    stream.kafka.delete_topic("t")
    stream.kafka.create_topic("t", 2)
    stream.kafka.send("t", numbered([1, 2]))
    stream.kafka.send("t", numbered([3]), partition=1)

    stream.call("ResumePipe")
    stream.sync()

    assert stream.table().ids() == [1, 2, 3]


@pytest.mark.in_turn("fmt")
def test_a_tombstone_deletes_by_its_key(stream, fmt):
    stream.kafka.create_topic("t", 2)
    stream.kafka.send("t", [({"id": n}, {"name": "old"}) for n in range(4)], partition=-1)
    stream.start(DELETING, mode="merge")
    stream.sync()
    changes = [(0, None), (1, {"name": "new"}), (2, None), (2, {"name": "back"}), (4, {"name": "brief"}), (4, None)]
    stream.kafka.send("t", [({"id": n}, value) for n, value in [*changes, (9, None)]], partition=-1)

    stream.sync()

    stream.assert_holds([{"id": 1, "name": "new"}, {"id": 2, "name": "back"}, {"id": 3, "name": "old"}])


@pytest.mark.long
def test_a_plain_key_goes_into_key_column(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", [("a", {"n": 1}), ("007", {"n": 2}), ('"b"', {"n": 3}), ("a", None), ("b", {"n": 4})])
    stream.start(DELETING | {"key_column": "code"}, mode="merge")
    stream.sync()
    stream.assert_holds([{"code": "007", "n": 2}, {"code": "b", "n": 4}])


@pytest.mark.long
def test_tombstones_are_passed_over_by_default(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", [({"id": 1}, {"id": 1}), ({"id": 1}, None)])
    stream.start(mode="merge")
    assert stream.sync()["lanes"] == {"t/0": "1"}
    assert stream.table().ids() == [1]


@pytest.mark.in_turn("fmt")
def test_bad_records_become_dead_letters(stream, fmt):
    stream.kafka.create_topic("t", 2)
    stream.kafka.send("t", numbered([1]))
    stream.start(DELETING, **DEAD_LETTERS)
    stream.sync()
    bad = ["{broken", b"\xff\xfe", "[1]", '{"id": 7, "id": 8}', {"id": "x"}, ("plain", None)]
    stream.kafka.send("t", [{"id": 2}, *bad, {"id": 3}], partition=1)

    source = stream.sync()

    assert stream.table().ids() == [1, 2, 3]
    letters = stream.dead_letters()
    assert [(row["producer"], row["position"]) for row in letters] == [("t/1", n) for n in range(1, 7)]
    assert [json.loads(row["event"])["line"] for row in letters[:2]] == ["{broken", "hex:fffe"]
    assert "key_column" in letters[-1]["reason"]
    assert source["dead_letters"] == "6"


@pytest.mark.long
def test_names_that_differ_only_in_case_are_one_column(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", [{"id": 1}, {"ID": 7, "id": 8}, {"ID": 2}, ({"ID": 3}, {"id": 3})])
    stream.start(**DEAD_LETTERS)
    stream.sync()
    stream.assert_holds(numbered([1, 2, 3]))
    assert [row["position"] for row in stream.dead_letters()] == [1]


@pytest.mark.long
def test_only_a_schema_makes_an_envelope(stream):
    schema = {"type": "struct", "fields": [{"field": "day", "type": "int32", "name": "io.debezium.time.Date"}]}
    plain = [{"schema": "v1", "payload": "text"}, {"schema": "v2", "payload": None}]
    for topic, values in ("t", plain), ("u", [{"schema": schema, "payload": {"day": 1}}]):
        stream.kafka.create_topic(topic)
        stream.kafka.send(topic, values)
    stream.start({"topics": ["t", "u"]})
    stream.sync()
    stream.assert_holds(plain)
    stream.assert_holds([{"day": date(1970, 1, 2)}], "u")


def test_a_bad_record_halts_the_pipe_until_it_is_skipped(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", [{"id": 1}, "{broken", {"id": 2}, "{broken", {"id": 3}])
    stream.start()
    assert "t/0 at offset 1" in stream.halt()
    assert stream.table().ids() == [1]

    stream.call("ResumePipe", skip=True)
    assert "t/0 at offset 3" in stream.halt()
    stream.call("ResumePipe", skip=True)
    stream.sync()

    assert stream.table().ids() == [1, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize("first", [1, 2])
def test_bad_records_in_a_row_are_skipped_one_by_one(stream, first):
    """With `first` at 2, a tombstone comes before them."""
    stream.kafka.create_topic("t")
    stream.kafka.send("t", [{"id": 1}, *[("key", None)] * (first - 1), "{broken", "{broken", {"id": 2}])
    stream.start()
    for offset in first, first + 1:
        assert f"t/0 at offset {offset}" in stream.halt()
        stream.call("ResumePipe", skip=True)
    stream.sync()
    assert stream.table().ids() == [1, 2]


@pytest.mark.long
def test_a_member_of_another_kind_is_only_its_own_records_fault(stream):
    rows = [{"id": n, "place": {"x": n}} for n in range(3)]
    stream.kafka.create_topic("t")
    stream.kafka.send("t", rows[:1])
    stream.start(**DEAD_LETTERS)
    stream.sync()
    stream.kafka.send("t", [rows[1], {"id": 8, "place": 5}, {"id": [9], "place": None}, rows[2]])

    stream.sync()

    stream.assert_holds(rows)
    assert [row["position"] for row in stream.dead_letters()] == [2, 3]


@pytest.mark.long
def test_a_truncate_needs_a_topic_of_one_partition(stream):
    for topic, partitions in ("one", 1), ("two", 2):
        stream.kafka.create_topic(topic, partitions)
        stream.kafka.send(topic, [{"id": 1}, {"_op": "truncate"}, {"id": 2}])
    stream.start({"topics": ["one", "two"]}, **DEAD_LETTERS)

    stream.sync()

    assert (stream.table("one").ids(), stream.table("two").ids()) == ([2], [1, 2])
    assert [(row["producer"], row["position"]) for row in stream.dead_letters()] == [("two/0", 1)]


@pytest.mark.long
def test_the_pipe_takes_no_producer_and_shows_no_secret(stream):
    stream.kafka.create_topic("t")
    stream.start({"properties": {"sasl.password": "dummy-secret"}})
    stream.sync()

    with refused("WRONG_STATE", "takes no producer"):
        stream.server.client.producer("p", "other", None).close()
    with refused("INVALID_REQUEST", "topic"):
        stream.call("VerifyPipe")

    shown = json.dumps([stream.call("GetPipe"), stream.server.client.call("ListPipes")]) + stream.server.log()
    assert "dummy-secret" not in shown
    assert not any(b"dummy-secret" in file.read_bytes() for file in stream.server.data_dir.glob("ledger.db*"))


def check(stream, source):
    stream.configure(source)
    (stream.server.root / "checked.toml").write_text(stream.server.config)
    done = cli("check", "--config", "checked.toml", cwd=stream.server.root, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("source", "naming"),
    [
        ({"topics": ["absent"]}, "absent"),
        ({"topics": []}, "topics or a topic_pattern"),
        ({"topic_pattern": "("}, "topic_pattern"),
        ({"format": "avro"}, "schema_registry"),
        ({"column_types": {"a": "money"}}, "money"),
        ({"properties": {"isolation.level": "read_uncommitted"}}, "isolation.level"),
        ({"properties": {"sasl.pasword": "dummy-secret"}}, "sasl.pasword"),
    ],
)
def test_check_names_what_is_wrong(stream, source, naming):
    stream.kafka.create_topic("t")
    code, output = check(stream, source)
    assert code == 1 and naming in output and "dummy-secret" not in output, output


@pytest.mark.long
def test_tls_and_sasl_are_built_in(stream):
    """The mock has neither, so all that shows is a handshake that fails."""
    stream.kafka.create_topic("t")
    properties = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
    properties |= {"sasl.username": "lakerun", "sasl.password": "dummy-secret"}
    code, output = check(stream, {"properties": properties})
    assert code == 1 and re.search("SSL.handshake", output, re.IGNORECASE) and "dummy-secret" not in output, output


def test_the_example_of_the_page_runs(stream):
    example = re.search(r"```toml\n(.*?)```", (REPO / "docs/kafka.md").read_text(), re.DOTALL)[1]
    settings = tomllib.loads(example)
    (source,), (pipe,) = settings["sources"].values(), settings["pipes"].values()
    stream.kafka.create_topic("clicks", 2)
    stream.kafka.send("clicks", numbered([1]))
    source |= {"brokers": stream.kafka.brokers}

    code, output = check(stream, source)
    stream.configure(source, pipe | {"source": "k"})
    stream.server.start()
    stream.sync()

    assert code == 0 and "2 partitions" in output, output
    assert stream.table("clicks").ids() == [1]
