"""Which connections are captured, and how that changes on SIGHUP."""

import signal

import pytest

from support import wait_until
from support.capture import CLIENT, SERVER, converse, has_timestamps, outcomes, run_in


def is_carried(proxy, pair):
    flows = proxy.get_json("/api/v1/flows?limit=1000")["flows"]
    return "{}:{}".format(*pair[0].getsockname()) in {flow["client"] for flow in flows}


@pytest.mark.parametrize("place", ["gateway", "inbound"])
@pytest.mark.slow
def test_sighup_changes_the_policy_and_a_bad_file_does_not(network, place, tmp_path):
    config = tmp_path / "warpproxy.toml"
    config.write_text(f"""[capture]
        accelerate = ["{CLIENT[4]}", "[fd00::/8]:8000-8001", "192.0.2.0/24"]
        bypass = [":8001", "{SERVER[4]}:8002"]""")
    proxy = network.start(place, "--config", config)
    cases = [(4, 8000), (4, 8001), (4, 8002), (6, 8000), (6, 8001), (6, 8002), (4, 179)]
    listeners = [network.listen(SERVER[version], port) for version, port in cases]

    def captures():
        return [int(network.is_captured(proxy, listener)) for listener in listeners]

    def reload(text, expected):
        config.write_text(text)
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: expected in proxy.log, what=expected)

    # A sidecar's own address selects nothing.
    first = [1, 0, int(place == "inbound"), 1, 0, 0, 0]
    assert captures() == first
    bypassed, kept = network.flow(listeners[0]), network.flow(network.listen(SERVER[4], 8003))
    unused = [
        line
        for line in run_in(network.host_of(place), "doctor").stdout.splitlines()
        if "192.0.2.0/24" in line
    ]
    assert len(unused) == 1
    assert ":8001" not in unused[0]

    reload('[capture]\nbypass = ["10.0.0.1/8"]', "reload refused")
    assert captures() == first
    reload('[capture]\nbypass = [":8000"]\ndefault_bypass = false', "config reloaded")
    assert captures() == [0, 1, 1, 0, 1, 1, 1]
    # A flow that the new policy does not take is let go at its next packet.
    converse(*bypassed)
    wait_until(lambda: not is_carried(proxy, bypassed))
    converse(*bypassed)
    converse(*kept)
    assert is_carried(proxy, kept)


def test_strip_turns_timestamps_off_for_one_network(network, tmp_path):
    config = tmp_path / "warpproxy.toml"
    config.write_text(f'[[path]]\nnetwork = "{SERVER[6]}"\ntimestamps = "strip"')
    proxy = network.start("gateway", "--config", config)
    for version, host in SERVER.items():
        assert {*map(has_timestamps, network.flow(network.listen(host)))} == {version == 4}
    assert outcomes(proxy) == {"captured": 2}
    assert proxy.get_json("/api/v1/status")["stripping_timestamps"]


def test_what_the_operator_has_capped_is_never_held_out(network, tmp_path):
    config = tmp_path / "warpproxy.toml"
    config.write_text(f'[[group]]\nname = "a"\nlan = ["{CLIENT[4]}"]\ncap = "200 Mbit/s"')
    proxy = network.start("gateway", "--config", config, "--holdout", "100")
    for host in SERVER.values():
        network.flow(network.listen(host))
    assert outcomes(proxy) == {"captured": 1, "held_out": 1}
    coverage = proxy.get_json("/api/v1/coverage")
    assert coverage["connections"]["carried"] == coverage["connections"]["direct"]["held_out"] == 1
    assert min(coverage["bytes"]["carried"], coverage["bytes"]["direct"]["held_out"]) >= 40_000
    assert not proxy.get_json("/api/v1/status")["stripping_timestamps"]
