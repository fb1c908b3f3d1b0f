"""Each record lands once, or the pipe halts and says which are gone. The broker is librdkafka's mock."""

import signal

import pytest

from harness import wait_until
from harness.replica import Replica
from sources.topics import DEAD_LETTERS, numbered


def started_with(stream, ids, **pipe):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", numbered(ids))
    stream.start(**pipe)
    stream.sync()


def send_and_await_a_commit(stream, ids):
    """Each partition of `t` and `u` gets a third of the rows, and a bad record."""
    before = len(stream.table().versions())
    for partition in range(3):
        for topic in "t", "u":
            stream.kafka.send(topic, [*numbered(ids[partition::3]), "{broken"], partition)
    wait_until(lambda: len(stream.table().versions()) > before, "a commit", every=0.01)


@pytest.mark.long
def test_each_record_lands_once_through_crashes(stream, fmt):
    for topic in "t", "u":
        stream.kafka.create_topic(topic, 3)
    stream.start({"topics": ["t", "u"]}, upload_policy="eventcount:35", **DEAD_LETTERS)

    for ids in range(150), range(150, 300):
        send_and_await_a_commit(stream, ids)
        stream.server.restart()
    stream.sync()

    assert stream.table("t").ids() == stream.table("u").ids() == list(range(300))
    assert [row["position"] for row in stream.dead_letters()] == [50, 101] * 6


@pytest.mark.long
def test_a_paused_replica_adds_nothing_once_it_is_replaced(stream, postgres, tmp_path):
    stream.kafka.create_topic("t", 2)
    stream.kafka.send("t", numbered(range(100)))
    ledger = postgres.url(postgres.create_database())
    settings = stream.configure(pipe={"upload_policy": "eventcount:30"}, ledger=ledger)
    stream.server.start()
    stream.sync()
    stream.kafka.send("t", numbered(range(100, 110)), partition=1)
    wait_until(lambda: stream.call("GetPipe")["producers"][0]["tables"][0]["waiting_events"] == "10")
    stream.server.signal(signal.SIGSTOP)

    with Replica(tmp_path / "second", settings) as second:
        second.client.call("SyncPipe", name="p")
        stream.server.signal(signal.SIGCONT)
        stream.kafka.send("t", numbered(range(110, 150)))
        wait_until(lambda: "no longer read" in stream.server.log(), "the first replica to give up")
        stream.sync()

    assert stream.table().ids() == list(range(150))


@pytest.mark.in_turn("fmt")
def test_the_tables_offsets_outlive_the_ledger(stream, fmt):
    stream.kafka.create_topic("t", 2)
    stream.kafka.send("t", [*numbered([1, 2]), "{broken"])
    stream.kafka.send("t", numbered([3]), partition=1)
    stream.start(**DEAD_LETTERS)
    stream.sync()
    stream.lose_ledger()
    stream.kafka.send("t", numbered([4]), partition=1)

    stream.server.start()
    stream.sync()

    assert stream.table().ids() == [1, 2, 3, 4]
    assert len(stream.dead_letters()) == 1


