"""One .deb for every Debian and Ubuntu whose python3 has a wheel.

/usr/lib/warpproxy is a virtual environment on /usr/bin/python3, with the locked dependencies for
each version of Python. So the package outlives an upgrade of the distribution.
"""

import hashlib
import os
import subprocess
import tomllib
from collections.abc import Mapping
from pathlib import Path
from string import Template

from . import help_files
from .wheels import MANYLINUX, ROOT

_HOME = "usr/lib/warpproxy"
_DEPLOY = ROOT / "deploy"
_EXAMPLES = (
    *("ecmp/*.conf", "grafana/*", "keepalived/*", "nftables/*", "prometheus/*", "wireguard/*"),
    "*/90-*",
)
_UNITS = ("systemd/warpproxy.service", "ecmp/warpproxy-ecmp.service")
_CONFIGS = {
    "etc/warpproxy/warpproxy.toml": "systemd/warpproxy.toml",
    "etc/needrestart/conf.d/warpproxy.conf": "debian/needrestart.conf",
}
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def build(wheels: Mapping[str, Path], machine: str, scratch: Path) -> Path:
    """`wheels` is by Python version, oldest first."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tree = scratch / "deb"
    _add_environment(tree / _HOME, wheels, machine, scratch)
    for name, target in project["scripts"].items():
        module, function = target.split(":")
        script = f"#!/{_HOME}/bin/python -I\nfrom {module} import {function}\n\n{function}()\n"
        _write(tree / "usr/bin" / name, script, 0o755)
    for unit in map(_DEPLOY.joinpath, _UNITS):
        text = unit.read_text().replace("/opt/warpproxy/bin/", "/usr/bin/")
        _write(tree / "usr/lib/systemd/system" / unit.name, text)
    for config, source in _CONFIGS.items():
        _write(tree / config, (_DEPLOY / source).read_text())
    help_files.write(tree / "usr/share")
    for example in (file for pattern in _EXAMPLES for file in _DEPLOY.glob(pattern)):
        _write(
            tree / "usr/share/warpproxy" / example.name, example.read_text(), example.stat().st_mode
        )
    for source, name in (("LICENSE", "copyright"), ("CHANGELOG.md", "changelog")):
        _write(tree / "usr/share/doc/warpproxy" / name, (ROOT / source).read_text())
    _add_control(tree, project["version"], machine, list(wheels))
    for path in (tree, *tree.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    subprocess.run(["dpkg-deb", "--root-owner-group", "-z2", "--build", tree, scratch], check=True)
    (package,) = scratch.glob("*.deb")
    return package


def _add_environment(home: Path, wheels: Mapping[str, Path], machine: str, scratch: Path) -> None:
    locked = scratch / "requirements.txt"
    export = ["uv", "export", "-q", "--frozen", "--no-default-groups", "--no-emit-project"]
    subprocess.run([*export, "-o", locked], cwd=ROOT, check=True)
    for python, wheel in wheels.items():
        site = home / f"lib/python{python}/site-packages"
        install = ["uv", "pip", "install", "-q", "--no-config", "--no-deps", "--link-mode=copy"]
        install += ["--only-binary=:all:", f"--python-version={python}"]
        install += [f"--python-platform={machine}-{MANYLINUX}", f"--target={site}"]
        subprocess.run([*install, "-r", locked, wheel], check=True)
        # These name the build machine's paths.
        for file in (*site.glob("bin/*"), *site.glob("*.dist-info/direct_url.json")):
            file.unlink()
    _link_equal_files(home)
    _write(home / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    (home / "bin").mkdir()
    (home / "bin/python").symlink_to("/usr/bin/python3")


def _link_equal_files(directory: Path) -> None:
    first: dict[bytes, Path] = {}
    for file in sorted(path for path in directory.rglob("*") if path.is_file()):
        original = first.setdefault(hashlib.sha256(file.read_bytes()).digest(), file)
        if original != file:
            file.unlink()
            os.link(original, file)


def _add_control(tree: Path, version: str, machine: str, pythons: list[str]) -> None:
    control = Template((_DEPLOY / "debian/control").read_text()).substitute(
        version=version,
        architecture=ARCHITECTURES[machine],
        size_kb=subprocess.check_output(["du", "-sk", tree], text=True).split()[0],
        first_python=pythons[0],
        too_new_python=f"3.{int(pythons[-1].split('.')[1]) + 1}",
    )
    _write(tree / "DEBIAN/control", control)
    _write(tree / "DEBIAN/conffiles", "".join(f"/{config}\n" for config in _CONFIGS))
    for name in ("postinst", "prerm", "postrm"):
        _write(tree / "DEBIAN" / name, (_DEPLOY / "debian" / name).read_text(), 0o755)


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
