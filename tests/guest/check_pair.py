"""A pair that carries the kernel's own ESP. It needs a kernel with ESP, so it is run by name:

scripts/guest.sh --virtual-time .venv/bin/pytest tests/guest/check_pair.py
"""

import pytest

from support.capture import CLIENT, SITE_WAN
from support.pair_sites import FAR_HOST, HUB, Flow, Sites
from warpbench.topologies.sites import events
from warpbench.topologies.tunnels import TunnelEnd, ipsec


@pytest.mark.timeout(900)
def test_esp_is_repaired_between_hosts_and_between_the_gateways(own_namespace, tmp_path):
    sites = Sites(tmp_path)
    with sites.lasting, sites:
        sites.provider.ip(f"route replace fd00:1::/64 via {SITE_WAN[6]}")
        sites.provider.ip(f"route replace 10.1.0.0/24 via {SITE_WAN[4]}")
        ipsec(
            TunnelEnd(sites.client, CLIENT[6], CLIENT[6]),
            TunnelEnd(sites.far_host, FAR_HOST[6], FAR_HOST[6]),
        )
        ipsec(
            TunnelEnd(sites.site, SITE_WAN[4], CLIENT[4]), TunnelEnd(sites.hub, HUB[4], FAR_HOST[4])
        )
        sites.impair(
            "meta l4proto { 17, 50 } numgen inc mod 31 == 30 drop", "udp dport 7000-7999 drop"
        )
        sites.pair()
        for version in (6, 4):
            flow, before = Flow(sites, version), events(sites.hub_proxy, "pair")["repaired"]
            flow.wait_for_repair()
            flow.wait_for_repair(is_answer=True)
            assert events(sites.hub_proxy, "pair")["repaired"] > before
