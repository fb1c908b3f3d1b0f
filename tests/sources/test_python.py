"""A mirror of PostgreSQL, driven from the Python package."""

import pytest

import lakerun


@pytest.mark.long
def test_a_mirror_is_synced_verified_and_copied_again(new_mirror, database):
    database.sql("CREATE TABLE items (id int PRIMARY KEY, name text)", "INSERT INTO items VALUES (1, 'a'), (2, 'b')")
    mirror = new_mirror()
    mirror.server.start()
    lake = lakerun.connect(mirror.server.url)

    assert lake.create_pipe("shop", "public.%,shop.%", source="db").pipe.source == "db"
    (table,) = lake.sync_pipe("shop").producers[0].tables
    assert (table.state, table.copied_rows) == ("following", 2)
    database.assert_equals("items", mirror.read("items"))
    assert lake.verify_pipe("shop")

    lake.delete_rows("shop.items", "id = 1")
    found = lake.verify_pipe("shop", "public.items")
    assert not found
    assert [(it.name, it.source_rows, it.rows) for it in found.tables] == [("shop.items", 2, 1)]

    lake.recopy_pipe("shop", "shop.items")
    lake.sync_pipe("shop")
    database.assert_equals("items", mirror.read("items"))
    lake.delete_pipe("shop")
    assert database.slots() == []
