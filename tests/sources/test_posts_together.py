"""Posts that meet: in one run, under one key, on two replicas, and across a crash."""

import contextlib
import http.client
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from harness import cli, readers, wait_until
from harness.replica import HTTP, Replica
from sources.posting import ARROW, PostedTable
from tiers import long


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with Replica(tmp_path_factory.mktemp("posts"), HTTP) as server:
        yield server
        assert "panicked" not in server.log()


def at_once(work, items) -> list:
    with ThreadPoolExecutor(50) as pool:
        return list(pool.map(work, items))


def keyed(key: object) -> dict[str, str]:
    return {"idempotency-key": str(key)}


@pytest.mark.in_turn("fmt")
@pytest.mark.parametrize("count", [100, *long(1000)])
def test_many_posts_make_few_files(replica, fmt, count):
    table = PostedTable(replica, fmt)

    replies = at_once(lambda n: table.post([{"id": n}]), range(count))

    table.assert_holds(range(count))
    run_ids = {reply["run_id"] for reply in replies}
    assert len(table.files_of(run_ids)) == len(run_ids) <= count / 3


@pytest.mark.in_turn("fmt")
def test_a_bad_row_fails_only_its_own_post(replica, fmt):
    table = PostedTable(replica, fmt)
    table.post([{"id": 0}])
    if fmt == "delta":
        statement = f"ALTER TABLE {table.name} ADD CONSTRAINT natural_id CHECK (id >= 0)"
        cli("sql", statement, "--server", replica.url, cwd=replica.root)
    bad = [{"id": "x"}, {"id": 1, "more": 1}, {"id": -1 if fmt == "delta" else 0.5}]
    bodies = [[{"id": n}] if n % 2 else [{"id": n}, bad[n % 3]] for n in range(1, 31)]

    replies = at_once(table.send, bodies)

    assert [reply.status for reply in replies] == [200, 400] * 15
    assert all("line 2" in reply.json()["message"] for reply in replies[1::2])
    table.assert_holds([0, *range(1, 31, 2)])


@pytest.mark.in_turn("fmt")
def test_a_key_lands_once(replica, fmt):
    table = PostedTable(replica, fmt)
    table.post([{"id": 0}])

    replies = at_once(lambda n: table.post([{"id": n}], headers=keyed(n)), [1, 2, 3] * 8)

    table.assert_holds(range(4))
    for same in replies[0::3], replies[1::3], replies[2::3]:
        assert [reply["replayed"] for reply in same].count(False) == 1
        assert len({(reply["rows"], reply["run_id"], reply["version"]) for reply in same}) == 1


def test_a_key_belongs_to_one_body_in_one_table(replica):
    table, other = PostedTable(replica), PostedTable(replica)
    table.post([{"id": 1}], headers=keyed("k"))

    assert "another body" in table.refusal(400, [{"id": 2}], headers=keyed("k"))["message"]
    assert not other.post([{"id": 2}], headers=keyed("k"))["replayed"]

    assert (table.ids(), other.ids()) == ([1], [2])


def test_a_key_is_free_if_its_rows_are_not_in_the_table(replica):
    table = PostedTable(replica)
    table.post([{"id": 1}])
    table.refusal(400, [{"id": "x"}], headers=keyed("k"))
    table.post([{"id": 2}], headers=keyed("k"))
    assert table.ids() == [1, 2]

    cli("sql", f"DROP TABLE {table.name}", "--server", replica.url, cwd=replica.root)

    assert not table.post([{"id": 2}], headers=keyed("k"))["replayed"]
    assert table.ids() == [2]


@pytest.mark.long
def test_keys_land_once_through_two_replicas(tmp_path, postgres, fmt):
    settings = HTTP | {"ledger": postgres.url(postgres.create_database()), "warehouse": tmp_path / "warehouse"}
    with Replica(tmp_path / "a", settings) as first, Replica(tmp_path / "b", settings) as second:
        tables = [PostedTable(server, fmt, "db.t", settings["warehouse"]) for server in (first, second)]

        replies = at_once(lambda n: tables[n % 2].post([{"id": n // 2}], headers=keyed(n // 2)), range(60))

        assert [reply["replayed"] for reply in replies].count(False) == 30
        assert tables[0].ids() == list(range(30))


@pytest.mark.long
def test_keys_land_once_through_a_crash(tmp_path, fmt):
    with Replica(tmp_path, HTTP) as server:
        table = PostedTable(server, fmt)
        answered = []

        def post(n):
            with contextlib.suppress(OSError, http.client.HTTPException):
                table.post([{"id": n}], headers=keyed(n))
                answered.append(n)

        with ThreadPoolExecutor(10) as pool:
            posts = pool.map(post, range(100))
            wait_until(lambda: len(answered) >= 20, every=0.01)
            server.kill()
            list(posts)
        assert set(answered) <= set(table.ids())
        server.start()

        replies = at_once(lambda n: table.post([{"id": n}], headers=keyed(n)), range(100))

        assert all(replies[n]["replayed"] for n in answered)
        assert table.ids() == list(range(100))


@pytest.mark.parametrize("values", [pa.string(), pa.string_view()], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
def test_dictionaries_that_together_outgrow_their_keys_land(replica, values, is_nested):
    table = PostedTable(replica)
    table.post([{"id": -1}])

    def batch(first):
        ids = range(first, first + 100)
        names = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), pa.array(map(str, ids), values))
        return pa.record_batch({"id": ids, "name": pa.ListArray.from_arrays(range(101), names) if is_nested else names})

    def send(first):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch(0).schema) as stream:
            stream.write(batch(first))
            stream.write(batch(first + 100))
        return table.send(sink.getvalue().to_pybytes(), ARROW, schema_evolution="true")

    replies = at_once(send, range(0, 800, 200))

    assert [reply.status for reply in replies] == [200] * 4, [reply.body for reply in replies]
    expected = [{"id": n, "name": [str(n)] if is_nested else str(n)} for n in range(800)]
    readers.assert_same_rows(readers.read_iceberg(table.location), [{"id": -1, "name": None}, *expected])
