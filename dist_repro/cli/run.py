"""`dist-repro run`."""

import os
from pathlib import Path
from typing import Annotated, Optional

import typer

from dist_repro.cli import output
from dist_repro.errors import ReproError
from dist_repro.process import overrides
from dist_repro.startup import fusion
from dist_repro.startup.determinism import CUBLAS_WORKSPACES
from dist_repro.trace import lines
from dist_repro.verify import plan
from dist_repro.verify.inside import entry

#: What Python or a library may read before `init` has had its turn.
_VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": CUBLAS_WORKSPACES[0],
    "TF_CUDNN_DETERMINISTIC": "1",
    "TF_DETERMINISTIC_OPS": "1",
}


def run(
    command: Annotated[list[str], typer.Argument(help="The command to start. Put `--` before it.")],
    trace: Annotated[
        Optional[Path],
        typer.Option(
            metavar="DIR", help="Record each optimizer update in DIR, for `diff`. The script needs no change."
        ),
    ] = None,
) -> None:
    """Start a command with the environment variables that determinism needs.

    It sets PYTHONHASHSEED=0, and the deterministic values of CUBLAS_WORKSPACE_CONFIG, HOROVOD_FUSION_THRESHOLD,
    HOROVOD_DISABLE_GROUP_FUSION, TF_CUDNN_DETERMINISTIC and TF_DETERMINISTIC_OPS. Values that you have set are kept,
    except for PYTHONHASHSEED=random.

    Example: `dist-repro run -- python train.py`
    """
    variables = {**_VARIABLES, **fusion.variables(), **os.environ}
    if overrides.users_hash_seed() in (None, "", "random"):
        variables["PYTHONHASHSEED"] = "0"
    if trace is not None:
        with output.refusals(as_json=False):
            if (trace / lines.FOLDER).exists():
                raise ReproError(f"{trace} holds a trace already. Name a new directory.")
            trace.mkdir(parents=True, exist_ok=True)
        variables.update({**entry.variables(), plan.TRACE: str(trace.absolute())})
    try:
        os.execvpe(command[0], command, variables)
    except (OSError, ValueError) as error:
        output.say(f"Cannot execute {command[0]!r} ({error}). Name a program, as in `-- python train.py`.", stderr=True)
        raise typer.Exit(126 if isinstance(error, PermissionError) else 127) from None
