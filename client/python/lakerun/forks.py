"""Lets a forked worker make calls.

A fork does not copy gRPC's threads, so a child that is forked while they run would hang in its first call. They end by
themselves soon after the last channel is dropped, and a fork waits for that. If a channel stays open, the child's calls
fail with an explanation.
"""

import contextlib
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.flight as fl

from lakerun.errors import FailedPrecondition

CALL_WAIT_SECONDS = 2
# Another copy of gRPC, such as grpcio's, has threads of the same names, which need never end.
THREAD_WAIT_SECONDS = 5
GRPC_THREADS = ("grpc", "event_engine", "lifeguard", "default-executo", "resolver-execut", "timer_manager")


class _Channels:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.clients: weakref.WeakSet[fl.FlightClient] = weakref.WeakSet()
        self.is_used_since_fork = False
        self.was_busy_at_fork = False
        self.is_unusable = False

    def connect(self, url: str, **options: Any) -> fl.FlightClient:
        if self.is_unusable:
            raise FailedPrecondition(
                "FAILED_PRECONDITION: this process was forked while its parent had a call open, which gRPC does not "
                'survive. Start workers with multiprocessing.get_context("spawn")'
            )
        with self.lock:
            self.is_used_since_fork = True
            client = fl.connect(url, **options)
            self.clients.add(client)
            return client

    def before_fork(self) -> None:
        self.lock.acquire()
        if self.is_used_since_fork and self.clients:
            gc.collect()
            _wait_until(lambda: not self.clients, CALL_WAIT_SECONDS)
        may_have_threads = self.is_used_since_fork or self.was_busy_at_fork
        self.is_used_since_fork = False
        self.was_busy_at_fork = bool(self.clients)
        if may_have_threads and not self.was_busy_at_fork:
            _wait_until(lambda: not _has_grpc_threads(), THREAD_WAIT_SECONDS)

    def in_parent(self) -> None:
        self.lock.release()

    def in_child(self) -> None:
        self.lock = threading.RLock()
        self.is_unusable |= self.was_busy_at_fork


def _wait_until(is_met: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_met() and time.monotonic() < deadline:
        time.sleep(0.002)


def _has_grpc_threads() -> bool:
    """Only Linux tells. Elsewhere, Python does not fork its workers unless it is told to."""
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text(errors="replace").startswith(GRPC_THREADS):
                return True
    return False


_channels = _Channels()
connect = _channels.connect
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_channels.before_fork, after_in_parent=_channels.in_parent, after_in_child=_channels.in_child
    )
