"""`warpbench run`."""

from pathlib import Path
from typing import Any

import click

from warpbench.cli import options
from warpbench.cli.choice import Choice
from warpbench.cli.measure import default_output, play
from warpbench.scenario import bundled_names


@click.command("run", epilog=f"Bundled sets: {', '.join(bundled_names())}.")
@options.of_scenarios
@options.contenders
@click.option("--minimal", is_flag=True, help="Only warp, and the baselines that targets name.")
@options.link_kind
@click.option("--gateway", is_flag=True, help="Upload through a gateway, not through --forward.")
@options.proxy_arguments
@options.repeatable("--proxy-env", "proxy_environment", "NAME=VALUE", "One more variable for it.")
@options.number("--retries", 0, 10, 0, "Repeats of a run in which the emulator fell behind.")
@options.output
@click.option("--resume", is_flag=True, help="Keep the runs that --output has, and add the rest.")
@options.check
def command(
    jobs: int, retries: int, output: Path | None, resume: bool, check: bool, **choice: Any
) -> None:
    """Run scenarios and hold them against their targets.

    SOURCE is a TOML file or a bundled set. Default: scorecard.
    """
    if resume and not output:
        raise click.UsageError("--resume needs --output.")
    output = output or default_output("run")
    play(Choice(**choice), output, jobs=jobs, retries=retries, resume=resume, check=check)
