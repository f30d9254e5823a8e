"""The global generators of OpenCV and numba, which are keyed once the program has imported those."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from dist_repro.rng import keys


class _OpenCV:
    """Its generator can be seeded, but not read. So a snapshot is a seed, which the generator then goes on from."""

    NAME = "cv2"
    _seed = 1

    def rekey(self, key: bytes, devices: object) -> None:
        self.restore(keys.integer(key, 31))

    def _draw(self) -> list[int]:
        return list(sys.modules["cv2"].randu(np.zeros(2, np.int32), 1, 2**31 - 1).ravel().tolist())

    def capture(self, devices: object) -> int:
        """The last seed if nothing has been drawn since, and else a newly drawn one."""
        drawn = self._draw()
        self.restore(self._seed)
        self.restore(self._seed if self._draw() == drawn else drawn[0])
        return self._seed

    def restore(self, snapshot: int) -> None:
        self._seed = snapshot
        sys.modules["cv2"].setRNGSeed(snapshot)

    def export(self) -> int:
        return self.capture(None)

    def load(self, exported: int) -> None:
        self.restore(exported)


class _Numba:
    """Compiled code has two generators of its own, which stand for `random` and `np.random`."""

    NAME = "numba"

    def _helpers(self) -> tuple[Any, list[int]]:
        """The public way, a compiled call of `seed`, would cost each process a second, and cannot read the state."""
        helpers = sys.modules["numba._helperlib"]
        return helpers, [helpers.rnd_get_py_state_ptr(), helpers.rnd_get_np_state_ptr()]

    def rekey(self, key: bytes, devices: object) -> None:
        helpers, generators = self._helpers()
        for generator, half in zip(generators, (key[:16], key[16:])):
            helpers.rnd_seed(generator, half)

    def capture(self, devices: object) -> list[Any]:
        helpers, generators = self._helpers()
        return [list(helpers.rnd_get_state(generator)) for generator in generators]

    def restore(self, snapshot: list[Any]) -> None:
        helpers, generators = self._helpers()
        for generator, state in zip(generators, snapshot):
            helpers.rnd_set_state(generator, tuple(state))

    def export(self) -> list[Any]:
        return self.capture(None)

    def load(self, exported: list[Any]) -> None:
        self.restore(exported)


#: Each with a name that its module has once it has been imported in full.
_ALL = ((_OpenCV(), "setRNGSeed"), (_Numba(), "njit"))


def imported() -> list[_OpenCV | _Numba]:
    return [library for library, name in _ALL if hasattr(sys.modules.get(library.NAME), name)]
