"""Headless Chromium, driven by Playwright: the one on PATH, or else Debian's, unpacked into the cache."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from harness import clean_env
from testbed import debian

# A name that is not `localhost` and still leads to this machine. No other name resolves.
ALIAS = "alias.test"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {ALIAS} 127.0.0.1, MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def _program(scratch: Path) -> tuple[Path, dict[str, str]]:
    """The executable, and the variables that it needs."""
    if found := shutil.which("chromium-headless-shell") or shutil.which("chromium"):
        return Path(found), {}
    root = debian.unpacked("chromium-headless-shell", dependencies=True)
    libraries = {str(file.parent) for file in root.glob("**/lib*.so*")}
    fonts = scratch / "fonts.conf"
    fonts.write_text(
        '<fontconfig><include ignore_missing="yes">/etc/fonts/fonts.conf</include>'
        f"<dir>{root}/usr/share/fonts</dir><cachedir>{scratch}</cachedir></fontconfig>"
    )
    env = {"LD_LIBRARY_PATH": os.pathsep.join(sorted(libraries)), "FONTCONFIG_FILE": str(fonts)}
    return root / "usr/lib/chromium/chromium-headless-shell", env


@contextlib.contextmanager
def chromium(scratch: Path) -> Iterator[Browser]:
    program, env = _program(scratch)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=FLAGS, env=clean_env(env)) as browser,
    ):
        yield browser
