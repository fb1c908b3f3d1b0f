"""What a mirror finds when it is taken up again: a database that has forgotten something, or a paused replica."""

import signal

import pytest

from harness import wait_until
from harness.database import Database
from harness.replica import Replica
from testbed.postgres import Postgres

pytestmark = pytest.mark.long


@pytest.fixture
def own():
    with Postgres(logical=True) as server:
        yield Database(server)


def test_a_crash_does_not_hide_a_delete_in_a_table_with_no_key(own, new_mirror):
    own.sql("CREATE TABLE log (n int); INSERT INTO log VALUES (1), (2)")
    mirror = new_mirror(of=own).start()
    mirror.sync()
    mirror.server.stop()

    own.sql("DELETE FROM log WHERE n = 1")
    # The crash resets the database's count of deleted rows.
    own.postgres.restart()
    mirror.server.start()

    mirror.assert_equal()


def test_a_database_that_is_put_back_halts_the_pipe_until_it_is_copied_again(own, new_mirror):
    own.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (0)")
    mirror = new_mirror(of=own).start()
    mirror.sync()
    with own.postgres.undone():
        own.sql("INSERT INTO items SELECT generate_series(1, 10000)")
        mirror.assert_equal()
        mirror.server.stop()

    own.sql("INSERT INTO items VALUES (-1)")
    mirror.server.start()

    wait_until(lambda: mirror.call("GetPipe")["state"] == "halted", "the pipe to halt", timeout=30, every=0.25)
    assert "lakerun pipe recopy" in mirror.call("GetPipe")["error"]
    mirror.call("RecopyPipe")
    mirror.assert_equal()


def test_a_successor_ends_the_snapshot_that_a_paused_replica_holds(postgres, database, new_mirror, tmp_path):
    def temporary_slots():
        return set(database.sql("SELECT slot_name FROM pg_replication_slots WHERE temporary"))

    database.sql("CREATE TABLE items (id int PRIMARY KEY)")
    mirror = new_mirror(settings={"ledger": postgres.url(postgres.create_database())}).start()
    mirror.sync()
    with database.session() as writing:
        # The copy's snapshot waits for this transaction.
        writing.execute("BEGIN; INSERT INTO items VALUES (1)")
        mirror.call("RecopyPipe")
        held = wait_until(temporary_slots, "the copy to begin")
        mirror.server.signal(signal.SIGSTOP)
        writing.execute("COMMIT")

    with Replica(tmp_path / "second", mirror.settings | {"warehouse": mirror.server.warehouse}):
        wait_until(lambda: held.isdisjoint(temporary_slots()), "the paused replica's slot to go", 90, every=0.25)
        mirror.server.signal(signal.SIGCONT)
        mirror.assert_equal()
