"""This Debian's packages for arm64, unpacked into a directory. It runs none of their code.

apt works on a state of its own, so the machine's dpkg never learns of the architecture.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def unpack(root: Path, packages: Sequence[str], with_dependencies: bool) -> Path:
    """The root is kept, and made again only when `packages` changes."""
    record = root / "packages"
    if record.exists() and record.read_text().split() == list(packages):
        return root
    print(f"release: unpacking packages for arm64 into {root}", file=sys.stderr)
    shutil.rmtree(root, ignore_errors=True)
    (root / "var/lib/dpkg").mkdir(parents=True)
    for name in ("bin", "lib", "sbin"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory() as scratch:
        archives = _download(Path(scratch), packages, with_dependencies)
        (root / "var/lib/dpkg/status").write_text("".join(_extract(a, root) for a in archives))
    record.write_text(" ".join(packages))
    return root


def _download(scratch: Path, packages: Sequence[str], with_dependencies: bool) -> list[Path]:
    for directory in ("lists/partial", "archives/partial"):
        (scratch / directory).mkdir(parents=True)
    (scratch / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": "root",
        "Debug::NoLocking": "true",
        "Dir::Cache": scratch,
        "Dir::State": scratch,
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": scratch / "status",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    # A source that fails matters only if a package is then missing.
    subprocess.run([*apt, "update"], check=False)
    verb = ["install", "--download-only"] if with_dependencies else ["download"]
    subprocess.run([*apt, *verb, *packages], cwd=scratch, check=True)
    return sorted(scratch.rglob("*.deb"))


def _extract(archive: Path, root: Path) -> str:
    """Returns the package's entry for dpkg's list of what is installed."""
    files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", archive])
    subprocess.run(["tar", "-x", "--keep-directory-symlink", "-C", root], input=files, check=True)
    control = subprocess.check_output(["dpkg-deb", "--field", archive], text=True)
    return f"{control.rstrip()}\nStatus: install ok installed\n\n"
