"""What `make release` built, in clean roots with no compiler. `make test-release` runs this."""

import json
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


def start_gateway(machine, network):
    """Returns a connection that it relays with the warp algorithm."""
    machine.run(f"sed -i s/eth1/lan0/ {CONFIG} && systemctl enable --now warpproxy")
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
    shutil.copy(released("*.deb"), machine.shared / "old.deb")
    machine.run(
        "dpkg-deb --raw-extract /mnt/old.deb /tmp/new && "
        "sed -i '/^Version/s/$/+1/' /tmp/new/DEBIAN/control && "
        "sed -i '/^Version/s/$/+1/' /tmp/new/usr/lib/warpproxy/lib/*/*/warpproxy-*/METADATA && "
        "dpkg-deb -Znone --build /tmp/new /mnt/new.deb"
    )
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
    assert '+1"' in network.site.run(METRICS)
    assert "lan0" in machine.run(f"cat {CONFIG}")

    # A config that the new version refuses leaves the old process serving.
    serving_pid = main_pid(machine)
    machine.run(f"echo 'nonsense = 1' >>{CONFIG}")
    assert "did not take over" in machine.run("dpkg --install /mnt/new.deb")
    assert main_pid(machine) == serving_pid
    converse(client, server)

    client.close()
    server.close()
    machine.run("dpkg --purge warpproxy")
    assert machine.run("find /etc /usr /var/lib -name '*warpproxy*'") == ""
    assert network.site.run("nft list ruleset") == ""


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
