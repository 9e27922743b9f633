"""Which connections are captured, and how that changes on SIGHUP."""

import signal

import pytest

from support import wait_until
from support.capture import CLIENT, SERVER, converse, run_in


@pytest.mark.parametrize("place", ["gateway", "inbound"])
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
    flow = network.connect(listeners[0])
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
    converse(*flow)


def test_observe_only_captures_and_changes_nothing_else(network):
    proxy = network.start("gateway", "--observe-only")
    assert network.is_captured(proxy, network.listen())
    sockets = network.site.run(f"ss -Htnio dst {SERVER[4]}").split()
    assert "ts" in sockets
    assert not any(word.startswith("warp") for word in sockets)
