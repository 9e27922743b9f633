"""warpproxy replay"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from warpproxy.errors import WarpproxyError

if TYPE_CHECKING:
    from warpproxy.recording.playback import Playback


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(file: Path, as_json: bool) -> None:
    """Run a recording through the classifier, offline."""
    from warpproxy.recording.playback import play

    try:
        with file.open("rb") as recording:
            playback = play(recording, str(file))
    except OSError as error:
        raise WarpproxyError(f"cannot read {file}: {error.strerror}") from None
    if playback.damage:
        click.echo(
            f"warpproxy: {file} is incomplete ({playback.damage}): "
            f"replayed the {playback.reports} whole reports before that",
            err=True,
        )
    if playback.lost_reports:
        click.echo(
            f"warpproxy: {playback.lost_reports} reports were lost while recording", err=True
        )
    if as_json:
        click.echo(json.dumps(asdict(playback) | {"complete": not playback.damage}, indent=2))
    else:
        _print(playback)


def _print(playback: "Playback") -> None:
    from warpproxy.diagnosis.units import duration, rate

    click.echo(
        f"{playback.peer}: {playback.reports} reports over {playback.duration_s:.1f} s, "
        f"recorded at {playback.started} by warpproxy {playback.release} ({playback.algorithm})"
    )
    if not playback.timeline:
        return
    row = "{:>9}  {:<10}  {:>7}  {:>7}  {:>7}  {:>7}  {:>10}".format
    click.echo(row("time", "verdict", "rtt", "base", "queue", "jitter", "rate"))
    for point in playback.timeline:
        path = point.status
        delays_us = (path.rtt_us, path.base_rtt_us, path.queue_us, path.jitter_us)
        delivery = rate(path.delivery_rate_bps)
        click.echo(row(f"{point.time_s:.3f} s", path.verdict, *map(duration, delays_us), delivery))
    shares = (f"{name} {share:.0%}" for name, share in playback.verdict_shares.items() if share)
    click.echo(f"Share of the reports: {', '.join(shares)}")
    click.echo(f"At the end: {playback.finding}")
