"""`warpproxy doctor` names what is wrong, with a fix, and stops naming it once it is fixed."""

import json

import pytest

from support.capture import (
    SERVER,
    chain,
    converse,
    kernel_state,
    run_in,
    without_capabilities,
)
from warpproxy.doctor import packets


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
    killed = network.start("gateway")
    killed.process.kill()
    killed.process.wait()
    site.sysctl({"net.ipv4.ip_forward": 0, "net.ipv6.conf.all.forwarding": 0})
    site.sysctl({"net.ipv4.tcp_wmem": "4096 16384 1048576"})
    site.run("tc qdisc add dev wan0 ingress")
    chain(site, "output", "drop")
    checks = ("kernel", "forwarding", "buffers", "lo", "leftovers", "policy", "interfaces")
    before = kernel_state(site)
    policy = ("--accelerate", "10.1.0.0/16:80", "--bypass", "10.0.0.0/8")
    findings = doctor(site, "--gateway", "lan0", "--gateway", "wan0", *policy)
    assert kernel_state(site) == before
    assert verdicts(findings, *checks) == {
        "kernel": ["ok"],
        "forwarding": ["fail"],
        "buffers": ["ok"],
        "lo": ["fail"],
        "leftovers": ["warn"],
        "policy": ["warn"],
        "interfaces": ["fail"],
    }

    site.run(next(each["fix"] for each in findings if each["check"] == "forwarding"))
    site.run("nft flush ruleset")
    run_in(site, "cleanup")
    after = verdicts(doctor(site, "--gateway", "lan0"), *checks)
    assert {status for statuses in after.values() for status in statuses} == {"ok"}


@pytest.mark.slow
def test_without_privileges(network):
    dropped = without_capabilities("net_admin", "bpf", "sys_admin")
    network.site.sysctl({"net.ipv4.tcp_wmem": "4096 16384 1048576"})
    findings = doctor(network.site, "--sidecar", before=dropped)
    (buffers,) = (each for each in findings if each["check"] == "buffers")
    assert "tcp_wmem='4096 16384 33554432'" in buffers["fix"]
    assert verdicts(findings, "capabilities", "kernel", "nftables", "eBPF") == {
        "capabilities": ["fail"],
        "kernel": ["fail"],
        "nftables": ["warn"],
        "eBPF": ["warn"],
    }
    killed = network.start("gateway")
    killed.process.kill()
    killed.process.wait()
    cleanup = run_in(network.site, "cleanup", before=dropped)
    assert (cleanup.returncode, cleanup.stderr.count("\n")) == (1, 1)
    assert "CAP_NET_ADMIN" in cleanup.stderr


@pytest.mark.slow
def test_it_asks_a_running_proxy_and_names_a_routes_algorithm(network):
    network.start("gateway")
    assert verdicts(doctor(network.site), "capture") == {"capture": ["warn"]}
    flow = network.flow(network.listen())
    network.site.ip(f"route add {SERVER[4]} via {SERVER[4]} congctl cubic")
    done = run_in(network.site, "doctor", "--forward", f"127.0.0.1:80={SERVER[4]}:80")
    assert "has captured 1 of 1 connections" in done.stdout
    assert f"replaces ours for --forward: {SERVER[4]}/32 (cubic)" in done.stdout
    assert done.stderr == ""
    converse(*flow)


def test_a_few_packets_past_a_bound_are_no_reason_for_more_gateways():
    def fixes(state, over_limit):
        services = {"downloads": {"packets": 50_000, "over_limit": over_limit}}
        status = {"state": state, "problem": None, "problems": {}, "services": services}
        return [finding.fix for finding in packets.running(status) if finding.fix]

    assert fixes("active", 300) == []
    assert fixes("active", 3000) == ["--bypass the peers that need no repair"]
    assert "more gateways" in fixes("overloaded", 0)[0]
