"""Builds the native parts: every Cython module under ext/, and the eBPF object."""

import os
import subprocess
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Command, Extension, setup
from setuptools.command.build import build

EXT = Path("ext")
BPF_SOURCE = EXT / "bpf" / "warp.bpf.c"
BPF_OBJECT = Path("warpproxy/congestion/warp.bpf.o")


def cython_modules() -> list[Extension]:
    """ext/a/b/_c.pyx becomes the module a.b._c."""
    headers = [str(path) for path in sorted(EXT.rglob("*.h"))]
    extensions = [
        Extension(
            ".".join(source.relative_to(EXT).with_suffix("").parts),
            [str(source)],
            include_dirs=[str(EXT), str(source.parent)],
            define_macros=[("_GNU_SOURCE", "1")],
            libraries=["m"],
            # No fused multiply-add: a recording must replay alike on x86_64 and aarch64.
            extra_compile_args=["-O2", "-g1", "-ffp-contract=off"],
            depends=headers,
        )
        for source in sorted(EXT.rglob("*.pyx"))
    ]
    return cythonize(
        extensions,
        build_dir="build/cython",
        include_path=[str(EXT)],
        compiler_directives={"language_level": 3, "cdivision": True},
    )


class BuildBpf(Command):
    """Compiles the congestion control to a CO-RE object, which ships as package data."""

    description = "compile the eBPF congestion control"
    user_options = []  # noqa: RUF012
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self) -> None:
        if not BPF_SOURCE.exists():
            return
        target = BPF_OBJECT if self.editable_mode else Path(self.get_outputs()[0])
        target.parent.mkdir(parents=True, exist_ok=True)
        cache = str(Path("build/zig").resolve())
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding"]
        flags = ["-mcpu=v3", "-O2", "-g", "-fno-sanitize=undefined", "-Wall", "-Werror"]
        subprocess.run(
            [*compiler, *flags, "-c", str(BPF_SOURCE), "-o", str(target)],
            env={**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
            check=True,
        )

    def get_source_files(self) -> list[str]:
        return [str(BPF_SOURCE)]

    def get_outputs(self) -> list[str]:
        return [str(self.build_lib / BPF_OBJECT)]

    def get_output_mapping(self) -> dict[str, str]:
        return {self.get_outputs()[0]: str(BPF_OBJECT)} if self.editable_mode else {}


class Build(build):
    sub_commands = [*build.sub_commands, ("build_bpf", None)]  # noqa: RUF012


setup(
    ext_modules=cython_modules(),
    cmdclass={"build": Build, "build_bpf": BuildBpf},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
