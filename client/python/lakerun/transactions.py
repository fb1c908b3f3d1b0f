"""Runs on several tables that commit together."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self, Unpack

from lakerun import errors
from lakerun.connection import Connection, Json, Table
from lakerun.options import MergeOptions, Mode, RunOptions, Texts, as_list
from lakerun.progress import WriteProgress, watcher
from lakerun.rows import Data
from lakerun.runs import MENDABLE, Receipt, Run, RunInfo


@dataclass(frozen=True)
class JointCommit:
    """The outcome of committing several runs."""

    runs: list[RunInfo]
    """In the order in which they were given or begun."""
    atomic: bool
    """Whether one commit carries them all. Only `allow_partial` lets this be false."""


def commit_runs(
    connection: Connection, runs: Sequence[Run], *, checks: Texts, allow_partial: bool, dry_run: bool
) -> JointCommit:
    """`checks` are added to those of the first run."""
    requests = [run.commit_request() for run in runs]
    for first in requests[:1]:
        first["checks"] = first["checks"] + as_list(checks)
    reply = connection.call("CommitRuns", runs=requests, allow_partial=allow_partial, dry_run=dry_run)
    found = [RunInfo.of(run) for run in reply["runs"]]
    if dry_run:
        return JointCommit(found, reply["atomic"])
    pairs = list(zip(runs, found, strict=True))
    results = [run.note_committed(info) if info.state == "committed" else info for run, info in pairs]
    if any(info.state != "committed" for info in results):
        raise _partial_commit(results)
    # A warning may be raised as an error, so it waits until every run has its result.
    for run, info in zip(runs, results, strict=True):
        run.warn_once(info.warnings)
    return JointCommit(results, reply["atomic"])


def _partial_commit(runs: list[RunInfo]) -> errors.PartialCommit:
    def table(run: RunInfo) -> str:
        return str(run.details["table"].get("name") or run.details["table"]["path"])

    landed = [run for run in runs if run.state == "committed"]
    others = [run for run in runs if run.state != "committed"]
    causes = "; ".join(f"run {run.run_id} on {table(run)} is {run.state}: {run.details['error']}" for run in others)
    error = errors.PartialCommit(f"PARTIAL_COMMIT: only {', '.join(map(table, landed))} landed; {causes}")
    error.landed = landed
    error.not_landed = others
    return error


class _Member(Run):
    """A run that only its transaction commits, and whose lease that keeps."""

    def commit(self, expected_streams: int | None = None) -> RunInfo:
        raise RuntimeError(f"run {self.run_id} belongs to a transaction, and commits with it")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            self.abandon(error)


class Transaction:
    """One run for each table. A clean exit from its `with` block commits them all, and an exception aborts them.

    It is for one thread. The streams of its runs can go to other threads and machines.
    """

    def __init__(
        self, connection: Connection, *, checks: Texts = (), allow_partial: bool = False, dry_run: bool = False
    ):
        self.connection = connection
        self.result: JointCommit | None = None
        """Set by a clean exit."""
        self._checks = checks
        self._allow_partial = allow_partial
        self._dry_run = dry_run
        self._runs: dict[str, Run] = {}
        self._appends: dict[str, dict[str, Any]] = {}
        """The options of each table's first write, if that appends."""
        self._writes: Counter[str] = Counter()
        self._is_open = False

    def run(self, table: Table, mode: Mode | None = None, *, checks: Texts = (), **options: Unpack[RunOptions]) -> Run:
        """Begins the table's run, to take many streams. The keywords are those of `Lake.run`."""
        self._check_open()
        name = os.fspath(table)
        if name in self._runs:
            raise ValueError(
                f"{name} has a run in this transaction already. Only appends with the same options can be repeated; "
                "send other rows as streams of one `run`"
            )
        run = self._runs[name] = _Member.begin(self.connection, table, mode=mode, checks=checks, **options)
        run.keep_lease()
        return run

    def write(
        self,
        table: Table,
        data: Data,
        mode: Mode | None = None,
        *,
        checks: Texts = (),
        progress: WriteProgress = None,
        exclude_columns: Texts = (),
        **options: Unpack[RunOptions],
    ) -> Receipt:
        """Sends one stream. The keywords are those of `Lake.write`.

        Appends to one table with the same options share its run.
        """
        self._check_open()
        name = os.fspath(table)
        request: Json = {**options, "mode": mode, "checks": as_list(checks)}
        run = self._runs[name] if self._appends.get(name) == request else self.run(table, **request)
        if mode == "append":
            self._appends[name] = request
        # A repeat of the transaction with the same idempotency keys must replace these streams, and not add to them.
        self._writes[name] += 1
        with watcher(progress, name) as watch:
            return run.write(data, f"write-{self._writes[name]}", progress=watch, exclude_columns=exclude_columns)

    def merge(
        self,
        table: Table,
        data: Data,
        keys: Texts = (),
        *,
        checks: Texts = (),
        progress: WriteProgress = None,
        exclude_columns: Texts = (),
        run: RunOptions | Json | None = None,
        **merge: Unpack[MergeOptions],
    ) -> Receipt:
        """Updates and inserts rows by key. The keywords are those of `Lake.merge`."""
        options: Json = dict(run or {})
        options["checks"] = as_list(options.get("checks", ())) + as_list(checks)
        options["merge"] = {"keys": as_list(keys), **merge}
        return self.write(table, data, "merge", progress=progress, exclude_columns=exclude_columns, **options)

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("a transaction takes writes only inside its `with` block")

    def _commit(self) -> JointCommit:
        runs = list(self._runs.values())
        if not runs:
            return JointCommit([], atomic=True)
        try:
            result = commit_runs(
                self.connection, runs, checks=self._checks, allow_partial=self._allow_partial, dry_run=self._dry_run
            )
        except errors.PartialCommit:
            raise
        except errors.LakerunError as error:
            if self._dry_run or not isinstance(error, MENDABLE):
                self._abandon(error)
            else:
                error.add_note(f"The rows are kept. Lake.commit_runs({[run.run_id for run in runs]}) can commit them.")
            raise
        if self._dry_run:
            self._abandon("a dry run")
        return result

    def _abandon(self, why: object) -> None:
        for run in self._runs.values():
            run.abandon(why)

    def __enter__(self) -> Self:
        if self._is_open or self._runs:
            raise RuntimeError("a transaction is used once")
        self._is_open = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._is_open = False
        try:
            if error is None:
                self.result = self._commit()
            else:
                self._abandon(error)
        finally:
            for run in self._runs.values():
                run.release_lease()
