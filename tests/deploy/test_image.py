"""The Dockerfile, built by buildah with no registry and no compiler.

Both bases are made here. In the first, `cargo` is a script that hands over the binary under test, and `apt-get` one
that only prints its arguments. The second has only the libraries that distroless `cc` has, and Kafka's.
"""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from harness import REPO, binary, readers
from testbed import debian, fetch
from testbed.needs import missing

pytestmark = pytest.mark.long

BUILDAH = "buildah=1.43.0"
LIMITS = ("--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096")
DISTROLESS = r"ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s)\.so.*"
# The binary under test has the feature `kafka` and links these. With `kafka-static` they are inside it.
OF_KAFKA = r"lib(ssl|crypto|z)\.so.*"
APT_GET = '#!/bin/sh\necho "apt-get: $*"\n'
CARGO = """#!/bin/sh
set -e
echo "cargo: $*"
find . -type f -newer /stub/lakerun -printf 'source: %P\\n'
while [ "$1" != --target-dir ]; do shift; done
for cache in "$2" /usr/local/cargo/registry; do
    if [ -e "$cache/seen" ]; then echo "warm: $cache"; fi
    touch "$cache/seen"
done
mkdir -p "$2/release"
cp /stub/lakerun "$2/release/lakerun"
"""


def libraries(program: Path | str) -> list[str]:
    return re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))


def copy_into(root: Path, files: list[str]) -> None:
    for file in files:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])


class Builder:
    def __init__(self, folder: Path):
        self.folder = folder
        self.program = fetch.conda(BUILDAH) / "buildah"
        netavark = debian.program("netavark", "usr/lib/podman/netavark")
        (folder / "containers.conf").write_text(f'[engine]\nhelper_binaries_dir = ["{netavark.parent}"]\n')
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')

    def __call__(self, *args: object) -> str:
        storage = ("--root", self.folder / "root", "--runroot", self.folder / "run", "--storage-driver", "vfs")
        env = {"PATH": os.defpath, "HOME": self.folder, "TMPDIR": self.folder, "BUILDAH_ISOLATION": "chroot"}
        env["CONTAINERS_CONF"] = self.folder / "containers.conf"
        command = [str(word) for word in (self.program, *storage, *args)]
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, f"{args} failed:\n{done.stdout[-2000:]}{done.stderr}"
        return done.stdout.strip()

    def add_base(self, name: str, root: Path) -> None:
        container = self("from", "scratch")
        self("copy", container, root, "/")
        self("commit", "--rm", "--signature-policy", self.folder / "policy.json", container, name)

    def build(self, tag: str, build_image: str) -> list[str]:
        bases = ("--build-arg", f"BUILD_IMAGE=localhost/{build_image}", "--build-arg", "RUNTIME_IMAGE=localhost/base")
        policy = ("--signature-policy", self.folder / "policy.json", "--pull=never")
        return self("build", *policy, *LIMITS, *bases, "--tag", tag, self.folder / "context").splitlines()

    def add_build_base(self, name: str, lakerun: Path | str) -> None:
        root = self.folder / name
        tools = [f"/bin/{tool}" for tool in ("sh", "cp", "find", "mkdir", "touch")]
        copy_into(root, tools + [library for tool in tools for library in libraries(tool)])
        for tool, script in {"cargo": CARGO, "apt-get": APT_GET}.items():
            (root / "bin" / tool).write_text(script)
            (root / "bin" / tool).chmod(0o755)
        (root / "stub").mkdir()
        fetch.run("strip", "-o", root / "stub/lakerun", lakerun)
        self.add_base(name, root)


def sources() -> set[str]:
    """The repository's files, committed or not."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    return {
        file for file in subprocess.check_output(command, cwd=REPO, text=True).split("\0") if (REPO / file).is_file()
    }


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    if os.geteuid() != 0:
        missing("root, for buildah's chroot isolation", "run this suite as root")
    builder = Builder(tmp_path_factory.mktemp("buildah"))
    context = builder.folder / "context"
    for file in sources():
        (context / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / file, context / file)
    for stray in (".env", "target/debug/lakerun", "server/lakerun/lakerun-data/ledger.db"):
        (context / stray).parent.mkdir(parents=True, exist_ok=True)
        (context / stray).touch()
    allowed = [file for file in libraries(binary()) if re.fullmatch(f"{DISTROLESS}|{OF_KAFKA}", Path(file).name)]
    copy_into(builder.folder / "base", allowed)
    (builder.folder / "base/var/lib").mkdir(parents=True)
    builder.add_base("base", builder.folder / "base")
    yield builder
    shutil.rmtree(builder.folder)


@pytest.fixture(scope="module")
def log(buildah):
    """Builds the image `lakerun`."""
    buildah.add_build_base("rust", binary())
    return buildah.build("lakerun", "rust")


def test_cargo_gets_the_whole_workspace_freshly_touched_and_nothing_else(buildah, log):
    context = buildah.folder / "context"
    members = tomllib.loads((context / "Cargo.toml").read_text())["workspace"]["members"]
    crates = {str(file.relative_to(context)) for member in members for file in (context / member).rglob("*")}
    needed = (crates & sources()) | {"Cargo.toml", "Cargo.lock", "LICENSE"}

    assert {line.removeprefix("source: ") for line in log if line.startswith("source: ")} == needed
    assert any(line.startswith("cargo: build --locked --release --package lakerun ") for line in log)


def test_the_build_has_kafka_and_the_tools_that_it_needs(log):
    (cargo,) = [line for line in log if line.startswith("cargo: ")]
    (install,) = [line for line in log if line.startswith("apt-get: install ")]

    assert " --features kafka-static " in cargo
    assert {"make", "perl"} <= set(install.split())


def test_a_second_build_finds_the_dependencies_of_the_first(buildah, log):
    buildah.add_build_base("quick", "/bin/true")

    again = buildah.build("again", "quick")

    assert not [line for line in log if line.startswith("warm: ")]
    assert {"warm: /cache/target", "warm: /usr/local/cargo/registry"} <= set(again)


def test_the_image_writes_a_table_as_a_user_other_than_root(buildah, log):
    config = json.loads(buildah("inspect", "--type", "image", "lakerun"))["OCIv1"]["config"]
    container = buildah("from", "--pull=never", *LIMITS, "localhost/lakerun")
    root = Path(buildah("mount", container))
    added = {file.relative_to(root) for file in root.rglob("*") if file.is_file()}
    added = {str(file) for file in added if not (buildah.folder / "base" / file).exists()}
    buildah("copy", container, REPO / "examples/orders.csv", "/orders.csv")

    buildah("run", container, "--", *config["Entrypoint"], "write", "db.orders", "/orders.csv", "--format", "delta")

    table = root / config["WorkingDir"][1:] / "lakerun-data/warehouse/db/orders"
    assert readers.read_delta(table).num_rows == 20
    assert table.stat().st_uid == 65532
    assert [(root / path).stat().st_uid for path in ("var/lib", "usr/local/bin/lakerun")] == [0, 0]
    assert added == {"usr/local/bin/lakerun", "usr/share/doc/lakerun/LICENSE"}


def test_the_build_uses_the_workspaces_version_of_rust():
    version = tomllib.loads((REPO / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]

    assert f"/rust:{version}-" in (REPO / "Dockerfile").read_text()
