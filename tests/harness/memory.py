"""The memory of a server and its workers together."""

import contextlib
import threading

import psutil

MIB = 1 << 20
BUDGET_MIB = 256
# What the chart gives a container with that budget.
CONTAINER_MIB = 640


def resident_bytes(server: psutil.Process) -> int:
    total = 0
    for process in [server, *server.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


@contextlib.contextmanager
def as_in_a_container(server, container_mib=CONTAINER_MIB):
    """Kills the server if it takes more than the chart would let it."""
    process, done, peak = psutil.Process(server.pid), threading.Event(), 0

    def watch():
        nonlocal peak
        with contextlib.suppress(psutil.NoSuchProcess):
            while peak <= container_mib * MIB and not done.wait(0.02):
                peak = max(peak, resident_bytes(process))
            if peak > container_mib * MIB:
                process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        assert peak <= container_mib * MIB, f"the server took {peak // MIB} MiB, and was killed"
