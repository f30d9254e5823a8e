"""The subcommands, and what they share."""

import sys
import traceback
from typing import Annotated

import typer

from dist_repro import __version__
from dist_repro.cli import diff, doctor, export, inspect, output, run, verify

app = typer.Typer(
    help="Check that training repeats and resumes bit for bit, or find where it does not.\n\n"
    "Start with `dist-repro verify -- python train.py`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
#: The first word that is no option begins the user's command, whose options are its own.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

app.command(context_settings=_TAKES_A_COMMAND)(verify.verify)
app.command()(diff.diff)
app.command()(verify.replay)
app.command()(export.export)
app.command()(inspect.inspect)
app.command()(doctor.doctor)
app.command(context_settings=_TAKES_A_COMMAND)(run.run)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Holds the options that come before a subcommand."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="dist-repro")
    except Exception:
        traceback.print_exc()
        raise SystemExit(output.UNUSABLE) from None  # Python's own status, 1, would say "different"
