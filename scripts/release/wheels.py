"""manylinux wheels with no container: zig's compiler links against an old glibc on any host."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from . import arm_root

ROOT = Path(__file__).resolve().parents[2]
GLIBC = "2.28"
MANYLINUX = f"manylinux_{GLIBC.replace('.', '_')}"


def unpacked_sdist(scratch: Path) -> tuple[Path, Path]:
    """Wheels are built from it, so no stray build product of the checkout gets in."""
    subprocess.run(["uv", "build", "-q", "--sdist", "--out-dir", scratch, ROOT], check=True)
    (sdist,) = scratch.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", sdist, "-C", scratch], check=True)
    return sdist, scratch / sdist.name.removesuffix(".tar.gz")


def build(source: Path, python: str, machine: str, scratch: Path) -> Path:
    print(f"release: compiling for Python {python} on {machine}", file=sys.stderr)
    directory = scratch / f"wheel-{python}"
    zig = [sys.executable, "-I", "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.{GLIBC}"]
    # These replace the interpreter's own flags, which may name its directories or its processor.
    compiler = {
        "CC": shlex.join(zig),
        "CFLAGS": "-DNDEBUG -fwrapv -fno-strict-aliasing",
        "LDSHARED": shlex.join([*zig, "-shared", "-s"]),
        "ZIG_GLOBAL_CACHE_DIR": str(scratch / "zig"),
    }
    options = ["--python", python, "--out-dir", str(directory)]
    if is_cross := machine != platform.machine():
        compiler["CFLAGS"] += " " + _arm_header_flags(python)
        suffix = f".cpython-{python.replace('.', '')}-{machine}-linux-gnu.so"
        compiler["SETUPTOOLS_EXT_SUFFIX"] = suffix
        options.append(f"--config-setting=--build-option=--plat-name=linux_{machine}")
    subprocess.run(
        ["uv", "build", "-q", "--wheel", *options, source],
        env={**os.environ, **compiler},
        check=True,
    )
    (plain,) = directory.glob("*.whl")
    # It fails if a module needs more of the system than the tag promises. For another machine it
    # takes no tag, and finds the oldest that holds.
    tag = ["--plat", "auto" if is_cross else f"{MANYLINUX}_{machine}", "--only-plat"]
    subprocess.run(["auditwheel", "repair", *tag, "-w", directory / "tagged", plain], check=True)
    (wheel,) = directory.glob("tagged/*.whl")
    return wheel


def _arm_header_flags(python: str) -> str:
    """They come before the interpreter's own, whose pyconfig.h describes this machine."""
    root = ROOT / "build/arm64/headers"
    include = (
        arm_root.unpack(root, [f"libpython{python}-dev"], with_dependencies=False) / "usr/include"
    )
    return shlex.join([f"-I{include}/python{python}", f"-I{include}"])
