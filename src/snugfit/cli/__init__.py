"""The `snugfit` command. Each subcommand parses and prints, and imports its work late."""

import sys
from typing import Annotated

import typer

from snugfit.cli import snapshots
from snugfit.cli.bench import bench
from snugfit.cli.data import data
from snugfit.cli.demo import demo
from snugfit.cli.doctor import doctor
from snugfit.cli.drive import drive
from snugfit.cli.evaluate import evaluate
from snugfit.cli.export import export
from snugfit.cli.generate import chat, generate
from snugfit.cli.plan import plan
from snugfit.cli.plan_script import plan_script
from snugfit.cli.predict import predict
from snugfit.cli.run import run
from snugfit.cli.scripts import Handover
from snugfit.cli.train import train
from snugfit.cli.unpack import unpack


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"snugfit {version('snugfit')}")
        raise typer.Exit


app = typer.Typer(
    help="Train PyTorch models inside a hard memory budget.",
    epilog="Exit status: 2 for a wrong option, 3 for bad data or a bad model, 4 for too small a "
    "budget, 5 for a drive, 6 for snapshots, and 1 for anything else.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_ON_MODELS = train, plan, evaluate, predict, generate, chat, export, unpack
for command in (data, *_ON_MODELS, demo, doctor, drive, bench):
    app.command("eval" if command is evaluate else None)(command)
# Whatever follows the script's name is the script's.
_SCRIPT_SETTINGS = {"allow_interspersed_args": False}
app.command(context_settings=_SCRIPT_SETTINGS)(run)
app.command("plan --script", hidden=True, context_settings=_SCRIPT_SETTINGS)(plan_script)
app.add_typer(snapshots.app, name="snapshots")


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Going through the group makes typer import its validators, which doubles the time of --help.
    group = typer.main.get_group(app)
    name, *arguments = sys.argv[1:] or [""]
    try:
        is_script = name == "plan" and "--script" in arguments
        if command := group.commands.get("plan --script" if is_script else name):
            command.main(arguments, prog_name=f"snugfit {name}")
        else:
            group.main(prog_name="snugfit")
    except Handover as handover:
        proceed = handover.proceed
    else:
        return
    proceed()  # outside `except`, or the script would see an exception in flight
