"""Publishes a load's tables exactly once, however often the load is tried."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dlt.common.storages.load_package import commit_load_package_state, destination_state

from lakerun import errors
from lakerun.client import Lake
from lakerun.dlt.configuration import Configuration
from lakerun.dlt.tables import LoadTable
from lakerun.dlt.writes import Batches, Query, Write
from lakerun.runs import Run

LOAD_ID = "dlt.load-id"
# The runs of a killed load keep their tables from being dropped for this long.
LEASE_SECONDS = 300
HISTORY_PAGE = 1000


class Load:
    """One try of a load. The package's state has the runs of the try before it."""

    def __init__(self, lake: Lake, config: Configuration, load_id: str):
        self._lake = lake
        self._config = config
        self._load_id = load_id
        self._run_ids: dict[str, str] = destination_state().setdefault("lakerun_runs", {})

    def has_landed(self, table: LoadTable) -> bool:
        """Ends the run that an earlier try began on the table, and says whether its rows are there."""
        if (run_id := self._run_ids.get(str(table.name))) is None:
            return False
        run = self._lake.attach(run_id)
        with contextlib.suppress(errors.RunNotFound):
            state = run.info().state
            if state == "open":
                # A commit that is on its way makes this fail, and the next try finds its outcome.
                state = run.abort("dlt is trying the load again").state
            elif state == "committing":
                state = run.commit().state
            return state == "committed"
        # The ledger has forgotten the run.
        with contextlib.suppress(errors.TableNotFound):
            return self._is_in_history(table)
        return False

    def _is_in_history(self, table: LoadTable) -> bool:
        oldest = None
        while True:
            page = self._lake.history(str(table.name), version=oldest, limit=HISTORY_PAGE)
            if any(commit["properties"].get(LOAD_ID) == self._load_id for commit in page):
                return True
            if len(page) < HISTORY_PAGE:
                return False
            oldest = int(page[-1]["version"])

    def publish(self, steps: Sequence[Sequence[Write]]) -> None:
        """Commits all the writes at once if the catalog can. Otherwise a step lands only after those before it."""
        begun: list[Run] = []
        try:
            staged = [[(self._begin(write, begun), write) for write in step] for step in steps]
            commit_load_package_state()
            self._send([pair for step in staged for pair in step])
            self._commit([[run for run, _ in step if run.result is None] for step in staged])
        except BaseException as error:
            # After an outage, aborting each run would wait for the server again. The next try ends them.
            if not isinstance(error, errors.Unavailable):
                for run in begun:
                    if run.result is None:
                        run.abandon(error)
            raise
        finally:
            for run in begun:
                run.release_lease()

    def _begin(self, write: Write, begun: list[Run]) -> Run:
        table = write.table
        options: dict[str, Any] = {"merge": dict(write.merge)} if write.merge else {}
        if format := table.hints.get("table_format"):
            options["format"] = format
        elif self._config.table_format and not self._exists(table):
            options["format"] = self._config.table_format
        run = self._lake.run(
            str(table.name),
            write.mode,
            schema=table.schema,
            schema_evolution=True,
            partition_by=table.columns_with("partition"),
            truncate_timestamps=self._config.truncate_timestamps,
            idempotency_key=f"dlt-{self._load_id}",
            pipeline="dlt",
            properties={LOAD_ID: self._load_id},
            lease_seconds=LEASE_SECONDS,
            **options,
        )
        begun.append(run)
        self._run_ids[str(table.name)] = run.run_id
        if run.is_done:
            # A copy of the package was loaded from another folder.
            run.commit()
        else:
            run.expect(len(write.streams)).keep_lease()
        return run

    def _exists(self, table: LoadTable) -> bool:
        try:
            self._lake.describe(str(table.name))
        except errors.TableNotFound:
            return False
        return True

    def _send(self, writes: Sequence[tuple[Run, Write]]) -> None:
        pool = ThreadPoolExecutor(self._config.parallel_streams, "lakerun stream")
        try:
            sent = [
                (write.table, pool.submit(self._send_stream, run, name, rows))
                for run, write in writes
                if not run.is_done
                for name, rows in write.streams.items()
            ]
            for table, stream in sent:
                _naming(table, stream.result)
        finally:
            pool.shutdown(cancel_futures=True)

    def _send_stream(self, run: Run, name: str, rows: Batches | Query) -> None:
        if isinstance(rows, Query):
            inputs = {view: batches() for view, batches in rows.inputs.items()}
            self._lake.sql(rows.sql, inputs, into={"run_id": run.run_id, "stream": name})
        else:
            run.stream(name).write(rows())

    def _commit(self, steps: Sequence[Sequence[Run]]) -> None:
        runs = [run for step in steps for run in step]
        if runs and self._lake.commit_runs(runs, allow_partial=True, dry_run=True).atomic:
            self._lake.commit_runs(runs)
            return
        for step in filter(None, steps):
            self._lake.commit_runs(step, allow_partial=True)


def _naming(table: LoadTable, action: Callable[[], None]) -> None:
    """dlt shows only an error's text, and a stream's error does not say which table it is about."""
    try:
        action()
    except errors.LakerunError as error:
        error.args = (f"table {table.name}: {error}",)
        raise
