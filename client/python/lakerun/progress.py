"""How far a write has come, as a bar or as calls."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# A write that ends sooner shows a bar only if it was asked for.
LONG_WRITE_SECONDS = 2


@dataclass(frozen=True)
class Sent:
    """What a stream has sent so far. The counts start again if it is sent again."""

    rows: int
    bytes: int
    """As Arrow data, before compression."""
    total_rows: int | None
    """Known only for rows that are all in memory."""


Watcher = Callable[[Sent], object]
WriteProgress = bool | Watcher | None
"""True shows a bar and False shows none. None shows one for a long write in a terminal or a notebook."""


def _is_watched() -> bool:
    is_terminal = hasattr(sys.stderr, "isatty") and not getattr(sys.stderr, "closed", False) and sys.stderr.isatty()
    return (is_terminal or "ipykernel" in sys.modules) and importlib.util.find_spec("tqdm") is not None


@contextlib.contextmanager
def watcher(progress: WriteProgress, label: str) -> Iterator[Watcher]:
    if callable(progress):
        yield progress
    elif progress or (progress is None and _is_watched()):
        with _bar(label, delay=0 if progress else LONG_WRITE_SECONDS) as bar:
            yield bar
    else:
        yield lambda _: None


@contextlib.contextmanager
def _bar(label: str, delay: float) -> Iterator[Watcher]:
    # Workers never show a bar, so they need not load this.
    from tqdm import tqdm  # type: ignore[import-untyped]

    with tqdm(desc=label, unit=" rows", unit_scale=True, delay=delay, miniters=1) as bar:

        def show(sent: Sent) -> None:
            bar.total = sent.total_rows
            bar.set_postfix_str(tqdm.format_sizeof(sent.bytes, "B"), refresh=False)
            bar.update(sent.rows - bar.n)

        yield show
