"""Builds a release for one architecture: the sdist, manylinux wheels and a .deb."""

import argparse
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from . import deb, wheels

PYTHONS = ["3.11", "3.12", "3.13", "3.14"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make release", description=__doc__)
    parser.add_argument("--python", nargs="+", choices=PYTHONS)
    parser.add_argument(
        "--machine",
        choices=sorted({platform.machine(), "aarch64"}),
        default=platform.machine(),
        help="a cross build is for one Python, whose arm64 headers apt must offer",
    )
    parser.add_argument("--output", type=Path, default=Path("dist"))
    arguments = parser.parse_args()
    machine = arguments.machine
    if machine not in deb.ARCHITECTURES:
        parser.error(f"warpproxy runs on {' and '.join(deb.ARCHITECTURES)} only")
    own_python = sysconfig.get_python_version()
    wanted = arguments.python or (PYTHONS if machine == platform.machine() else [own_python])
    pythons = [each for each in PYTHONS if each in wanted]
    if " ".join(pythons) not in " ".join(PYTHONS):
        parser.error("the .deb depends on a range of Python versions: leave no gap in --python")
    try:
        with tempfile.TemporaryDirectory() as directory:
            scratch = Path(directory)
            sdist, source = wheels.unpacked_sdist(scratch)
            built = {python: wheels.build(source, python, machine, scratch) for python in pythons}
            package = deb.build(built, machine, scratch)
            arguments.output.mkdir(parents=True, exist_ok=True)
            for file in (sdist, *built.values(), package):
                print(shutil.copy(file, arguments.output))
    except subprocess.CalledProcessError as error:
        sys.exit(f"release: {Path(error.cmd[0]).name} failed: its message is above")
    except OSError as error:
        sys.exit(f"release: {error}")


main()
