"""`CommitRuns` in a `ledger` catalog: all the runs land, or none."""

import pytest

from harness import refused
from harness.callers import outcome
from harness.rows import rows
from harness.tables import fresh_name
from harness.tokens import tokens
from joint.scene import BY_ID, commit_runs, states
from tiers import long


def test_every_mode_lands_in_one_commit(server, client):
    partitioned = server.table()
    for number, part in [(1, "a"), (2, "b")]:
        client.write(partitioned.name, rows([number], part), partition_by=["part"])
    kept = [(1, "a"), (2, "a")]
    cases = [
        (server.table([1, 2]), "append", {}, [*kept, (2, "b")]),
        (server.table([1, 2]), "overwrite", {}, [(2, "b")]),
        (server.table([1, 2]), "overwrite", {"replace_where": "id = 2"}, [(1, "a"), (2, "b")]),
        (partitioned, "overwrite_partitions", {}, [(1, "a"), (2, "b")]),
        (server.table([1, 2]), "merge", BY_ID, [(1, "a"), (2, "b")]),
        (server.table([1, 2]), "ignore", {}, kept),
        *((server.table(), mode, {}, [(2, "b")]) for mode in ("error_if_exists", "ignore", "append", "overwrite")),
        (server.table(), "merge", BY_ID, [(2, "b")]),
    ]
    runs = [client.stage(table.name, rows([2], "b"), mode, **options) for table, mode, options, _ in cases]

    reply = commit_runs(client, *runs)

    assert reply["atomic"]
    assert [(run["run_id"], run["state"]) for run in reply["runs"]] == [(run, "committed") for run in runs]
    for (table, mode, _, expected), run in zip(cases, reply["runs"], strict=True):
        assert table.rows() == expected, mode
        assert run["skipped"] == (expected is kept)
        assert run["version"] == (None if run["skipped"] else str(table.versions()[-1]))


@pytest.mark.parametrize("beside_a_change", [True, *long(False)])
def test_runs_that_change_nothing_make_no_version(server, client, beside_a_change):
    idle = [server.table([1]) for _ in range(4)]
    sequence = {"writer": "w", "number": 1}
    client.commit(client.stage(idle[3].name, rows([])), sequence=sequence)
    before = [table.versions() for table in idle]
    changed = server.table([1])
    runs = [
        client.stage(idle[0].name, rows([])),
        client.begin(idle[1].name, "ignore"),
        client.stage(idle[2].name, rows([]), "merge", **BY_ID),
        {"run_id": client.stage(idle[3].name, rows([9])), "sequence": sequence},
    ]

    reply = commit_runs(client, *runs, client.stage(changed.name, rows([2] * beside_a_change)))

    assert [run["state"] for run in reply["runs"]] == ["committed"] * 5
    assert [run["skipped"] for run in reply["runs"]] == [False, True, False, True, False]
    assert [table.versions() for table in idle] == before
    assert changed.ids() == [1] + [2] * beside_a_change
    idle[3].await_no_orphans()


def test_a_repeat_gives_the_first_result_and_other_company_is_refused(server, client):
    tables = [server.table([1]), server.table(), server.table([1])]
    runs = [client.stage(table.name, rows([2])) for table in tables]
    first = commit_runs(client, *runs)
    stranger = client.stage(server.table().name, rows([3]))

    assert commit_runs(client, *runs) == first
    assert commit_runs(client, *reversed(runs))["runs"] == first["runs"][::-1]
    assert client.commit(runs[1])["version"] == first["runs"][1]["version"]
    for others in (runs[:2], [*runs, stranger]):
        with refused("WRONG_STATE", "not with just these runs"):
            commit_runs(client, *others)
    with refused("SELECTION_MISMATCH"):
        commit_runs(client, {"run_id": runs[0], "expected_streams": 2}, *runs[1:])

    assert states(client, stranger) == ["open"]
    assert [table.ids() for table in tables] == [[1, 2], [2], [1, 2]]


@pytest.mark.in_turn("rival")
@pytest.mark.parametrize("rival", ["appends", "alters", "creates"])
def test_a_conflict_of_one_run_aborts_all(server, client, rival):
    appended, merged, new = server.table([1]), server.table([1]), server.table()
    contested = server.table(None if rival == "creates" else [1])
    runs = [
        client.stage(appended.name, rows([2])),
        client.stage(merged.name, rows([1, 2], "b"), "merge", **BY_ID),
        client.stage(new.name, rows([2])),
        client.stage(contested.name, rows([2]), "error_if_exists" if rival == "creates" else "overwrite"),
    ]
    if rival == "alters":
        client.sql(f"ALTER TABLE {contested.name} ADD COLUMN extra int")
    else:
        client.write(contested.name, rows([7]))

    with refused("CONFLICT"):
        commit_runs(client, *runs)

    assert states(client, *runs) == ["aborted"] * 4
    assert (appended.rows(), merged.rows(), new.exists()) == ([(1, "a")], [(1, "a")], False)
    for table in (appended, merged, new):
        table.await_no_orphans()
    assert contested.ids() == {"appends": [1, 7], "alters": [1], "creates": [7]}[rival]


