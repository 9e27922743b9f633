"""A clean Debian, booted with systemd in namespaces of its own. It cannot change the host:

its files are a throw-away overlay, it sees only a cgroup made for it, and the kernel's global
settings are read-only.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from support import require, require_programs, require_root, wait_until

CHECKOUT = Path(__file__).parents[2]
DIST = Path(os.environ.get("DIST") or CHECKOUT / "dist")
#: What the manual asks for, an init system, and no compiler.
PACKAGES = "systemd,python3,python3-venv,libbpf1,libnftables1"
PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"


def clean_root(release, host_network):
    """Made once, and kept."""
    root = CHECKOUT / ".tools" / "roots" / release
    if not root.exists():
        require_programs("debootstrap")
        partial = root.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        options = ["--variant=minbase", f"--include={PACKAGES}", release, str(partial)]
        host_network.run(["unshare", "--mount", "debootstrap", *options], timeout_s=1800)
        shutil.rmtree(partial / "var/cache/apt/archives")
        partial.rename(root)
    return root


def released(pattern):
    found = sorted(DIST.glob(pattern), key=lambda file: file.stat().st_mtime)
    require(found, f"needs {pattern} in {DIST}: make release")
    return found[-1]


def download_wheels(python, directory, host_network):
    """Ours, and those that it depends on. No source archive will do."""
    wheel = released(f"*-cp{python.replace('.', '')}-*.whl")
    options = ["--only-binary=:all:", f"--python-version={python}", f"--dest={directory}"]
    host_network.run(["uv", "tool", "run", "pip", "download", *options, str(wheel)], timeout_s=900)
    return wheel.name


class Machine(ExitStack):
    """`shared` is at /mnt inside. `tools` maps more of its directories to the host's, read-only."""

    def __init__(self, root, network, tools=None):
        super().__init__()
        require_root()
        self.network = network
        try:
            scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self.shared = scratch / "shared"
            self.shared.mkdir()
            self._boot(root, scratch, tools or {})
        except BaseException:
            self.close()
            raise

    def _boot(self, root, scratch, tools):
        hierarchy = self.network.run("findmnt -n -t cgroup2 -o TARGET").split()[0]
        cgroup = Path(tempfile.mkdtemp(prefix="warpproxy-test-", dir=hierarchy))
        self.callback(_remove_cgroup, cgroup)
        script = Path(__file__).with_name("boot.sh")
        binds = [str(word) for inside, outside in tools.items() for word in (outside, inside)]
        namespaces = "--mount --pid --ipc --uts --cgroup --kill-child"
        enter = f'echo $$ >{cgroup}/cgroup.procs && exec unshare {namespaces} sh "$@"'
        outer = self.network.spawn(
            ["sh", "-c", enter, "sh", str(script), str(root), str(scratch), *binds],
            env={"PATH": _PATH, "container": "test"},
            stdin=subprocess.DEVNULL,
        )
        self.callback(outer.wait)
        self.callback((cgroup / "cgroup.kill").write_text, "1")
        init = cgroup / "init.scope" / "cgroup.procs"
        # Until systemd has moved there, its namespace may still show the host's files.
        wait_until(lambda: init.exists() and init.read_text(), 120, "systemd to start")
        (self.pid,) = self.network.run(f"pgrep -P {outer.pid}").split()
        wait_until(lambda: self.succeeds("systemctl is-active basic.target"), 120, "the boot")

    def attempt(self, script, timeout_s=600):
        return subprocess.run(
            [shutil.which("nsenter"), "--all", "--target", self.pid, "sh", "-ec", script],
            env={"PATH": _PATH, "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )

    def succeeds(self, script):
        return self.attempt(script).returncode == 0

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, f"{script}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done.stdout + done.stderr

    def install_wheel(self, python, host_network):
        """Where the manual and the image put it."""
        name = download_wheels(python, self.shared / "wheels", host_network)
        self.run("python3 -m venv /opt/warpproxy")
        self.run(f"/opt/warpproxy/bin/pip install --no-index -f /mnt/wheels /mnt/wheels/{name}")


def _remove_cgroup(cgroup):
    def is_removed():
        for directory, _, _ in os.walk(cgroup, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)
        return not cgroup.exists()

    wait_until(is_removed, 60, "the machine's processes to end")
