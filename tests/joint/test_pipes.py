"""A pipe with `commit_together`."""

import pyarrow as pa
import pytest

import lakerun
from harness import refused, wait_until
from harness.pipes import Pipe, events
from joint.scene import Table

IN_CATALOG = "src.%,main.NS.% KeyColumns(id)"


def pair(position, number):
    return [events(position + at, {"id": [number]}, f"src.{name}") for at, name in enumerate("ab")]


def test_its_tables_land_together_and_a_replay_adds_nothing(server):
    pipe = Pipe(server, IN_CATALOG, commit_together=True)

    assert pipe.feed(*pair(1, 10)) == 2
    assert pipe.feed(*pair(1, 10), *pair(3, 11), events(5, {"id": [12]}, "src.a")) == 5
    assert pipe.feed(events(6, {"id": [13]}, "src.b")) == 6

    assert [Table(server, f"{pipe.name}.{name}").ids() for name in "ab"] == [[10, 11, 12], [10, 11, 13]]


@pytest.mark.parametrize("together", [True, False])
def test_a_table_that_cannot_commit_holds_back_the_other(server, client, together):
    pipe = Pipe(server, IN_CATALOG, commit_together=together, upload_policy="interval:3600s")
    contested, other = (Table(server, f"{pipe.name}.{name}") for name in "ab")
    producer = pipe.connect().send(*pair(1, 10))
    wait_until(lambda: client.call("ListRuns", table={"name": contested.name}, state="open")["runs"], "the pipe's run")
    client.write(contested.name, pa.table({"id": ["text"]}))

    with refused("UNAVAILABLE", "CONFLICT", contested.name):
        producer.close()

    assert other.exists() != together


def test_folders_are_refused_with_nothing_written(server):
    pipe = Pipe(server, commit_together=True)

    with refused(["UNSUPPORTED_TABLE", "PIPE_HALTED"], "folder"):
        pipe.feed(*pair(1, 10))

    assert not list((server.warehouse / pipe.name).rglob("*.metadata.json"))


def test_python_sets_keeps_and_clears_the_option(server):
    lake = lakerun.connect(server.url)

    assert lake.create_pipe("together", "src.%,main.db.%", commit_together=True)
    lake.update_pipe("together", mapping="src.%,main.web.%")
    assert lake.pipe_status("together")["pipe"]["commit_together"]
    lake.update_pipe("together", commit_together=False)
    assert not lake.pipe_status("together")["pipe"]["commit_together"]
