"""warpproxy replay"""

import json
from dataclasses import asdict
from operator import itemgetter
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
    """Run a recording through the classifier, offline, and list its decisions."""
    from warpproxy.recording.playback import play

    try:
        with file.open("rb") as recording:
            playback = play(recording, str(file))
    except OSError as error:
        raise WarpproxyError(f"cannot read {file}: {error.strerror}") from None
    if playback.damage:
        click.echo(
            f"warpproxy: {file} is not one whole recording ({playback.damage}): "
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
    row = "{:>9}  {:<10}  {:>7}  {:>7}  {:>7}  {:>7}  {:>10}".format
    lines = []
    for point in playback.timeline:
        path = point.status
        delays_us = (path.rtt_us, path.base_rtt_us, path.queue_us, path.jitter_us)
        figures = (*map(duration, delays_us), rate(path.delivery_rate_bps))
        lines.append((point.time_s, row(f"{point.time_s:.3f} s", path.verdict, *figures)))
    lines += [
        (decision.time_s, f"{decision.time_s:7.3f} s  -> {decision.state}: {decision.reason}")
        for decision in playback.decisions
    ]
    if lines:
        click.echo(row("time", "verdict", "rtt", "base", "queue", "jitter", "rate"))
    for _, line in sorted(lines, key=itemgetter(0)):
        click.echo(line)
    if not playback.timeline:
        return
    shares = (f"{name} {share:.0%}" for name, share in playback.verdict_shares.items() if share)
    click.echo(f"Share of the reports: {', '.join(shares)}")
    click.echo(f"At the end: {playback.finding}")
