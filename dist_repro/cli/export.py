"""`dist-repro export`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from dist_repro.checkpoint import exporting, finding
from dist_repro.checkpoint.reading import open_checkpoint
from dist_repro.cli import output
from dist_repro.errors import ReproError
from dist_repro.storage.paths import folder_at


def export(
    run: Annotated[str, typer.Argument(help="A run's directory, or one checkpoint.")],
    file: Annotated[Path, typer.Argument(help="The file to write, such as model.safetensors.")],
    entry: Annotated[
        Optional[str], typer.Option(metavar="NAME", help="The name in `state` of what to export. Default: the model.")
    ] = None,
    step: Annotated[
        Optional[int], typer.Option(metavar="N", min=0, help="Take the checkpoint of this step. Default: the newest.")
    ] = None,
    tag: Annotated[Optional[str], typer.Option(help="Take the newest checkpoint with this tag.")] = None,
) -> None:
    """Write a checkpoint's model, or another entry, as a safetensors file.

    Tensors have their own names, and those of a sharded model are put together whole.

    Example: `dist-repro export runs/a model.safetensors`
    """
    with output.refusals(as_json=False):
        if not file.absolute().parent.is_dir() or file.is_dir() or finding.is_checkpoint(folder_at(file.parent)):
            raise ReproError(f"Cannot write {file}. Name a file in an existing folder, outside any checkpoint.")
        checkpoint = open_checkpoint(run, step, tag)
        name, count = exporting.export(checkpoint, entry, file)
    output.say(f"Wrote {count} tensor(s) of {name!r} at step {checkpoint.manifest.step} to {file}.")
