"""A database that has forgotten something by the time that its mirror comes back."""

import pytest

from harness import wait_until
from sources.database import Database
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
