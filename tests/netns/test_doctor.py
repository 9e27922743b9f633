"""`warpproxy doctor` names what is wrong, with a fix, and stops naming it once it is fixed."""

import json

import pytest

from support.capture import (
    CLIENT,
    SERVER,
    chain,
    converse,
    counted,
    kernel_state,
    run_in,
    without_capabilities,
)

NAT = """table inet nat { chain post { type nat hook postrouting priority srcnat;
    iifname lan0 masquerade; }; chain out { type filter hook output priority 0; policy drop;
    oif lo accept; }; }"""


def doctor(namespace, *arguments, **options):
    done = run_in(namespace, "doctor", "--json", *arguments, **options)
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == any(finding["status"] == "fail" for finding in findings)
    assert all(bool(finding["fix"]) == (finding["status"] != "ok") for finding in findings)
    return findings


def verdicts(findings, *checks):
    return {check: [f["status"] for f in findings if f["check"] == check] for check in checks}


def test_its_fixes_fix(network):
    site = network.site
    site.sysctl({"net.ipv4.ip_forward": 0, "net.ipv6.conf.all.forwarding": 0})
    site.sysctl({"net.ipv4.tcp_wmem": "4096 16384 1048576", "net.ipv4.tcp_syncookies": 2})
    site.run("nft -f -", stdin=NAT)
    site.ip("rule add pref 100 fwmark 0x77400040 lookup 947000")
    checks = ("forwarding", "buffers", "SYN cookies", "firewall", "leftovers", "policy", "nftables")
    before = kernel_state(site)
    policy = ("--accelerate", "10.1.0.0/16:80", "--bypass", "10.0.0.0/8")
    findings = doctor(site, "--gateway", "lan0", *policy)
    assert kernel_state(site) == before
    assert verdicts(findings, *checks) == {
        "forwarding": ["fail"],
        "buffers": ["ok"],
        "SYN cookies": ["fail"],
        "firewall": ["warn", "warn"],
        "leftovers": ["warn"],
        "policy": ["warn"],
        "nftables": ["ok"],
    }

    for finding in findings:
        if finding["check"] in ("forwarding", "SYN cookies"):
            site.run(finding["fix"])
    site.run("nft flush ruleset")
    run_in(site, "cleanup")
    after = verdicts(doctor(site, "--gateway", "lan0"), *checks)
    assert {status for statuses in after.values() for status in statuses} == {"ok"}


def test_without_privileges(network):
    dropped = without_capabilities("net_admin", "bpf", "sys_admin")
    network.site.sysctl({"net.ipv4.tcp_wmem": "4096 16384 1048576"})
    findings = doctor(network.site, "--sidecar", before=dropped)
    (buffers,) = (each for each in findings if each["check"] == "buffers")
    assert "tcp_wmem='4096 16384 33554432'" in buffers["fix"]
    assert verdicts(findings, "capabilities", "nftables", "eBPF") == {
        "capabilities": ["fail"],
        "nftables": ["fail"],
        "eBPF": ["warn"],
    }
    cleanup = run_in(network.site, "cleanup", before=dropped)
    assert (cleanup.returncode, cleanup.stderr.count("\n")) == (1, 1)
    assert "CAP_NET_ADMIN" in cleanup.stderr


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_a_real_connection_proves_capture_and_shows_where_it_stops(network, place):
    host = network.host_of(place)
    is_gateway = place == "gateway"
    # Beside a proxy, whose flow must not notice, and whose mode it takes.
    network.start(place)
    flow = network.connect(network.listen())
    for other in {network.client, network.site, network.server} - {host}:
        chain(
            other,
            "prerouting",
            'tcp dport 443 counter comment "to"',
            'tcp sport 443 counter comment "from"',
        )
    findings = doctor(host)
    assert verdicts(findings, "connection") == {"connection": ["ok", "ok"]}, findings
    converse(*flow)

    if is_gateway:
        chain(host, "input", "iifname lan0 meta nfproto ipv4 drop")
        chain(host, "output", "oifname wan0 ip6 nexthdr 6 drop")
        chain(host, "forward", "ip saddr 10.1.0.0/24 limit rate over 1 mbytes/second drop")
        expected = [("fail", "client's ACK"), ("warn", "drops our SYN")]
    else:
        chain(
            host, "prerouting", f"iifname != eth0 ip daddr {CLIENT[4]} fib saddr type != local drop"
        )
        chain(host, "output", "meta nfproto ipv6 tcp dport 443 drop")
        expected = [("warn", "drops our handshake"), ("warn", "not proven")]
    chain(host, "output", "meta mark & 0x10000 == 0x10000 accept", priority=5)
    host.ip(f"route add {SERVER[4]} via {SERVER[4] if is_gateway else '10.1.0.1'} congctl cubic")
    findings = doctor(host)
    proofs = [each for each in findings if each["check"] == "connection"]
    for finding, (status, words) in zip(proofs, expected, strict=True):
        assert (finding["status"], words in finding["detail"]) == (status, True)
    assert verdicts(findings, "marks", "congctl", "forward") == {
        "marks": ["warn"],
        "congctl": ["warn"],
        "forward": ["warn"] if is_gateway else [],
    }
    for other in {network.client, network.site, network.server} - {host}:
        assert counted(other) == {"to": 0, "from": 0}
