"""Programs that conda-forge lacks: the machine's own, or else unpacked from Debian's package into the cache."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from testbed import fetch


def program(package: str, path: str) -> Path:
    """The file `path` of `package`. Nothing is installed."""
    if found := shutil.which(f"/{path}") or shutil.which(Path(path).name):
        return Path(found)
    if shutil.which("apt-get") is None:
        raise RuntimeError(f"The tests need {Path(path).name}: install {package} and put it on PATH.")

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=fetch.CACHE) as scratch:
            (Path(scratch) / "partial").mkdir()
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
            fetch.run(*apt, "update")
            subprocess.run([*apt, "download", package], cwd=scratch, check=True)
            (archive,) = Path(scratch).glob("*.deb")
            fetch.run("dpkg-deb", "--extract", archive, folder)

    return fetch.cached(f"debian-{package}", build) / path
