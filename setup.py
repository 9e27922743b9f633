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
BPF_PACKAGE = Path("warpproxy/congestion")
# Recent kernels tell of a flow's first packet through a hook that older ones lack.
BPF_OBJECTS = {"warp.bpf.o": [], "warp_tx_start.bpf.o": ["-DWARP_TX_START_HOOK"]}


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
        directory = BPF_PACKAGE if self.editable_mode else self.build_lib / BPF_PACKAGE
        directory.mkdir(parents=True, exist_ok=True)
        cache = str(Path("build/zig").resolve())
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding"]
        flags = ["-mcpu=v3", "-O2", "-g", "-fno-sanitize=undefined", "-Wall", "-Werror"]
        for name, defines in BPF_OBJECTS.items():
            subprocess.run(
                [*compiler, *flags, *defines, "-c", str(BPF_SOURCE), "-o", str(directory / name)],
                env={**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
                check=True,
            )

    def get_source_files(self) -> list[str]:
        return [str(BPF_SOURCE)]

    def get_outputs(self) -> list[str]:
        return [str(self.build_lib / BPF_PACKAGE / name) for name in BPF_OBJECTS]

    def get_output_mapping(self) -> dict[str, str]:
        if not self.editable_mode:
            return {}
        return {output: str(BPF_PACKAGE / Path(output).name) for output in self.get_outputs()}


class Build(build):
    sub_commands = [*build.sub_commands, ("build_bpf", None)]  # noqa: RUF012


setup(
    ext_modules=cython_modules(),
    cmdclass={"build": Build, "build_bpf": BuildBpf},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
