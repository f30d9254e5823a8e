"""The destination of a run whose checkpoints are someone else's. It adds to them what they leave out."""

from __future__ import annotations

from collections.abc import Collection

from dist_repro.checkpoint.contents import Checkpoint
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Destination
from dist_repro.state import agreement
from dist_repro.state.remainder import Remainder


class Embedded(Destination):
    """The base of the destinations for a script's own checkpoints and for a trainer's."""

    def __init__(self, core: RunCore, theirs: Collection[str]) -> None:
        """`theirs` names the entries that those checkpoints hold."""
        self.core = core
        self.remainder = Remainder(core.cluster, core.registry, theirs)

    def start_fresh(self, call: str) -> None:
        self.start(call, self.core.progress.steps_done)

    def start(self, call: str, steps_done: int) -> None:
        """Collective: begin to train without a checkpoint."""
        agreement.require_same_run(self.core.cluster, call, self.core.registry, weights=True)
        self.core.start(call, steps_done)

    def resume(self, call: str, checkpoint: Checkpoint, *, exact: bool, cause: str) -> None:
        """Collective: check what the checkpoint's owner has loaded, load the rest, and go on from there.

        `cause` ends the error for an entry that is not what was saved.
        """
        restored = self.remainder.restore(call, checkpoint, exact=exact, cause=cause)
        self.core.resume(call, checkpoint.where, checkpoint.manifest.step, restored, exact=exact, repeats=exact)
