"""Groups on the real kernel. `warpbench groups` measures how closely their rates are kept."""

import signal
import time

import pytest

from support import require_root, wait_until
from support.capture import CLIENT, SERVER, everywhere, send_bulk
from warpbench.proxy_process import ProxyProcess

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _ebpf():
    require_root()


def groups_of(proxy: ProxyProcess):
    return {group["name"]: group for group in proxy.get_json("/api/v1/groups")["groups"]}


def seconds_to_send(source, target, size):
    began_s = time.monotonic()
    send_bulk(source, target, size)
    return time.monotonic() - began_s


@pytest.mark.parametrize("version", [4, 6])
def test_a_lan_hosts_uploads_are_capped_and_a_reload_moves_its_live_flow(
    network, tmp_path, version
):
    config = tmp_path / "warpproxy.toml"

    def reload(text, outcome="config reloaded"):
        before = proxy.log.count(outcome)
        config.write_text(text)
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: proxy.log.count(outcome) > before)

    config.write_text("")
    proxy = network.start("gateway", "--config", config)
    client, server = network.connect(network.listen(SERVER[version]))
    send_bulk(client, server)
    assert proxy.get_json("/api/v1/groups")["enforced"] is False

    reload(f'group = [{{name = "007", lan = "{CLIENT[version]}", cap = "8 Mbit/s"}}]')
    wait_until(lambda: send_bulk(client, server, 20_000) or groups_of(proxy)["007"]["flows"])
    assert seconds_to_send(client, server, 1_000_000) > 0.6
    uploaded = groups_of(proxy)["007"]["delivered_bytes"]
    assert uploaded > 800_000
    send_bulk(server, client, 5_000_000)
    assert sum(group["delivered_bytes"] for group in groups_of(proxy).values()) < 3_000_000
    metric = 'warpproxy_group_cap_bytes_per_second{group="007"} 1e+06'
    assert metric in proxy.get("/metrics")[1]

    reload('group = [{name = "007", cap = "1 Mbit/s", guarantee = "2 Mbit/s"}]', "reload refused")
    assert groups_of(proxy)["007"]["cap_bps"] == 8e6

    reload('group = [{name = "007", ports = 9, cap = "64 kbit/s"}]')
    send_bulk(client, server)
    wait_until(lambda: send_bulk(client, server) or groups_of(proxy)["other"]["flows"] == 1)
    assert groups_of(proxy)["007"]["delivered_bytes"] >= uploaded


@everywhere
def test_only_the_far_leg_of_a_connection_is_in_its_ports_group(network, tmp_path, place):
    config = tmp_path / "warpproxy.toml"
    config.write_text('group = [{name = "sync", ports = [873], cap = "8 Mbit/s"}]')
    proxy = network.start(place, "--config", config)
    inside, far = network.connect(network.listen(port=873))
    if place == "inbound":
        inside, far = far, inside
    assert seconds_to_send(inside, far, 1_000_000) > 0.6
    send_bulk(far, inside, 5_000_000)
    groups = groups_of(proxy)
    assert (groups["sync"]["flows"], groups["other"]["flows"]) == (1, 0)
    assert 800_000 < groups["sync"]["delivered_bytes"] < 1_200_000
