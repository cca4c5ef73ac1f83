"""The `snugfit` command. Each subcommand parses and prints, and imports its work late."""

import typer

from snugfit.cli import snapshots
from snugfit.cli.bench import bench
from snugfit.cli.demo import demo
from snugfit.cli.doctor import doctor
from snugfit.cli.plan import plan
from snugfit.cli.train import train

app = typer.Typer(
    help="Train PyTorch models inside a hard memory budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, plan, demo, doctor, bench):
    app.command()(command)
app.add_typer(snapshots.app, name="snapshots")


def main() -> None:
    app(prog_name="snugfit")
