"""Transactions of the real ADBC driver over several tables."""

import adbc_driver_flightsql.dbapi as adbc
import pytest

from harness.rows import rows
from harness.tables import fresh_name


@pytest.fixture
def connection(server):
    with adbc.connect(server.url) as opened:
        yield opened


def execute(connection, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def write(connection, old, new):
    execute(connection, f"INSERT INTO {old.name} VALUES (2, 'a')")
    with connection.cursor() as cursor:
        cursor.adbc_ingest(new.identifier.removeprefix("db."), rows([2, 3]), catalog_name="main", db_schema_name="db")
    execute(connection, f"INSERT INTO {old.name} SELECT * FROM {new.name} WHERE id = 3")


def test_a_transaction_sees_its_own_rows_and_publishes_them_together(server, connection):
    old, new = server.table([1]), server.table()

    write(connection, old, new)

    assert execute(connection, f"SELECT id FROM {old.name} JOIN {new.name} USING (id) ORDER BY id") == [(2,), (3,)]
    assert (old.ids(), new.exists()) == ([1], False)
    connection.commit()
    assert (old.ids(), new.ids(), len(old.versions())) == ([1, 2, 3], [2, 3], 2)


@pytest.mark.parametrize("ending", ["rollback", "close", "bad value", "conflict"])
def test_a_transaction_that_does_not_commit_leaves_nothing(server, client, connection, ending):
    old, new = server.table([1]), server.table()
    write(connection, old, new)

    if ending == "bad value":
        with pytest.raises(adbc.Error, match="BAD_VALUE"):
            execute(connection, f"INSERT INTO {new.name} SELECT part, part FROM {old.name}")
        with pytest.raises(adbc.Error, match="WRONG_STATE"):
            connection.commit()
    elif ending == "conflict":
        client.write(new.name, rows([9]))
        with pytest.raises(adbc.Error, match="CONFLICT"):
            connection.commit()
    else:
        getattr(connection, ending)()

    assert old.ids() == [1]
    assert new.ids() == [9] if ending == "conflict" else not new.exists()
    assert client.call("ListRuns", table={"name": old.name}, state="open")["runs"] == []
    old.await_no_orphans()


def test_a_table_outside_the_catalog_is_refused_and_the_transaction_goes_on(server, client, connection):
    table, folder = server.table([1]), fresh_name()
    client.write(folder, rows([1]))
    execute(connection, f"INSERT INTO {table.name} VALUES (2, 'a')")

    with pytest.raises(adbc.Error, match=f"WRONG_STATE.*folder.*{folder}"):
        execute(connection, f"INSERT INTO {folder} VALUES (2, 'a')")
    connection.commit()

    assert (table.ids(), client.read(folder).num_rows) == ([1, 2], 1)
