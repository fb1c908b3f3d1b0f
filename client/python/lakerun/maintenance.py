"""Operations that keep a table healthy, and what they report."""

import datetime
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from lakerun.connection import Connection, Json
from lakerun.errors import Unavailable, translated, warn
from lakerun.messages import Message
from lakerun.options import Duration, as_list


def _typed(kind: type, message: Json) -> Json:
    """The message's values for a dataclass. The protocol's JSON has its 64-bit integers as strings."""
    values = ((it, message[it.name]) for it in fields(kind) if it.name in message)
    return {it.name: int(value) if it.type in (int, int | None) and value else value for it, value in values}


@dataclass(frozen=True, repr=False)
class Report:
    """What an operation did, or in a dry run would do. Until it is `done`, only how far it has come."""

    done: bool
    stage: str
    steps_done: int
    steps: int
    dry_run: bool
    run_id: str
    version: int | None
    """The table's new version, if the operation changed it."""
    added_files: int
    added_bytes: int
    removed_files: int
    removed_bytes: int
    folded_files: int
    yielded_files: int
    deleted_rows: int
    expired_versions: int
    deleted_files: int
    deleted_paths: list[str]
    """The first 1,000."""
    outside_files: int
    warnings: list[str] = field(default_factory=list)
    replayed: bool = False
    """The idempotency key returned an earlier call's report, so this call changed nothing."""
    rewritten_manifests: int = 0
    expired_tags: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, report: Json) -> Self:
        return cls(**_typed(cls, report))

    def __repr__(self) -> str:
        shown = (name for name, value in vars(self).items() if value and name != "deleted_paths")
        return f"Report({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


Progress = Callable[[Report], object] | None


@dataclass(frozen=True)
class Alteration:
    """What `alter_table` did, or in a dry run would do."""

    changed: bool
    version: int | None
    """The version that it made. Iceberg makes none."""
    dry_run: bool
    warnings: list[str]

    @classmethod
    def of(cls, reply: Json) -> Self:
        return cls(**_typed(cls, reply))


class Policy(Message):
    """What the server does to a table in the background. `Lake.set_policy` explains the fields."""

    compact: bool | None
    target_file_bytes: int
    sort_by: list[str]
    min_files: int
    retain_seconds: int | None
    keep_versions: int
    interval_seconds: int
    override_table_retention: bool


class PolicyStatus(Message):
    """A table's policy, and its last round."""

    policy: Policy | None
    """With its defaults filled in. None once it has been removed."""
    pipe: str
    """The pipe that it comes from. Empty if it is the table's own."""
    ran_at: datetime.datetime | None
    report: Report | None
    error: str
    warnings: list[str]


@dataclass(frozen=True)
class SizeClass:
    below_bytes: int
    """Zero for the last class, which has no limit."""
    files: int
    bytes: int


@dataclass(frozen=True)
class Health:
    """A table's data files."""

    version: int | None
    files: int
    bytes: int
    partitions: int
    target_file_bytes: int
    small_files: int
    files_with_deletes: int
    sizes: list[SizeClass] = field(repr=False)
    advice: str
    """Empty unless the table needs compacting."""
    policy: PolicyStatus | None

    @classmethod
    def of(cls, health: Json) -> Self:
        sizes = [SizeClass(**_typed(SizeClass, size)) for size in health["sizes"]]
        policy = health["policy"] and PolicyStatus(health["policy"])
        return cls(**_typed(cls, health | {"sizes": sizes, "policy": policy}))


def seconds(duration: Duration) -> int:
    """Rounds up, so that a retention never keeps less than was asked for."""
    exact = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    if exact < 0:
        raise ValueError(f"a duration cannot be negative: {duration!r}")
    return math.ceil(exact)


def policy(options: Mapping[str, Any]) -> Json:
    """The protocol's `Policy`, from its own fields, or with the durations `retain` and `interval`."""
    result = dict(options)
    for name in ("retain", "interval"):
        if (duration := result.pop(name, None)) is not None:
            if result.get(f"{name}_seconds") is not None:
                raise ValueError(f"give `{name}` or `{name}_seconds`, not both")
            result[f"{name}_seconds"] = seconds(duration)
    return result | {"sort_by": as_list(result.get("sort_by") or ())}


def operate(connection: Connection, action: str, request: Json, progress: Progress, *, repeatable: bool) -> Report:
    """Waits for an operation's last report, and hands the earlier ones to `progress`."""
    body = json.dumps(request | {"progress": progress is not None}).encode()

    def reports() -> Iterator[Report]:
        with connection.flight() as flight, translated():
            for result in flight.do_action((action, body), connection.options()):
                yield Report.of(json.loads(result.body.to_pybytes()))

    def once() -> Report:
        for report in reports():
            if report.done:
                return report
            if progress:
                progress(report)
        raise Unavailable("UNAVAILABLE: the call ended with no answer")

    report = connection.retrying(once, lambda: repeatable or bool(request.get("dry_run")))
    warn(report.warnings)
    return report
