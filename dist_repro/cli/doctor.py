"""`dist-repro doctor`."""

import importlib
import importlib.util
import os
import sys
import warnings
from typing import Annotated

import typer

from dist_repro import frameworks
from dist_repro.cli import output
from dist_repro.errors import ReproWarning, name_ranks
from dist_repro.startup import initialization
from dist_repro.startup.doctor import Report, examine, summarize

_CALL = "dist-repro doctor"


def _show(report: Report) -> None:
    several = report["world_size"] > 1
    output.table(
        ["Setting after init()", "Value"], [item for item in report["environment"].items() if item[1] is not None]
    )
    for found in report["findings"]:
        where = f" on {name_ranks(found['ranks'])}" if several else ""
        output.say(
            f"\n{found['level'].capitalize()}{where}: {found['setting']}",
            "red" if found["level"] == "problem" else "yellow",
        )
        output.say(f"  {found['finding']} {found['remedy']}")
    if report["differences"]:
        output.say("\nProblem: the ranks differ. Give all hosts the same hardware, packages and variables.\n", "red")
        rows = ((n, g["value"], name_ranks(g["ranks"])) for n, groups in report["differences"].items() for g in groups)
        output.table(["Setting", "Value", "On"], rows)
    if several:
        streams = "each has its own streams" if report["streams_distinct"] else "some share a random stream"
        output.say(
            f"\n{report['world_size']} ranks on {len(report['hosts'])} host(s), over {report['backend']}: {streams}."
        )
    healthy = report["verdict"] == "healthy"
    output.say("\nNo problems found." if healthy else "\nProblems found.", "bold green" if healthy else "bold red")


def doctor(
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for the other ranks.")] = 120,
    as_json: output.AsJson = False,
) -> None:
    """Check this machine or cluster for settings that break determinism.

    It lists the versions and settings that a job would have, and gives a remedy for each problem. Under a launcher,
    it also shows where the ranks differ.

    Example: `torchrun --nproc-per-node 2 -m dist_repro doctor`

    Exit status: 0 no problems, 1 problems, 2 could not run.
    """
    variables = dict(os.environ)
    with output.refusals(as_json), warnings.catch_warnings():
        warnings.simplefilter("ignore", ReproWarning)  # the findings say the same
        # One is enough, and each takes seconds.
        if framework := next(filter(importlib.util.find_spec, frameworks.NAMES), None):
            importlib.import_module(framework)
        job = initialization.init(0, timeout=timeout)
        cluster = initialization.cluster()
        report = cluster.agree(_CALL, lambda: examine(variables), lambda by_rank: summarize(by_rank, job.backend))
    if job.rank == 0:
        if as_json:
            output.print_json(report)
        else:
            _show(report)
        sys.stdout.flush()
    cluster.together(_CALL, lambda: None)  # a launcher ends all ranks when one fails
    raise typer.Exit(output.GOOD if report["verdict"] == "healthy" else output.BAD)
