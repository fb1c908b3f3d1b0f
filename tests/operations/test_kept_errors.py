"""What an operator who comes later can still learn: why a commit was refused, and which errors are past."""

import pyarrow as pa
import pytest

from harness import refused
from harness.pipes import Pipe, events
from harness.runs import await_state
from harness.tables import fresh

ROWS = pa.table({"id": [1, -2], "name": ["public", "confidential"]})
PAST = "before the last resume: "


@pytest.mark.parametrize(
    ("options", "reason", "naming"),
    [
        ({"checks": ["id > 0", "id < 9"]}, "CHECK_FAILED", '"id > 0"'),
        ({"expected_streams": 2}, "INCOMPLETE_RUN", "expected_streams is 2"),
    ],
)
def test_a_refusal_outlasts_the_lease_and_holds_no_rows(client, options, reason, naming):
    run = client.stage(f"db.{fresh()}", ROWS)
    with refused(reason):
        client.commit(run, **options)

    kept = client.get(run)["error"]
    client.call("RenewRun", run_id=run, lease_seconds=1)

    assert kept.startswith(reason) and naming in kept
    assert "confidential" not in kept and "id < 9" not in kept
    assert await_state(client, run, "aborted")["error"] == f"its lease expired; its last commit was refused: {kept}"


def test_a_commit_clears_the_refusal(client):
    run = client.stage(f"db.{fresh()}", ROWS)
    with refused("INCOMPLETE_RUN"):
        client.commit(run, expected_streams=2)
    client.put(run, "late", ROWS)
    assert "INCOMPLETE_RUN" in client.get(run)["error"]

    assert client.commit(run, expected_streams=2)["error"] == ""


@pytest.mark.parametrize(
    ("options", "reason"), [({"checks": ["id > 0"]}, "CHECK_FAILED"), ({"expected_streams": 2}, "INCOMPLETE_RUN")]
)
def test_runs_that_commit_together_all_keep_the_refusal_but_not_of_a_dry_run(client, options, reason):
    runs = [client.stage(f"db.{fresh()}", ROWS) for _ in range(2)]
    request = {"runs": [{"run_id": runs[0]}, {"run_id": runs[1], **options}], "allow_partial": True}

    for is_dry_run, kept in [(True, ""), (False, reason)]:
        with refused(reason):
            client.call("CommitRuns", dry_run=is_dry_run, **request)
        assert [client.get(run)["error"].partition(":")[0] for run in runs] == [kept, kept]


def test_a_resume_marks_the_errors_of_a_halt_as_past_once(server):
    def errors():
        producer = pipe.producer()
        return [producer["error"], producer["tables"][0]["error"]]

    pipe = Pipe(server)
    pipe.feed(events(1, {"id": [1]}))
    with refused("PIPE_HALTED"):
        pipe.feed(events(2, {"id": ["n/a"]}))
    halted = errors()
    assert all("n/a" in error and PAST not in error for error in halted)

    for action in ("ResumePipe", "StopPipe", "ResumePipe"):
        pipe.call(action)

    assert errors() == [PAST + error for error in halted]
    assert pipe.feed(events(2, {"id": [2]})) == 2
    assert errors() == ["", ""]