def test_a_bad_merge_reopens_all_and_can_be_mended(server, client):
    appended, good, bad = (server.table([1]) for _ in range(3))
    runs = [
        client.stage(appended.name, rows([2])),
        client.stage(good.name, rows([1], "b"), "merge", **BY_ID),
        client.stage(bad.name, rows([2]), "merge", **BY_ID),
    ]
    client.put(runs[2], "again", rows([2]))

    with refused("DUPLICATE_KEY"):
        commit_runs(client, *runs)

    assert states(client, *runs) == ["open"] * 3
    assert [table.rows() for table in (appended, good, bad)] == [[(1, "a")]] * 3
    client.put(runs[2], "again", rows([]))
    client.put(runs[0], "more", rows([3]))
    commit_runs(client, *runs)
    assert (appended.ids(), good.rows(), bad.ids()) == ([1, 2, 3], [(1, "b")], [1, 2])


def test_a_run_that_cannot_be_frozen_leaves_the_others_open(server, client):
    first, second = (client.stage(server.table().name, rows([1])) for _ in range(2))

    with refused("INCOMPLETE_RUN"):
        commit_runs(client, first, {"run_id": second, "expected_streams": 2})
    client.abort(second)
    with refused("WRONG_STATE", second):
        commit_runs(client, first, second)

    assert states(client, first) == ["open"]
    assert client.commit(first)["rows"] == "1"


def test_aborting_one_frozen_run_aborts_all(serve, disk, background):
    server = serve(env=disk.env)
    client = server.client
    appended, merged = server.table([1]), server.table([1, 2])
    runs = [client.stage(appended.name, rows([2])), client.stage(merged.name, rows([1], "b"), "merge", **BY_ID)]

    with disk.fault("hold-data"):
        commit = background.submit(outcome, commit_runs, client, *runs)
        disk.await_hit("hold-data")
        client.abort(runs[0])
        assert states(client, *runs) == ["aborted"] * 2

    assert commit.result(60) != "OK"
    assert (appended.ids(), merged.rows()) == ([1], [(1, "a"), (2, "a")])
    appended.await_no_orphans()
    merged.await_no_orphans()


def test_bad_lists_are_refused(server, client):
    table = server.table([1])
    first, second = (client.stage(table.name, rows([2])) for _ in range(2))

    with refused("INVALID_REQUEST", "runs"):
        commit_runs(client)
    for pair in ([first, second], [first, first]):
        with refused("INVALID_REQUEST", table.identifier):
            commit_runs(client, *pair)
    with refused("RUN_NOT_FOUND"):
        commit_runs(client, first, "no-such-run")
    with refused("LIMIT_EXCEEDED", 1000):
        commit_runs(client, *[first] * 1001)

    assert states(client, first, second) == ["open"] * 2


@pytest.mark.parametrize("odd_one_first", [False, True])
@pytest.mark.parametrize(
    ("catalog", "fmt", "why"), [("", "delta", "Delta"), ("", "iceberg", "folder"), ("other.", "iceberg", "catalog")]
)
def test_tables_that_cannot_commit_at_once_are_refused_by_name(server, client, catalog, fmt, why, odd_one_first):
    name = fresh_name()
    runs = [
        client.stage(server.table().name, rows([1])),
        client.stage({"name": catalog + name, "format": fmt}, rows([1])),
    ]
    # Of two catalogs, neither is the odd one.
    naming = [why] if catalog else [why, name.removeprefix("db.")]

    with refused("UNSUPPORTED_TABLE", "allow_partial", *naming):
        commit_runs(client, *(runs[::-1] if odd_one_first else runs))

    assert states(client, *runs) == ["open"] * 2


def test_it_takes_a_grant_on_every_table(serve, tmp_path):
    principals = {
        "root": {"admin": ["*"]},
        "half": {"commit": ["main.db.a"], "read": ["*"]},
        "blind": {"commit": ["main.db.*"], "read": ["main.db.a"]},
    }
    server = serve(tokens(tmp_path, principals))
    root = server.caller("root")
    runs = [root.stage(f"main.db.{name}", rows([1])) for name in "ab"]

    for dry_run in (False, True):
        with refused("NOT_PERMITTED"):
            commit_runs(server.caller("half"), *runs, dry_run=dry_run)
    for view in ("run_2", "main.db.b"):
        with refused("NOT_PERMITTED"):
            commit_runs(
                server.caller("blind"), {"run_id": runs[0], "checks": [f"id IN (SELECT id FROM {view})"]}, runs[1]
            )
    assert states(root, *runs) == ["open"] * 2

    commit_runs(server.caller("blind"), *runs)
    assert states(root, *runs) == ["committed"] * 2
