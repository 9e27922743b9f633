"""warpproxy cleanup"""

import click


@click.command("cleanup")
def command() -> None:
    """Remove what killed proxies left in this network namespace. Running ones keep theirs."""
    from warpproxy.capture import leftovers

    removed = leftovers.remove()
    click.echo("\n".join(f"removed {what}" for what in removed) or "nothing to remove")
