"""One exception for each of the server's reasons: `TABLE_EXISTS` is `TableExists`. And one warning."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import pyarrow as pa
import pyarrow.flight as fl

# pyarrow blurs status codes, and puts words of its own around the server's message.
_MESSAGE = re.compile(
    r"with message: (.*?)(?:\. gRPC client debug context:.*|\. Client context:.*|\. Detail:.*)?$", re.DOTALL
)
_REASON = re.compile(r"([A-Z][A-Z_]{4,}): ")
# What a call may raise before it is translated.
FROM_PYARROW = (pa.ArrowException, fl.FlightError, OSError)
_BROKEN = (
    fl.FlightUnavailableError,
    fl.FlightTimedOutError,
    fl.FlightCancelledError,
    fl.FlightInternalError,
    fl.FlightServerError,
)


class LakerunWarning(UserWarning):
    """A call has succeeded, but not all as it was asked: an option had no effect, for example."""


def warn(messages: Iterable[str]) -> None:
    """Shows each message once, at the line that called this package."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("lakerun."):
        frame = frame.f_back
        level += 1
    for message in dict.fromkeys(messages):
        warnings.warn(message, LakerunWarning, stacklevel=level)


class LakerunError(Exception):
    """Its message starts with the reason, and names the table, stream, column or value."""

    retryable = False
    """Whether the same call may succeed later."""
    metadata: Mapping[str, str] = MappingProxyType({})
    """What the server said the error is about: any of `table`, `run_id`, `stream`, `column`, `row` and `limit`."""

    @property
    def reason(self) -> str:
        return str(self).partition(":")[0]


class Unavailable(LakerunError):
    """A passing outage. The call may or may not have taken effect."""

    retryable = True


class OutcomeUnknown(Unavailable):
    """The commit may have landed. Committing again settles it."""


class Conflict(LakerunError):
    """Another writer won, and the run is aborted."""


class PartialCommit(LakerunError):
    """With `allow_partial`, only some of the runs have landed. This package raises it, and not the server."""

    landed: Sequence[Any] = ()
    """The `RunInfo` of each run that is committed."""
    not_landed: Sequence[Any] = ()
    """The `RunInfo` of each other run. Unless it is aborted, it keeps its rows and can be committed again."""


class Internal(LakerunError):
    """A bug in lakerun."""


class InvalidArgument(LakerunError):
    """The request or its rows are wrong."""


class InvalidRequest(InvalidArgument): ...


class MalformedStream(InvalidArgument): ...


class SchemaMismatch(InvalidArgument): ...


class UnsupportedType(InvalidArgument): ...


class BadValue(InvalidArgument): ...


class DuplicateKey(InvalidArgument): ...


class InvalidPartitioning(InvalidArgument): ...


class InvalidSql(InvalidArgument): ...


class PermissionDenied(LakerunError):
    """The caller, or the server itself, may not do that."""


class Unauthenticated(PermissionDenied): ...


class NotPermitted(PermissionDenied): ...


class PathNotAllowed(PermissionDenied): ...


class AccessDenied(PermissionDenied): ...


class NotFound(LakerunError):
    """Something that the request names does not exist."""


class RunNotFound(NotFound): ...


class TableNotFound(NotFound): ...


class VersionNotFound(NotFound): ...


class PipeNotFound(NotFound): ...


class AlreadyExists(LakerunError):
    """What the request would create exists."""


class TableExists(AlreadyExists): ...


class PipeExists(AlreadyExists): ...


class FailedPrecondition(LakerunError):
    """Something must change before the call can succeed."""


class UnsupportedTable(FailedPrecondition): ...


class CatalogManaged(FailedPrecondition): ...


class UnsafeStore(FailedPrecondition): ...


class CorruptTable(FailedPrecondition): ...


class RequestRefused(FailedPrecondition): ...


class MissingSeal(FailedPrecondition): ...


class RowCountMismatch(FailedPrecondition): ...


class IdleStream(FailedPrecondition): ...


class IncompleteRun(FailedPrecondition): ...


class SelectionMismatch(FailedPrecondition): ...


class CheckFailed(FailedPrecondition): ...


class WrongState(FailedPrecondition): ...


class PipeStopped(FailedPrecondition): ...


class PipeHalted(FailedPrecondition): ...


class Fenced(FailedPrecondition): ...


class ResourceExhausted(LakerunError):
    """A limit was reached."""


class LimitExceeded(ResourceExhausted): ...


class TimeLimit(ResourceExhausted): ...


class StorageFull(ResourceExhausted): ...


def typed(error: Exception) -> Exception:
    """The exception for what pyarrow has raised, or the same one if it did not come from a call."""
    found = _MESSAGE.search(str(error))
    message = found[1] if found else str(error).partition(". Detail:")[0]
    if reason := _REASON.match(message):
        kind = globals().get(reason[1].title().replace("_", ""))
        return (kind if isinstance(kind, type) and issubclass(kind, LakerunError) else LakerunError)(message)
    return Unavailable(f"UNAVAILABLE: the call failed on its way: {message}") if isinstance(error, _BROKEN) else error


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except FROM_PYARROW as error:
        if (ours := typed(error)) is error:
            raise
        raise ours from None
