"""Checks that see several runs, dry runs, and the command line."""

import json

import pytest

from harness import cli, refused
from harness.rows import rows
from harness.tables import fresh_name
from joint.scene import BY_ID, commit_runs, states


@pytest.mark.in_turn("before", "mode", "after")
@pytest.mark.parametrize(
    ("before", "mode", "after"),
    [([1], "append", [1, 2]), ([1], "overwrite", [2]), (None, "error_if_exists", [2]), ([1], "ignore", [1])],
)
def test_facts_are_checked_against_the_dimension_as_it_will_be(server, client, before, mode, after):
    dimension, facts = server.table(before), server.table()
    dimension_run = client.stage(dimension.name, rows([2]), mode)
    facts_run = client.stage(facts.name, rows([1, 2, 3]))
    checked = {"run_id": facts_run, "checks": [f"id IN (SELECT id FROM {dimension.name})"]}

    with refused("CHECK_FAILED", f"{3 - len(after)} rows"):
        commit_runs(client, dimension_run, checked)
    assert states(client, dimension_run, facts_run) == ["open"] * 2
    assert not facts.exists()

    client.put(facts_run, "part-0", rows(after))
    commit_runs(client, dimension_run, checked)
    assert dimension.ids() == facts.ids() == after


def test_a_merge_is_seen_by_its_number_and_not_by_name(server, client):
    merged, facts = server.table([1]), server.table([5])
    merge = client.stage(merged.name, rows([2]), "merge", **BY_ID)
    run = client.stage(facts.name, rows([1, 2]))

    with refused("INVALID_SQL", "run_1", "current_1"):
        commit_runs(client, merge, {"run_id": run, "checks": [f"id IN (SELECT id FROM {merged.name})"]})
    with refused("CHECK_FAILED", "id = 1"):
        commit_runs(client, merge, {"run_id": run, "checks": ["id IN (SELECT id FROM run_1)"]})
    checks = ["id IN (SELECT id FROM run_1 UNION SELECT id FROM current_1)", "SELECT max(id) = 5 FROM current"]
    commit_runs(client, merge, {"run_id": run, "checks": checks})

    assert (merged.ids(), facts.ids()) == ([1, 2], [1, 2, 5])


def test_a_check_on_a_run_that_drops_its_rows_still_guards_the_others(server, client):
    ignored = client.stage(server.table([1]).name, rows([2]), "ignore")
    run = client.stage(server.table().name, rows([1]))

    with refused("CHECK_FAILED"):
        commit_runs(client, {"run_id": ignored, "checks": ["SELECT count(*) > 100 FROM run_2"]}, run)


def test_a_dry_run_tells_what_would_happen_and_changes_nothing(server, client):
    old, new = server.table([1]), server.table()
    runs = [client.stage(old.name, rows([2]), "overwrite"), client.stage(new.name, rows([2]))]
    runs.append(client.begin(server.table([1]).name, "ignore"))

    reply = commit_runs(
        client, {"run_id": runs[0], "checks": ["id IN (SELECT id FROM run_2)"]}, *runs[1:], dry_run=True
    )
    assert reply["atomic"] and [run["state"] for run in reply["runs"]] == ["open"] * 3
    with refused("CHECK_FAILED"):
        commit_runs(client, runs[0], {"run_id": runs[1], "checks": ["id > 2"]}, dry_run=True)
    client.write(old.name, rows([3]))
    with refused("CONFLICT"):
        commit_runs(client, *runs, dry_run=True)

    assert states(client, *runs) == ["open"] * 3
    assert (old.ids(), new.exists()) == ([1, 3], False)


def test_the_command_line_checks_and_commits_several_runs(server, client, tmp_path):
    def commit(*args):
        return cli("run", "commit", *args, "--server", server.url, cwd=tmp_path, check=False)

    tables = [server.table([1]), server.table()]
    runs = [client.stage(table.name, rows([2])) for table in tables]

    failed = commit(*runs, "--check", "id NOT IN (SELECT id FROM run_2)")
    assert failed.returncode != 0 and "CHECK_FAILED" in failed.stderr
    assert commit(*runs, "--dry-run").stdout.splitlines() == [f"run {run} would be committed" for run in runs]
    assert states(client, *runs) == ["open"] * 2
    reply = json.loads(commit(*runs, "--json").stdout)
    assert reply["atomic"] and [run["run_id"] for run in reply["runs"]] == runs
    assert [table.ids() for table in tables] == [[1, 2], [2]]

    folders = [client.stage(fresh_name(), rows([1])) for _ in range(2)]
    assert "UNSUPPORTED_TABLE" in commit(*folders).stderr
    assert commit(*folders, "--allow-partial").returncode == 0
    assert states(client, *folders) == ["committed"] * 2
