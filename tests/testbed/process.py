"""Child processes of the testbed."""

import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

START_SECONDS = 120


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    """A child that runs in `folder`, logs to a file there, and ends with its `with` block."""

    def __init__(self, command: list[object], folder: Path, env: dict[str, str] | None = None, piped: bool = False):
        self.log = folder / "process.log"
        with self.log.open("wb") as log:
            self.child = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env={**os.environ, "LC_ALL": "C.UTF-8", **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
            )

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Polls `ready`, for which an `OSError` means not yet."""
        deadline = time.monotonic() + START_SECONDS
        while self.child.poll() is None and time.monotonic() < deadline:
            try:
                if ready():
                    return
            except OSError:
                pass
            time.sleep(0.05)
        self.close()
        raise RuntimeError(f"{self.child.args[0]} did not start:\n{self.log.read_text()[-4000:]}")

    def close(self) -> None:
        self.child.kill()
        self.child.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Conversation(Process):
    """A child that answers each line of input with a line of JSON: `{"ok": value}` or `{"error": text}`."""

    def __init__(self, command: list[object], folder: Path):
        super().__init__(command, folder, piped=True)
        self._turn = threading.Lock()

    def ask(self, line: str):
        with self._turn:
            self.child.stdin.write(line.encode() + b"\n")
            self.child.stdin.flush()
            answer = self.child.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self.child.args[-1]} ended:\n{self.log.read_text()[-4000:]}")
        reply = json.loads(answer)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["ok"]
