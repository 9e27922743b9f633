"""warpproxy doctor"""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from warpproxy.cli.settings import config_options
from warpproxy.errors import WarpproxyError

if TYPE_CHECKING:
    from warpproxy.config import Config, ConfigSources
    from warpproxy.doctor.finding import Finding

FORMAT_VERSION = 1
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@config_options
def command(sources: "ConfigSources", as_json: bool) -> None:
    """Check this host, and any gateway or sidecar that runs here, and say how to fix what is wrong.

    Give it the flags or the config of `run`. Exits with 1 if a check fails, and not for a warning.
    """
    findings = list(_examine(sources.load()))
    if as_json:
        rows = [dataclasses.asdict(finding) for finding in findings]
        click.echo(json.dumps({"version": FORMAT_VERSION, "findings": rows}, indent=2))
    else:
        for finding in findings:
            status = click.style(f"{finding.status:4}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.check:12}  {_printable(finding.detail)}")
            if finding.fix:
                click.echo(f"{'':20}fix: {_printable(finding.fix)}")
    if any(finding.status == "fail" for finding in findings):
        raise click.exceptions.Exit(1)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def _examine(config: "Config") -> Iterator["Finding"]:
    from warpproxy.capture import control
    from warpproxy.doctor import downloads, host, neighbours, network, packets, running
    from warpproxy.doctor.finding import Finding, Status

    if config.is_passive:
        yield _watching(config)
        yield from network.shadowed_entries(config.capture)
        yield from running.bystanders()
        yield from network.left_behind()
        return
    yield host.kernel(config)
    yield host.btf(config)
    yield host.capabilities(config)
    yield _ebpf(config)
    yield host.nftables(config)
    yield from host.limits()
    yield host.clock()
    yield from network.shadowed_entries(config.capture)

    yield from running.bystanders()
    proxies = {}
    for proxy in control.running_proxies():
        try:
            if status := control.ask(proxy, "status"):
                proxies[proxy] = status
        except WarpproxyError as error:
            yield Finding("capture", Status.FAIL, *str(error).rsplit(": ", 1))
    # Without flags of its own, it checks what the proxy here does.
    captures = [config.capture.gateway] if config.capture.is_on else []
    for lans in captures or [status["gateway"] for status in proxies.values()]:
        yield from network.interfaces(lans)
    if captures or proxies:
        yield network.legs()
    yield from neighbours.cluster_ips(config.capture)
    if config.forward or not (captures or proxies):
        yield from neighbours.route_algorithms()
    for proxy, status in proxies.items():
        yield from running.capture(status)
        yield from packets.running(control.ask(proxy, "packets"))
        yield from downloads.running(control.ask(proxy, "downlink"))
    yield from network.left_behind()


def _watching(config: "Config") -> "Finding":
    from warpproxy.capture import links
    from warpproxy.doctor.finding import Finding, Status
    from warpproxy.watch.tap import Tap

    try:
        links.require_lans(config.capture.gateway)
        Tap().close()
    except WarpproxyError as error:
        cause, _, fix = str(error).rpartition(": ")
        return Finding("watching", Status.FAIL, cause, fix)
    detail = "this host can watch; leave out --observe-only to check it for carrying traffic"
    return Finding("watching", Status.OK, detail)


def _ebpf(config: "Config") -> "Finding":
    from warpproxy.congestion import CongestionControl
    from warpproxy.doctor.finding import Finding, Status

    try:
        CongestionControl("warp").close()
    except WarpproxyError as error:
        status = Status.FAIL if config.congestion == "warp" else Status.WARN
        cause, _, fix = str(error).rpartition(": ")
        return Finding("eBPF", status, cause or fix, fix if cause else "see the checks above")
    return Finding("eBPF", Status.OK, "the warp algorithm loads")
