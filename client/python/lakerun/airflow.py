"""A hook, and tasks that begin, commit and abort a run. `examples/airflow_dag.py` puts them together."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import BaseOperator

from lakerun import errors
from lakerun.client import Lake, connect
from lakerun.options import Mode, as_list
from lakerun.runs import Run, Stream, replay_warning

try:
    from airflow.sdk import BaseHook
except ImportError:  # Airflow 3.0
    from airflow.hooks.base import BaseHook

DEFAULT_CONNECTION = "lakerun_default"
# No task lives to renew a lease, and the next may wait long for a worker.
LEASE_SECONDS = 6 * 3600
_FILES = ("token_file", "ca_file", "cert_file", "key_file")


class LakerunHook(BaseHook):
    """The connection's host and port name the server, and its password is the token.

    Its extra may have `tls: true`, `token_file`, `ca_file`, `cert_file` and `key_file`.
    """

    def __init__(self, conn_id: str = DEFAULT_CONNECTION):
        super().__init__()
        self.conn_id = conn_id

    def get_conn(self) -> Lake:
        found = self.get_connection(self.conn_id)
        extra = dict(found.extra_dejson)
        files = {key: extra.pop(key, None) for key in _FILES}
        tls = str(extra.pop("tls", None) or "false").lower()
        if tls not in ("true", "false"):
            raise ValueError(f"`tls` in the connection {self.conn_id} is true or false, not {tls!r}")
        errors.warn(f"`{key}` in the connection {self.conn_id} has no effect" for key in extra)
        has_certificates = files["ca_file"] or files["cert_file"] or files["key_file"]
        is_tls = tls == "true" or found.conn_type == "grpc+tls" or bool(has_certificates)
        return connect(f"grpc{'+tls' * is_tls}://{found.host}:{found.port or 50051}", token=found.password, **files)

    def stream(self, run_id: str, name: str) -> Stream:
        """If the run is already committed, as after a cleared DAG run, writing to the stream does nothing."""
        run = self.get_conn().attach(run_id)
        run.is_done = run.info().state in ("committing", "committed")
        return run.stream(name)


class BeginRunOperator(BaseOperator):
    """Returns the run's id. A retry, or a cleared DAG run, gets the same run unless that was aborted."""

    template_fields: Sequence[str] = ("table", "options")

    def __init__(
        self,
        *,
        table: str,
        mode: Mode | None = None,
        options: Mapping[str, Any] | None = None,
        conn_id: str = DEFAULT_CONNECTION,
        **kwargs: Any,
    ):
        """`options` are those of `BeginRun`."""
        super().__init__(**kwargs)
        self.table, self.mode, self.options, self.conn_id = table, mode, dict(options or {}), conn_id

    def execute(self, context: Any) -> str:
        if self.options.get("checks") or self.options.get("sequence"):
            raise ValueError("`checks` and `sequence` belong to the commit: give them to CommitRunOperator")
        task = context["ti"]
        key = hashlib.sha256(repr([task.dag_id, task.run_id, task.task_id, task.map_index]).encode()).hexdigest()
        defaults = {"idempotency_key": f"airflow/{key}", "pipeline": task.dag_id, "lease_seconds": LEASE_SECONDS}
        run = LakerunHook(self.conn_id).get_conn().run(self.table, self.mode, **defaults | self.options)
        if run.is_done:
            errors.warn([replay_warning(run)])
        return run.run_id


def _count(streams: Any) -> int:
    return int(streams) if isinstance(streams, int | str) else len(streams)


class CommitRunOperator(BaseOperator):
    """Returns the version. Of a stream's sealed attempts, the last counts, so a retried task's rows count once.

    Given a list of runs, it commits them together, and returns a list of versions.
    """

    template_fields: Sequence[str] = ("run", "expected_streams", "checks", "sequence")

    def __init__(
        self,
        *,
        run: Any,
        expected_streams: Any,
        checks: Sequence[str] = (),
        sequence: tuple[str, int] | None = None,
        allow_partial: bool = False,
        conn_id: str = DEFAULT_CONNECTION,
        **kwargs: Any,
    ):
        """`run` is the begin task's output. `expected_streams` is a number, or what the writers are mapped over.

        With a list of runs, `expected_streams` is a list with one of those for each, every run gets the `sequence`,
        and `checks` and `allow_partial` are as in `Lake.commit_runs`.
        """
        super().__init__(**kwargs)
        self.run, self.expected_streams, self.checks, self.conn_id = run, expected_streams, checks, conn_id
        self.sequence = sequence
        self.allow_partial = allow_partial

    def execute(self, context: Any) -> int | list[int | None] | None:
        lake = LakerunHook(self.conn_id).get_conn()
        expected = self.expected_streams
        if self.run is None or isinstance(self.run, str):
            return (
                lake.attach(self.run or "", checks=self.checks, sequence=self.sequence).commit(_count(expected)).version
            )
        if isinstance(expected, int | str) or len(expected) != len(self.run):
            raise ValueError(f"with {len(self.run)} runs, `expected_streams` is a list with an item for each")
        pairs = zip(self.run, expected, strict=True)
        runs = [lake.attach(run_id, sequence=self.sequence).expect(_count(streams)) for run_id, streams in pairs]
        committed = lake.commit_runs(runs, checks=self.checks, allow_partial=self.allow_partial)
        return [run.version for run in committed.runs]


def _abort_unless_committed(run: Run) -> bool:
    """Returns whether the run is aborted."""
    try:
        run.abort("a task of its DAG failed")
    except errors.WrongState:
        if run.info().state != "committed":
            raise
        return False
    return True


class AbortRunOperator(BaseOperator):
    """Runs once every upstream task has ended, and fails unless the run is committed, so that the DAG run fails too.

    `run` may be a list of runs.
    """

    template_fields: Sequence[str] = ("run",)

    def __init__(self, *, run: Any, conn_id: str = DEFAULT_CONNECTION, **kwargs: Any):
        super().__init__(**{"trigger_rule": "all_done", "retries": 0} | kwargs)
        self.run, self.conn_id = run, conn_id

    def execute(self, context: Any) -> None:
        # A begin task that has failed has no output.
        outputs = as_list(self.run or ())
        if not any(outputs):
            raise RuntimeError("no run was begun")
        lake = LakerunHook(self.conn_id).get_conn()
        aborted = [run_id for run_id in outputs if run_id and _abort_unless_committed(lake.attach(run_id))]
        if aborted:
            subject = f"run {aborted[0]} was" if len(aborted) == 1 else f"the runs {', '.join(aborted)} were"
            raise RuntimeError(f"{subject} aborted, because a task failed. Clear the whole DAG run to repeat it")
        if not all(outputs):
            raise RuntimeError("one of the runs was not begun")
