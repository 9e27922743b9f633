"""warpproxy reload"""

import click

from warpproxy.errors import WarpproxyError

#: A reload waits for a handover under way, and that for up to a minute.
_TIMEOUT_S = 80


@click.command("reload")
@click.option(
    "--pid",
    type=click.IntRange(1, 2**31 - 1),
    metavar="PID",
    help="The proxy's process, if several run in this network namespace.",
)
def command(pid: int | None) -> None:
    """Make the running proxy read its config again.

    It waits for the outcome, and fails with the cause if the proxy refuses the change.
    """
    from warpproxy import control_socket

    pids = [pid] if pid else control_socket.running_pids()
    if not pids:
        raise WarpproxyError("no proxy runs in this network namespace: run this where it does")
    if len(pids) > 1:
        raise WarpproxyError(
            f"several proxies run here ({', '.join(map(str, pids))}): name one with --pid"
        )
    answer = control_socket.ask_process(pids[0], "reload", _TIMEOUT_S)
    if answer is None:
        raise WarpproxyError(
            f"process {pids[0]} is no proxy in this network namespace, or has just ended: "
            "run this where the proxy runs, or send it SIGHUP"
        )
    if problem := answer.get("problem"):
        raise WarpproxyError(f"reload refused, and the running config stays: {problem}")
    click.echo(f"process {pids[0]} has reloaded its config")
