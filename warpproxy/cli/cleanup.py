"""warpproxy cleanup"""

import click


@click.command("cleanup")
def command() -> None:
    """Remove what killed proxies left in this network namespace. Running ones keep theirs."""
    from warpproxy.capture import leftovers
    from warpproxy.congestion import remove_stale

    removed = leftovers.remove()
    removed += (f"the eBPF algorithm {name}" for name in remove_stale())
    click.echo("\n".join(f"removed {what}" for what in removed) or "nothing to remove")
