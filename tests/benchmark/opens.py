"""Counts the files that any process opens for reading in one folder, with Linux's inotify."""

import contextlib
import ctypes
import os
import struct
from pathlib import Path

IN_CLOSE_NOWRITE = 0x10
IN_OPEN = 0x20
IN_Q_OVERFLOW = 0x4000
IN_ISDIR = 0x4000_0000
EVENT = struct.Struct("iIII")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}")
    return result


class Opens:
    def __init__(self, folder: Path):
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        # The kernel merges equal events that follow each other. Watching IN_OPEN keeps two reads of a file apart.
        _checked(libc.inotify_add_watch(self.descriptor, bytes(folder), IN_OPEN | IN_CLOSE_NOWRITE))
        # A server that caches everything opens nothing, which must not look the same as a watch that sees nothing.
        next(file for file in folder.iterdir() if file.is_file()).read_bytes()
        if not self.take():
            raise OSError(f"inotify does not report reads in {folder}")

    def take(self) -> int:
        """The read-only opens that have ended since the last call. Listing the folder is not one."""
        count = 0
        with contextlib.suppress(BlockingIOError):
            while events := os.read(self.descriptor, 1 << 16):
                offset = 0
                while offset < len(events):
                    _, mask, _, name_bytes = EVENT.unpack_from(events, offset)
                    offset += EVENT.size + name_bytes
                    if mask & IN_Q_OVERFLOW:
                        raise OSError("inotify dropped events")
                    count += mask & (IN_CLOSE_NOWRITE | IN_ISDIR) == IN_CLOSE_NOWRITE
        return count

    def close(self) -> None:
        os.close(self.descriptor)
