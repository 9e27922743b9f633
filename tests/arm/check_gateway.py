"""The aarch64 .deb and wheel each run a gateway under systemd on Debian's arm64 kernel, in QEMU.

`make test-arm` runs this. The guest has no network card, and sees none of this machine's files.
"""

import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from scripts.release import arm_root
from support import require_programs, run_script
from support.fleet import DEPLOY
from support.machine import CHECKOUT, released

pytestmark = pytest.mark.timeout(7200)
each_package = pytest.mark.parametrize("package", ["deb", "wheel"])

PACKAGES = ["?essential", "iproute2", "kmod", "libbpf1", "libsodium23", "linux-image-arm64"]
PACKAGES += ["nftables", "python3", "python3-venv", "systemd"]
UNUSED = re.compile(
    r"\./(boot|usr/share/(doc|locale|man)|usr/lib/linux-image[^/]*)/"
    r"|.*/kernel/(sound|fs|drivers(?!/net/veth))/.*\.ko"
)
RECORDING = CHECKOUT / "tests/samples/recording-1.jsonl"
UNIT = """[Unit]
Requires=basic.target
After=basic.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
ExecStart=/usr/bin/python3 /mnt/in_guest.py
StandardOutput=tty
"""


def add_our_files(tree, root, host_network):
    files, python = tree / "mnt", sysconfig.get_python_version()
    (tree / "etc/systemd/system").mkdir(parents=True)
    (tree / "etc/systemd/system/check.service").write_text(UNIT)
    (tree / "etc/machine-id").write_text(f"{1:032x}\n")
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", tree / "etc" / name)
    download = ["uv", "tool", "run", "pip", "download", "--only-binary=:all:", f"--dest={files}"]
    download += [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_28")]
    wheel = released(f"*-cp{python.replace('.', '')}-*aarch64.whl")
    host_network.run([*download, f"--python-version={python}", str(wheel)], timeout_s=900)
    ours = released("*_arm64.deb"), RECORDING, Path(__file__).with_name("in_guest.py")
    for file in (*ours, *DEPLOY.glob("systemd/warpproxy.*")):
        shutil.copy(file, files)


def pack(tree, archive):
    names = subprocess.check_output(["find", "."], cwd=tree, text=True).splitlines()
    wanted = "\n".join(name for name in names if not UNUSED.match(name)).encode()
    cpio = ["cpio", "--quiet", "--create", "--format=newc", "--owner=0:0"]
    subprocess.run(cpio, cwd=tree, input=wanted, stdout=archive, check=True)


@pytest.fixture(scope="module")
def findings(host_network, tmp_path_factory):
    require_programs("cpio", "qemu-system-aarch64", "uv")
    scratch = tmp_path_factory.mktemp("arm")
    with host_network.entered():
        root = arm_root.unpack(CHECKOUT / "build/arm64/system", PACKAGES, with_dependencies=True)
    add_our_files(scratch / "ours", root, host_network)
    with (scratch / "initrd").open("wb") as archive:
        pack(root, archive)
        pack(scratch / "ours", archive)
    # The guest's clock counts instructions, so its timeouts hold however slow this machine is.
    qemu = "qemu-system-aarch64 -M virt -cpu neoverse-n1 -m 3072 -icount shift=0,sleep=off"
    qemu += f" -nodefaults -nic none -display none -no-reboot -serial file:{scratch}/console"
    boot = "console=ttyAMA0 quiet panic=-1 mitigations=off cryptomgr.notests"
    boot += " rdinit=/lib/systemd/systemd systemd.unit=check.service"
    (kernel,) = root.glob("boot/vmlinuz-*")
    images = ["-kernel", kernel, "-initrd", scratch / "initrd", "-append", boot]
    subprocess.run([*qemu.split(), *images], stdin=subprocess.DEVNULL, check=True)
    (scratch / "initrd").unlink()
    log, _, rest = (scratch / "console").read_text(errors="replace").partition("findings: ")
    print(log)
    found = json.JSONDecoder().raw_decode(rest)[0] if rest else {}
    assert "wheel" in found, f"the guest did not finish: see {scratch}/console"
    assert "Traceback" not in log
    assert found["machine"] == "aarch64"
    return found


@each_package
def test_the_gateway_relays_every_byte_with_the_warp_algorithm(findings, package):
    found = findings[package]
    for sent, arrived in found["transfers"][:2]:
        assert sent == arrived
    (flow,) = found["flows"]
    assert min(flow["bytes_to_server"], flow["bytes_to_client"]) == 8 << 20
    assert 'handshakes_total{outcome="captured"} 1' in found["metrics"]
    assert 'algorithm="warp"' in found["metrics"]
    (far,) = (path for path in found["paths"] if path["peer"] == "10.2.0.2")
    assert 15_000 < far["base_rtt_us"] < 25_000


@each_package
def test_the_flow_outlives_a_handover_and_a_stop_leaves_nothing(findings, package):
    found = findings[package]
    old_pid, new_pid = found["pids"]
    sent, arrived = found["transfers"][2]
    assert new_pid not in (0, old_pid)
    assert sent == arrived
    assert found["filters"] == ""


@each_package
def test_a_recording_replays_as_it_does_here(findings, package):
    here = run_script("warpproxy", "replay", "--json", RECORDING)
    assert findings[package]["replay"] == json.loads(here.stdout)


def test_a_purge_removes_all_that_the_deb_brought(findings):
    assert "/usr/share/man/man1/warpproxy-run.1.gz" in findings["files"]
    assert findings["left"] == []
