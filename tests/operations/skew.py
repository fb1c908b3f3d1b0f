"""A wall clock that is two hours ahead."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_preloading = pytest.mark.skipif(sys.platform != "linux", reason="a skewed clock needs Linux's LD_PRELOAD")


def clock_ahead(folder: Path) -> dict[str, str]:
    """The variables that give a process that clock."""
    shim = folder / "skew.so"
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", shim, Path(__file__).with_suffix(".c")], check=True)
    return {"LD_PRELOAD": str(shim)}
