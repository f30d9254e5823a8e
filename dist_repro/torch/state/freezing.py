"""Notices a resume that has missed a one-off change of `requires_grad`, as in `if epoch == 3: thaw()`.

The flags are not restored, because that would overrule a script which now freezes other parameters on purpose.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from dist_repro.errors import warn
from dist_repro.process.steps import Observer, Step
from dist_repro.torch.wrappers import plain_name

#: Steps that the script gets to set the flags by itself. A GAN's may take turns over several.
_PATIENCE = 10


class Freezing(Observer):
    """For one bare model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        #: By name, the parameters that have not been as they were saved at any step's end, with their saved flag.
        self._amiss: dict[str, tuple[torch.Tensor, bool]] = {}
        self._steps_left = 0

    def frozen(self) -> list[int]:
        return [index for index, parameter in enumerate(self._model.parameters()) if not parameter.requires_grad]

    def expect(self, frozen: Collection[int] | None) -> None:
        """With None, nothing is expected."""
        self._amiss, self._steps_left = {}, _PATIENCE
        if frozen is not None:
            indices, named = set(frozen), enumerate(self._model.named_parameters())
            self._amiss = {plain_name(name): (p, index not in indices) for index, (name, p) in named}
            self._drop_those_as_saved()

    def _drop_those_as_saved(self) -> None:
        self._amiss = {name: (p, saved) for name, (p, saved) in self._amiss.items() if p.requires_grad != saved}

    def after_step(self, step: Step) -> None:
        if not self._amiss:
            return
        self._drop_those_as_saved()
        self._steps_left -= 1
        if self._amiss and not self._steps_left:
            amiss, self._amiss = self._amiss, {}
            name, (_, saved) = next(iter(amiss.items()))
            warn(
                f"{len(amiss)} parameter(s) of {type(self._model).__name__} are not frozen as in the checkpoint: "
                f"{name} was saved with requires_grad={saved}. Unless you changed that on purpose, this resume is not "
                "exact. Freeze or thaw on a condition that still holds after a resume: `epoch >= 3`, not `epoch == 3`."
            )
