"""Transactions and `commit_runs` in the Python package."""

import shutil

import pytest

import lakerun
from harness import readers
from harness.rows import rows
from harness.tables import fresh_name
from lakerun import errors


@pytest.fixture
def lake(server):
    return lakerun.connect(server.url)


def last_states(lake, *tables):
    return [next(lake.runs(table.name)).state for table in tables]


def test_a_clean_exit_commits_writes_merges_and_runs(server, lake):
    tables = appended, merged, streamed = server.table([1]), server.table([1]), server.table()

    with lake.transaction(checks="SELECT count(*) = 2 FROM run_3") as tx:
        tx.write(appended.name, rows([2]), "append")
        tx.merge(merged.name, rows([1], "b"), "id", checks=[f"id IN (SELECT id FROM {appended.name})"])
        with tx.run(streamed.name) as run:
            run.add(run.stream(f"part-{number}").write(rows([number])) for number in range(2))
        tx.write(appended.name, rows([3]), "append")
        assert (appended.ids(), streamed.exists()) == ([1], False)

    assert tx.result.atomic and run.result == tx.result.runs[2]
    assert [run.version for run in tx.result.runs] == [table.versions()[-1] for table in tables]
    assert (appended.ids(), merged.rows(), streamed.ids()) == ([1, 2, 3], [(1, "b")], [0, 1])


def broken_source():
    yield rows([2])
    raise OSError("the source broke")


def raises(tx, name):
    tx.write(name, rows([2]), "append")
    raise KeyboardInterrupt


def fails_a_check(tx, name):
    tx.write(name, rows([2]), "append", checks=["id > 2"])


def hides_a_failed_write(tx, name):
    tx.write(name, rows([2]), "append")
    with pytest.raises(OSError, match="the source broke"):
        tx.write(name, broken_source(), "append")


def merges_a_key_twice(tx, name):
    run = tx.run(name, "merge", merge={"keys": ["id"]})
    for _ in range(2):
        run.write(rows([2]))


def overwrites_after_an_append(tx, name):
    tx.write(name, rows([2]), "append")
    tx.write(name, rows([3]), "overwrite")


def commits_one_run(tx, name):
    tx.run(name, "append").commit()


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (raises, KeyboardInterrupt),
        (fails_a_check, errors.CheckFailed),
        (hides_a_failed_write, errors.IncompleteRun),
        (merges_a_key_twice, errors.DuplicateKey),
        (overwrites_after_an_append, ValueError),
        (commits_one_run, RuntimeError),
    ],
)
def test_a_failure_aborts_every_run(server, lake, body, error):
    new, old = server.table(), server.table([1])

    with pytest.raises(error), lake.transaction() as tx:
        tx.write(new.name, rows([2]))
        body(tx, old.name)

    assert tx.result is None and last_states(lake, new, old) == ["aborted"] * 2
    assert (new.exists(), old.ids()) == (False, [1])


def test_a_dry_run_checks_and_leaves_nothing(server, lake):
    tables = [server.table(), server.table()]

    with lake.transaction(dry_run=True, checks=["id IN (SELECT id FROM run_2)"]) as tx:
        for table in tables:
            tx.write(table.name, rows([1, 2]))

    assert [run.rows for run in tx.result.runs] == [2, 2]
    assert last_states(lake, *tables) == ["aborted"] * 2
    assert not any(table.exists() for table in tables)


def test_an_empty_transaction_commits_and_an_ended_one_takes_no_write(server, lake):
    with lake.transaction() as tx:
        pass

    assert tx.result.runs == []
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        tx.write(server.table().name, rows([1]))


def test_with_idempotency_keys_a_repeat_writes_nothing(server, lake):
    tables = [server.table([1]), server.table()]
    replayed = []

    for _ in range(2):
        with lake.transaction() as tx:
            for table in tables:
                tx.write(table.name, rows([2]), "append", idempotency_key=table.name)
        replayed.append([run.replayed for run in tx.result.runs])

    assert replayed == [[False, False], [True, True]]
    assert [table.ids() for table in tables] == [[1, 2], [2]]


def test_commit_runs_takes_runs_and_ids_and_leaves_them_open_on_a_refusal(server, lake):
    tables = [server.table(), server.table()]
    first, second = (lake.run(table.name) for table in tables)
    for run in (first, second):
        run.write(rows([1]))

    with pytest.raises(errors.IncompleteRun):
        lake.commit_runs([first, lake.attach(second.run_id).expect(2)])
    with pytest.raises(errors.CheckFailed):
        lake.commit_runs([first, second], checks=["id > 1"])
    assert [run.state for run in lake.commit_runs([first, second], dry_run=True).runs] == ["open"] * 2
    result = lake.commit_runs([first, second.run_id])

    assert first.result == result.runs[0]
    assert [table.ids() for table in tables] == [[1], [1]]


def test_a_partial_commit_says_what_has_landed_and_keeps_the_rest(serve, disk):
    server = serve(env=disk.env)
    lake = lakerun.connect(server.url)
    table, folder = server.table(), fresh_name()

    def write(**options):
        with lake.transaction(**options) as tx:
            tx.write(folder, rows([1]), format="delta")
            tx.write(table.name, rows([1]))

    with pytest.raises(errors.UnsupportedTable, match="allow_partial"):
        write()
    with disk.fault("fail-publish"), pytest.raises(errors.PartialCommit) as raised:
        write(allow_partial=True)

    error = raised.value
    (landed,), (kept,) = error.landed, error.not_landed
    assert f"only {table.name} landed; run {kept.run_id} on {folder} is committing" in str(error)
    assert not lake.commit_runs([kept.run_id, landed.run_id], allow_partial=True).atomic
    assert (table.ids(), readers.read_delta(server.warehouse / folder.replace(".", "/")).num_rows) == ([1], 1)


def test_register_tables_finds_them_after_the_ledger_is_lost(serve):
    server = serve()
    tables = [server.table(), server.table()]
    lake = lakerun.connect(server.url)
    with lake.transaction() as tx:
        for table in tables:
            tx.write(table.name, rows([1]))
    server.stop()
    shutil.rmtree(server.data_dir)
    server.start()

    listed = lake.register_tables("main", dry_run=True)
    assert sorted(listed) == sorted(table.name for table in tables)
    assert not tables[0].exists()
    assert sorted(lake.register_tables("main")) == sorted(listed)
    assert [table.ids() for table in tables] == [[1], [1]]
    assert lake.register_tables("main") == []