@pytest.mark.long
def test_a_merge_does_not_go_back_without_the_ledger(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", [({"id": 1}, {"n": 1}), ({"id": 2}, {"n": 1}), ({"id": 1}, {"n": 2}), ({"id": 2}, None)])
    stream.start({"tombstones": "delete"}, mode="merge", upload_policy="eventcount:1")
    stream.sync()
    stream.lose_ledger()
    versions = stream.table().versions()

    stream.server.start()

    assert stream.sync()["replayed_events"] == "4"
    assert stream.table().versions() == versions
    stream.assert_holds([{"id": 1, "n": 2}])


@pytest.mark.long
def test_the_groups_offsets_only_inform(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", numbered(range(5)))
    stream.kafka.set_group_offset("lakerun-p", "t", 3)
    stream.start()
    stream.sync()

    assert stream.table().ids() == list(range(5))
    wait_until(lambda: stream.kafka.group_offset("lakerun-p", "t") == 5, "the group's offset")


@pytest.mark.long
def test_it_goes_on_after_the_broker_was_down(stream):
    started_with(stream, [1])
    stream.kafka.stop()
    wait_until(lambda: "Kafka failed" in stream.call("GetPipe")["producers"][0]["error"], "the status to tell")
    stream.kafka.start()
    stream.kafka.send("t", numbered([2]))
    wait_until(lambda: not stream.call("GetPipe")["producers"][0]["error"], "the error to end")

    stream.sync()

    assert stream.table().ids() == [1, 2]


@pytest.mark.long
def test_a_new_pipe_starts_at_the_first_offset_that_is_left(stream):
    stream.kafka.create_topic("t")
    stream.kafka.send("t", numbered(range(3)))
    stream.kafka.send("t", numbered(range(3, 5)))
    stream.kafka.expire("t", before=3)
    stream.start()
    stream.sync()
    assert stream.table().ids() == [3, 4]


def lose_the_offsets_2_to_4(stream):
    stream.kafka.send("t", numbered([2, 3, 4]))
    stream.kafka.send("t", numbered([5]))
    stream.kafka.expire("t", before=5)


def assert_halts_at_the_gap_until_it_is_skipped(stream):
    assert "retention has removed the offsets 2 to 4 of t/0" in stream.halt()
    stream.call("ResumePipe")
    assert "2 to 4" in stream.halt()
    assert stream.table().ids() == [0, 1]

    stream.call("ResumePipe", skip=True)
    stream.sync()

    assert stream.table().ids() == [0, 1, 5]


def test_retention_halts_the_pipe_until_the_gap_is_skipped(stream):
    started_with(stream, [0, 1])
    stream.quiesce()
    lose_the_offsets_2_to_4(stream)
    stream.call("ResumePipe")
    assert_halts_at_the_gap_until_it_is_skipped(stream)


@pytest.mark.in_turn("first")
@pytest.mark.parametrize("first", [0, 1])
def test_a_gap_is_found_in_a_partition_that_was_empty_when_first_seen(stream, first):
    stream.kafka.create_topic("t", 2)
    stream.kafka.send("t", numbered([0]))
    if first:
        stream.kafka.send("t", numbered([9]), partition=1)
        stream.kafka.expire("t", before=first, partition=1)
    stream.start()
    stream.sync()
    stream.quiesce()
    stream.kafka.send("t", numbered([1, 2, 3]), partition=1)
    stream.kafka.send("t", numbered([4]), partition=1)
    stream.kafka.expire("t", before=first + 3, partition=1)

    stream.call("ResumePipe")

    assert f"{first} to {first + 2} of t/1" in stream.halt()
    stream.call("ResumePipe", skip=True)
    stream.sync()
    assert stream.table().ids() == [0, 4]


@pytest.mark.long
def test_a_gap_is_found_without_the_ledger(stream):
    started_with(stream, [0, 1])
    stream.lose_ledger()
    lose_the_offsets_2_to_4(stream)
    stream.server.start()
    assert_halts_at_the_gap_until_it_is_skipped(stream)


@pytest.mark.long
@pytest.mark.parametrize("has_ledger", [True, False])
def test_each_partitions_gap_is_named_and_skipped(stream, has_ledger):
    stream.kafka.create_topic("t", 2)
    for partition in range(2):
        stream.kafka.send("t", numbered([partition]), partition)
    stream.start()
    stream.sync()
    (stream.server.stop if has_ledger else stream.lose_ledger)()
    for partition in range(2):
        for first in 10, 20:
            stream.kafka.send("t", numbered([first + partition]), partition)
        stream.kafka.expire("t", before=2, partition=partition)
    stream.server.start()

    halts = ""
    for _ in range(2):
        halts += stream.halt()
        stream.call("ResumePipe", skip=True)
    stream.sync()

    assert "1 to 1 of t/0" in halts and "1 to 1 of t/1" in halts
    assert stream.table().ids() == [0, 1, 20, 21]


@pytest.mark.long
@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_topic_that_was_made_anew_halts_the_pipe(stream, has_ledger):
    started_with(stream, range(5))
    if has_ledger:
        stream.server.stop()
    else:
        stream.lose_ledger()
    stream.kafka.delete_topic("t")
    stream.kafka.create_topic("t")
    stream.kafka.send("t", numbered([10, 11]))

    stream.server.start()

    assert "made anew" in wait_until(lambda: stream.call("GetPipe")["error"], "the pipe to halt", 30)
    assert stream.table().ids() == list(range(5))
