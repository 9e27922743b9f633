"""warpproxy ecmp"""

import asyncio
import logging
from ipaddress import ip_network
from itertools import combinations

import click

from warpproxy.ecmp import kernel
from warpproxy.ecmp.gateways import MAX_GATEWAYS, Gateway, Network
from warpproxy.ecmp.watcher import watch

_MAX_NETWORKS = 256


@click.command("ecmp")
@click.option(
    "--route",
    "networks",
    type=ip_network,
    multiple=True,
    metavar="CIDR",
    help="A network that lies beyond the gateways. Repeatable.",
)
@click.option(
    "--via",
    "gateways",
    type=Gateway.parse,
    multiple=True,
    metavar="ADDRESS[,ADDRESS]",
    help="One gateway: its IPv4 address, its IPv6 address, or both. Repeatable.",
)
@click.option(
    "--admin-port",
    type=click.IntRange(1, 65535),
    default=9470,
    show_default=True,
    help="Where each gateway answers /readyz.",
)
@click.option("--remove", is_flag=True, help="Remove the routes and rules, and exit.")
def command(
    networks: tuple[Network, ...], gateways: tuple[Gateway, ...], admin_port: int, remove: bool
) -> None:
    """On a Linux router, spread connections over several gateways.

    Run it on the router on each side of them. When it stops, the routes stay as they are.
    """
    if remove:
        if networks or gateways:
            raise click.UsageError("--remove removes every route: leave out --route and --via.")
        kernel.remove()
        return
    _check(networks, gateways)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(watch(kernel.Router(networks, gateways), gateways, admin_port))


def _check(networks: tuple[Network, ...], gateways: tuple[Gateway, ...]) -> None:
    if not (0 < len(networks) <= _MAX_NETWORKS and 0 < len(gateways) <= MAX_GATEWAYS):
        raise click.UsageError(
            f"Give --route 1 to {_MAX_NETWORKS} times, and --via 1 to {MAX_GATEWAYS} times."
        )
    for one, other in combinations(networks, 2):
        if one.overlaps(other):
            raise click.UsageError(f"{one} and {other} overlap: keep the wider one.")
    for first, second in combinations(gateways, 2):
        if shared := set(first.addresses) & set(second.addresses):
            raise click.UsageError(f"{shared.pop()} is given twice: name each gateway once.")
    for version in {network.version for network in networks}:
        for gateway in gateways:
            if gateway.address(version) is None:
                raise click.UsageError(
                    f"{gateway} has no address for the IPv{version} routes: "
                    "give both, as in --via 10.1.0.11,fd00:1::11."
                )
