"""Programs that conda-forge lacks: the machine's own, or else unpacked from Debian's package into the cache."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from testbed import fetch


def program(package: str, path: str) -> Path:
    """The file `path` of `package`. Nothing is installed."""
    if found := shutil.which(f"/{path}") or shutil.which(Path(path).name):
        return Path(found)
    return unpacked(package) / path


def unpacked(package: str, dependencies: bool = False) -> Path:
    """A folder with the files of `package`, and with `dependencies` of those that this machine lacks."""
    if shutil.which("apt-get") is None:
        raise RuntimeError(f"The tests need {package}: install it and put it on PATH.")

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=fetch.CACHE) as scratch:
            (Path(scratch) / "partial").mkdir()
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
            fetch.run(*apt, "update")
            packages = {package}
            if dependencies:
                simulate = [*apt, "install", "--simulate", "--no-install-recommends", package]
                packages.update(re.findall(r"^Inst (\S+)", subprocess.check_output(simulate, text=True), re.MULTILINE))
            subprocess.run([*apt, "download", *packages], cwd=scratch, check=True)
            for archive in Path(scratch).glob("*.deb"):
                fetch.run("dpkg-deb", "--extract", archive, folder)

    return fetch.cached(f"debian-{package}", build)
