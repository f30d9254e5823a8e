"""`dist-repro inspect`."""

from collections.abc import Mapping
from typing import Annotated, Any, Optional

import typer

from dist_repro.checkpoint import finding, verified_read
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.manifest import Damaged
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.cli import output
from dist_repro.errors import ReproError, name_ranks
from dist_repro.startup import provenance
from dist_repro.storage.folders import Folder
from dist_repro.storage.paths import folder_at
from dist_repro.trace.segments import histories


def _examine(folder: Folder, step: Optional[int]) -> dict[str, Any]:
    """Every byte is read, and none is kept."""
    found: dict[str, Any] = {"path": str(folder.location), "step": step, "whole": False, "problem": None}
    try:
        manifest = verified_read.manifest(folder, step)
        found.update(
            step=manifest.step,
            seed=str(manifest.seed),
            world_size=manifest.world_size,
            virtual_ranks=manifest.virtual_ranks,
            tags=manifest.tags,
            doubt=manifest.doubt,
            non_finite=manifest.non_finite,
            bytes=sum(record.size for record in manifest.files),
            environment=manifest.environment,
        )
        checkpoint = Checkpoint(folder, manifest, verified_read.state(folder, manifest.state_file), {})
        for record in [manifest.tensor_file, *manifest.shard_files]:
            verified_read.tensors(folder, record, keep=False)
        with well_formed(folder.location):
            found["entries"] = {name: entry["kind"] for name, entry in checkpoint.tree(0)["entries"].items()}
            found["variables"] = list(checkpoint.tree(0)["variables"])
            found["provenance"] = provenance.masked(checkpoint.tree(0)["provenance"])
        found["whole"] = True
    except Damaged as damage:
        found["problem"] = str(damage)
    return found


def _report(path: str) -> dict[str, Any]:
    home = folder_at(path)
    store = store_in(home)
    folders: list[tuple[Folder, Optional[int]]] = [(store.folder(saved), saved.step) for saved in store.listing()]
    if finding.is_checkpoint(home):
        folders = [(home, None)]
    traces = histories(home)
    if not folders and not traces and not store.set_aside_names():
        raise ReproError(f"{home.location} holds no checkpoint and no trace. Pass a run's directory or a checkpoint.")
    with output.progress() as shown:
        checkpoints = [_examine(*item) for item in shown.track(folders, description="Checking checkpoints")]
    steps = sum(1 for _ in traces[min(traces)].steps()) if traces else 0
    known: list[Mapping[str, Any]] = [
        *([traces[min(traces)].about(1 << 62)] if traces else []),
        *(c for c in checkpoints if "seed" in c),
    ]
    newest = known[-1] if known else {}
    return {
        "path": str(home.location),
        "seed": newest.get("seed"),
        "environment": newest.get("environment", {}),
        "provenance": provenance.masked(newest.get("provenance", {})),
        "checkpoints": checkpoints,
        "set_aside": store.set_aside_names(),
        "trace": {"ranks": list(traces), "steps": steps},
    }


def _row(found: dict[str, Any]) -> list[object]:
    state = output.text("whole", "green") if found["whole"] else output.text(f"damaged: {found['problem']}", "red")
    if "seed" not in found:
        return [found["step"], "", "", "", state]
    ranks = f"{found['world_size']}" + (f" ({found['virtual_ranks']} virtual)" if found["virtual_ranks"] else "")
    if found["whole"] and found["doubt"]:
        state = output.text(f"whole, but not resumed from ({found['doubt']})", "yellow")
    elif found["whole"] and found["non_finite"]:
        state = output.text(f"whole, with {found['non_finite']:,} NaN or infinite weights", "yellow")
    return [found["step"], ranks, f"{found['bytes'] / 1e6:,.2f} MB", ", ".join(found["tags"]), state]


def inspect(
    path: Annotated[str, typer.Argument(help="A run's directory, or one checkpoint.")], as_json: output.AsJson = False
) -> None:
    """List a run's checkpoints, and check them for damage.

    It checks every byte, and changes nothing. It also shows the run's seed, config, command line and environment.

    Exit status: 0 all checkpoints are whole, 1 one is damaged, 2 unusable input.
    """
    with output.refusals(as_json):
        report = _report(path)
    checkpoints, trace = report["checkpoints"], report["trace"]
    if as_json:
        output.print_json(report)
    else:
        newest: dict[str, Any] = next((found for found in reversed(checkpoints) if found["whole"]), {})
        facts = {
            "Path": report["path"],
            "Seed": report["seed"],
            "State": ", ".join(f"{name} ({kind})" for name, kind in newest.get("entries", {}).items()),
            "Variables": ", ".join(newest.get("variables", ())),
            "Trace": trace["ranks"] and f"{trace['steps']:,} steps on {name_ranks(trace['ranks'])}",
            "Set aside": ", ".join(report["set_aside"]),
        }
        output.table(["", ""], [(output.text(name, "bold"), value) for name, value in facts.items() if value])
        output.say()
        output.table(["Step", "Ranks", "Size", "Tags", "Integrity"], map(_row, checkpoints))
        output.say()
        inputs = [
            (provenance.label(part, n), v) for part, values in report["provenance"].items() for n, v in values.items()
        ]
        if inputs:
            output.table(["Input", "Value"], inputs)
            output.say()
        output.table(["Environment", "Value"], [item for item in report["environment"].items() if item[1] is not None])
    raise typer.Exit(output.GOOD if all(found["whole"] for found in checkpoints) else output.BAD)
