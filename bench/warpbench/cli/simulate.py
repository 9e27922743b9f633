"""`warpbench simulate`."""

from pathlib import Path
from typing import Any

import click

from warpbench.cli import options
from warpbench.cli.choice import Choice
from warpbench.cli.measure import check_targets_met, play
from warpbench.contenders import DIRECT, JUDGED
from warpbench.report.summary import verdict_tables
from warpbench.report.terminal import show_tables


@click.command("simulate")
@options.of_scenarios
@click.option("--verdicts", is_flag=True, help="Score the verdicts against the true queue.")
@click.option(
    "--force-verdict",
    "forced_verdict",
    type=click.Choice(["jitter", "congestion"]),
    help="Take all delay and loss for this, to show what the classifier is worth.",
)
@click.option("--baselines", is_flag=True, help="Play CUBIC and BBR on every row.")
@options.output
@options.check
def command(
    verdicts: bool, baselines: bool, jobs: int, output: Path | None, check: bool, **choice: Any
) -> None:
    """Play scenarios in the simulator, without a kernel or root.

    SOURCE is a TOML file or a bundled set, as for `run`. Default: scorecard.
    """
    choice |= {"contenders": (JUDGED, *DIRECT)} if baselines else {"minimal": True}
    results = play(Choice(simulated=True, **choice), output, jobs=jobs)
    if verdicts:
        show_tables(verdict_tables(results))
    if check:
        check_targets_met(results)
