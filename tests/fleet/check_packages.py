"""What `make release` built, in clean roots with no compiler. `make test-release` runs this."""

import itertools
import json
import os
import shutil
import threading

import pytest

from support import wait_until
from support.capture import Network, converse
from support.fleet import DEPLOY
from support.machine import PYTHONS, Machine, clean_root, download_wheels, released

pytestmark = pytest.mark.timeout(3600)

METRICS = "curl -fsS --noproxy 127.0.0.1 http://127.0.0.1:9470/metrics"
CONFIG = "/etc/warpproxy/warpproxy.toml"


@pytest.fixture
def network(new_namespace):
    with Network(new_namespace, None) as made:
        yield made


@pytest.fixture(params=PYTHONS)
def release(request):
    return request.param


@pytest.fixture
def machine(release, network, host_network):
    """The gateway of `network`."""
    with Machine(clean_root(release, host_network), network.site) as made:
        assert not made.succeeds("command -v cc || command -v gcc || command -v clang")
        yield made
        print(made.run("journalctl --no-pager --lines 40"))


def main_pid(machine):
    return int(machine.run("systemctl show --property MainPID --value warpproxy"))


def package_as(machine, name, version):
    """The built package under another version, in /mnt."""
    shutil.copy(released("*.deb"), machine.shared / name)
    records = "DEBIAN/control usr/lib/warpproxy/lib/*/*/warpproxy-*/METADATA"
    machine.run(
        f"dpkg-deb --raw-extract /mnt/{name} /tmp/{name} && cd /tmp/{name} && "
        f"sed -i 's/^Version: .*/Version: {version}/' {records} && "
        f"dpkg-deb -Znone --build . /mnt/{name}"
    )


def start_gateway(machine, network):
    machine.run(f"sed -i s/eth1/lan0/ {CONFIG} && systemctl enable --now warpproxy")
    return first_connection(network)


def first_connection(network):
    """Returns it, once the proxy relays it with the warp algorithm."""
    ends = network.connect(network.listen())
    converse(*ends)
    metrics = network.site.run(METRICS)
    assert 'handshakes_total{outcome="captured"} 1' in metrics
    assert 'algorithm="warp"' in metrics
    return ends


def test_the_wheel_runs_a_gateway(machine, network, release, host_network):
    machine.install_wheel(PYTHONS[release], host_network)
    for name in ("warpproxy.service", "warpproxy.toml"):
        shutil.copy(DEPLOY / "systemd" / name, machine.shared)
    machine.run(f"install -Dm644 /mnt/warpproxy.toml {CONFIG}")
    machine.run("install -m644 /mnt/warpproxy.service /etc/systemd/system/")
    start_gateway(machine, network)


def test_the_deb_installs_upgrades_under_load_and_goes_without_trace(machine, network):
    package_as(machine, "old.deb", "99.1")
    package_as(machine, "new.deb", "99.2")
    machine.run("dpkg --install /mnt/old.deb")
    assert main_pid(machine) == 0
    client, server = start_gateway(machine, network)
    for end in (client, server):
        end.settimeout(120)

    old_pid = main_pid(machine)
    output = []
    upgrade = threading.Thread(target=lambda: output.append(machine.run("dpkg -i /mnt/new.deb")))
    upgrade.start()
    while upgrade.is_alive():
        converse(client, server)
        upgrade.join(0.02)
    assert "has taken over" in output[0]
    assert main_pid(machine) not in (0, old_pid)
    wait_until(lambda: not machine.succeeds(f"test -d /proc/{old_pid}"), 60)
    converse(client, server)
    metrics = network.site.run(METRICS)
    assert '"99.2"' in metrics
    assert "warpproxy_flows 1.0" in metrics
    assert "lan0" in machine.run(f"cat {CONFIG}")

    # A config that the new version refuses leaves the old process serving.
    serving_pid = main_pid(machine)
    machine.run(f"echo 'nonsense = 1' >>{CONFIG}")
    assert "did not take over" in machine.run("dpkg --install /mnt/new.deb")
    assert main_pid(machine) == serving_pid
    converse(client, server)

    machine.run("dpkg --purge warpproxy")
    converse(client, server)
    assert machine.run("find /etc /usr /var/lib -name '*warpproxy*'") == ""
    assert_nothing_attached(network.site)


def assert_nothing_attached(host):
    assert host.run("nft list ruleset") == ""
    for device, hook in itertools.product(("lo", "lan0"), ("ingress", "egress")):
        assert host.run(f"tc filter show dev {device} {hook}") == ""


def test_the_deb_restarts_version_0_2_0_and_the_unit_outlives_a_crash(machine, network):
    """OLD_DEB names the real 0.2.0. Without it, this build stands in under that version."""
    if real := os.environ.get("OLD_DEB"):
        shutil.copy(real, machine.shared / "old.deb")
    else:
        package_as(machine, "old.deb", "0.2.0")
    package_as(machine, "new.deb", "99.1")
    rules = network.site.run("ip rule")
    machine.run("dpkg --install /mnt/old.deb")
    machine.run(f"echo 'max_held_syns = 100' >>{CONFIG}")
    for end in start_gateway(machine, network):
        end.close()

    old_pid = main_pid(machine)
    assert "drained and restarted" in machine.run("dpkg --install /mnt/new.deb")
    assert main_pid(machine) not in (0, old_pid)
    assert '"99.1"' in network.site.run(METRICS)
    assert network.site.run("ip rule") == rules
    assert "Traceback" not in machine.run("journalctl --no-pager --unit warpproxy")
    ends = first_connection(network)
    machine.run(f"echo 'nonsense = 1' >>{CONFIG}")
    assert not machine.succeeds("systemctl reload warpproxy")
    machine.run(f"sed -i /nonsense/d {CONFIG} && systemctl reload warpproxy")

    killed_pid = main_pid(machine)
    machine.run(f"kill -KILL {killed_pid}")
    wait_until(lambda: main_pid(machine) not in (0, killed_pid), 60)
    wait_until(lambda: machine.succeeds("systemctl is-active warpproxy"), 60)
    converse(*ends)
    first_connection(network)
    machine.run("systemctl stop warpproxy")
    assert not machine.succeeds("systemctl is-failed warpproxy")
    assert_nothing_attached(network.site)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_each_wheel_runs_the_demo_on_ebpf(python, host_network, own_namespace, tmp_path):
    name = download_wheels(python, tmp_path, host_network)
    host_network.run(f"uv venv --no-project --python {python} {tmp_path}/venv", timeout_s=900)
    install = f"uv pip install --python {tmp_path}/venv --no-index --find-links {tmp_path}"
    own_namespace.run(f"{install} {tmp_path / name}")
    results = tmp_path / "demo.json"
    own_namespace.run(f"{tmp_path}/venv/bin/warpbench demo -d 0.7 -o {results}", timeout_s=900)
    ours = [run for run in json.loads(results.read_text())["runs"] if run["contender"] == "warp"]
    assert ours
    for run in ours:
        assert [name[:4] for name in run["algorithms"]] == ["warp"]
        assert run["figures"]["goodput_mbps"] > 0
