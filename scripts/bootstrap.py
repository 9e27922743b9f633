"""Takes a machine that has only Python, make and a C compiler to a working .venv.

It runs before anything is installed, so it keeps to the standard library of Python 3.8.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import os
import platform
import re
import shutil
import ssl
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
UNPACKED = TOOLS / "root"
# An older Python cannot run the project: uv then finds or fetches a newer one.
PYTHON_SUITS = sys.version_info >= (3, 11)


def say(message: str) -> None:
    print(f"setup: {message}", file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout


def missing(packages: list[str]) -> list[str]:
    listing = output_of("dpkg-query", "-W", "-f", "${db:Status-Status} ${Package}\n", *packages)
    return [name for name in packages if f"installed {name}" not in listing.splitlines()]


def available(packages: list[str], apt_options: list[str]) -> list[str]:
    subprocess.run(["apt-get", *apt_options, "-qq", "update"])
    found = []
    for alternatives in packages:
        for name in alternatives.split(","):
            if re.search(r"Candidate: \d", output_of("apt-cache", *apt_options, "policy", name)):
                found.append(name)
                break
        else:
            say(f"apt does not offer {alternatives} here; going on without it")
    return found


def install(packages: list[str]) -> None:
    say(f"installing {' '.join(packages)}")
    subprocess.run(
        ["apt-get", "-qq", "install", "--no-install-recommends", *available(packages, [])],
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def unpack(packages: list[str], with_dependencies: bool) -> None:
    """The packages' files, in a directory of our own. It needs no root and starts nothing."""
    record = TOOLS / "unpacked"
    done = record.read_text().split() if record.exists() else []
    packages = [name for name in packages if not set(name.split(",")) & set(done)]
    if not packages:
        return
    say(f"unpacking {' '.join(packages)} into {UNPACKED}")
    UNPACKED.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for directory in ("lists/partial", "archives/partial"):
            Path(scratch, directory).mkdir(parents=True)
        options = [f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
        options.append("-oDebug::NoLocking=1")
        offered = available(packages, options)
        options += ["-qq", "-oAPT::Sandbox::User=root", "--no-install-recommends"]
        verb = ["install", "--download-only"] if with_dependencies else ["download"]
        if offered:
            subprocess.run(["apt-get", *options, *verb, *offered], cwd=scratch, check=True)
        for archive in Path(scratch).rglob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", str(archive), str(UNPACKED)], check=True)
    record.write_text(" ".join(done + offered))


def provide(needed: list[str], optional: list[str], unpacked: list[str], whole: list[str]) -> None:
    if not shutil.which("apt-get"):
        everything = " ".join(needed + optional + unpacked + whole)
        say(f"no apt here: see to these yourself: {everything}")
        return
    unpack(unpacked, with_dependencies=False)
    unpack(missing(whole), with_dependencies=True)
    if os.geteuid() == 0:
        if packages := missing(needed + optional):
            install(packages)
    else:
        if "libc6-dev" in needed:
            sys.exit("setup: the C compiler has no headers: sudo apt-get install libc6-dev")
        if packages := missing(needed):
            unpack(packages, with_dependencies=True)
        if packages := missing(optional):
            say(f"some tests will be skipped until you: sudo apt-get install {' '.join(packages)}")


def fetch_uv() -> str:
    """The wheel that uv.lock names, so that neither pip nor venv is needed."""
    target = TOOLS / "bin" / "uv"
    if target.exists():
        return str(target)
    wheel = rf'"(https://[^"]+/uv-[^"]+manylinux[^"]+{platform.machine()}[^"]*\.whl)"'
    locked = re.search(wheel + r', hash = "sha256:(\w+)"', (ROOT / "uv.lock").read_text())
    if not locked:
        sys.exit(f"setup: uv has no build for {platform.machine()}: install uv yourself")
    say(f"fetching uv into {target.parent}")
    trust = ssl.create_default_context()
    for certificate in UNPACKED.glob("usr/share/ca-certificates/*/*.crt"):
        trust.load_verify_locations(certificate)
    with urllib.request.urlopen(locked[1], timeout=120, context=trust) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != locked[2]:
        sys.exit("setup: the download of uv does not match uv.lock: try again")
    archive = zipfile.ZipFile(io.BytesIO(content))
    member = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
    partial = target.with_suffix(".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_bytes(archive.read(member))
    partial.chmod(0o755)
    return str(partial.rename(target))


def header_packages() -> list[str]:
    packages = [] if Path("/usr/include/stdio.h").exists() else ["libc6-dev"]
    include = Path(sysconfig.get_config_var("INCLUDEPY"))
    if PYTHON_SUITS and not (include / "Python.h").exists():
        packages.append(f"libpython{sysconfig.get_python_version()}-dev")
    return packages


def sync(with_dev_tools: bool, groups: list[str]) -> None:
    environment = dict(os.environ)
    environment.pop("VIRTUAL_ENV", None)
    headers = UNPACKED / "usr/include"
    if headers.exists():
        environment["CPATH"] = f"{headers}:{headers}/python{sysconfig.get_python_version()}"
    command = [fetch_uv(), "sync", "--frozen", "--inexact"]
    command += [f"--group={name}" for name in groups]
    if PYTHON_SUITS and not (ROOT / ".venv").exists():
        command += ["--python", sys.executable]
    if not with_dev_tools:
        command.append("--no-dev")
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", help="Debian packages to install or unpack")
    parser.add_argument("--optional", nargs="*", default=[], help="packages to install as root")
    parser.add_argument("--unpack", nargs="*", default=[], help="packages to unpack, as A or A,B")
    parser.add_argument("--unpack-whole", nargs="*", default=[], help="the same, with dependencies")
    parser.add_argument("--dev", action="store_true", help="add the test and lint tools")
    parser.add_argument("--group", action="append", default=[], help="add a dependency group")
    arguments = parser.parse_args()
    try:
        needed = ["ca-certificates", *header_packages(), *arguments.packages]
        provide(needed, arguments.optional, arguments.unpack, arguments.unpack_whole)
        sync(arguments.dev, arguments.group)
    except subprocess.CalledProcessError as error:
        sys.exit(f"setup: {Path(error.cmd[0]).name} failed: its message is above")
    except OSError as error:
        sys.exit(f"setup: {error}: check the network, and that you may write to {ROOT}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
