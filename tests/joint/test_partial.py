"""`allow_partial`: tables that land one by one, after all have passed their checks."""

import pytest

from harness import FORMATS, readers, refused
from harness.callers import outcome
from harness.rows import rows
from harness.runs import await_state
from harness.tables import fresh_name
from joint.scene import BY_ID, commit_runs, states


class Folder:
    """A table of the server's warehouse, which has the row 1."""

    def __init__(self, server, fmt):
        self.fmt = fmt
        self.name = fresh_name()
        self.path = server.warehouse / self.name.replace(".", "/")
        server.client.write({"name": self.name, "format": fmt}, rows([1]))

    def ids(self):
        return sorted(readers.read(self.fmt, self.path)["id"].to_pylist())


def test_delta_folders_and_a_catalog_land_once_all_pass(server, client):
    tables = [*(Folder(server, fmt) for fmt in FORMATS), server.table([1])]
    runs = [client.stage(table.name, rows([2])) for table in tables[1:]]
    merge = client.stage(tables[0].name, rows([2]), "merge", **BY_ID)
    client.put(merge, "again", rows([2]))

    with refused("CHECK_FAILED"):
        commit_runs(client, *runs, {"run_id": merge, "checks": ["id > 2"]}, allow_partial=True)
    with refused("DUPLICATE_KEY"):
        commit_runs(client, *runs, merge, allow_partial=True)
    assert states(client, *runs, merge) == ["open"] * 3
    client.put(merge, "again", rows([]))
    reply = commit_runs(client, *runs, merge, allow_partial=True)

    assert not reply["atomic"]
    assert commit_runs(client, *runs, merge, allow_partial=True) == reply
    assert [table.ids() for table in tables] == [[1, 2]] * 3


def test_a_conflict_that_shows_beforehand_aborts_all(server, client):
    tables = [Folder(server, fmt) for fmt in FORMATS]
    runs = [client.stage(table.name, rows([2]), "overwrite") for table in tables]
    client.write(tables[1].name, rows([3]))

    with refused("CONFLICT"):
        commit_runs(client, *runs, allow_partial=True)

    assert states(client, *runs) == ["aborted"] * 2
    assert [table.ids() for table in tables] == [[1], [1, 3]]


@pytest.mark.long
def test_the_reply_says_what_has_landed_and_a_repeat_lands_the_rest(serve, disk):
    server = serve(env=disk.env)
    tables = [Folder(server, "delta"), server.table([1])]
    runs = [server.client.stage(table.name, rows([2])) for table in tables]

    with disk.fault("fail-publish"):
        reply = commit_runs(server.client, *runs, allow_partial=True)
        assert [(run["state"], bool(run["error"])) for run in reply["runs"]] == [
            ("committing", True),
            ("committed", False),
        ]
        assert [table.ids() for table in tables] == [[1], [1, 2]]
    commit_runs(server.client, *runs, allow_partial=True)

    assert [table.ids() for table in tables] == [[1, 2]] * 2


@pytest.mark.long
@pytest.mark.parametrize("fault", ["kill-after-publish", "kill-before-publish"])
def test_the_rest_is_rolled_forward_after_a_crash(serve, ledger, disk, fault):
    server = serve(ledger, env=disk.env)
    tables = [*(Folder(server, fmt) for fmt in FORMATS * 2), server.table([1])]
    runs = [server.client.stage(table.name, rows([2])) for table in tables[1:]]
    runs.append(server.client.stage(tables[0].name, rows([1, 2]), "merge", **BY_ID))

    with disk.fault(fault):
        assert outcome(commit_runs, server.client, *runs, allow_partial=True) == "NO_ANSWER"
    server.restart()

    for run in runs:
        await_state(server.client, run, "committed")
    assert [table.ids() for table in tables] == [[1, 2]] * 5
