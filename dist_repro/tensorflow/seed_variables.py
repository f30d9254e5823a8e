"""The variables that hold TensorFlow's restorable randomness: generators, layers' seeds and traced ops' counters.

A traced function reads them when it runs, so assigning to them keys it without a retrace.
"""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Optional

import numpy as np
import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.tensorflow import private, private_keras, variables
from dist_repro.tensorflow.private import Generator

#: The stream that generators which do not exist yet are to start on, and by name the words of those that do.
Snapshot = tuple[Optional[bytes], dict[str, np.ndarray]]
#: By name, a weak reference to each tracked object and the generators that it held then.
_tracked: dict[str, tuple[weakref.ref[Any], list[Generator]]] = {}


def track(**objects: object) -> None:
    """Have `shared`, `isolate_rng`, steps and the RNG state cover built Keras models and generators.

    A `Run` does this for its `state`. The names key the streams, so keep them the same from run to run.
    """
    current()
    for name, target in objects.items():
        if not isinstance(target, tf.__internal__.tracking.Trackable) and not private_keras.is_generator(target):
            raise ReproError(f"{name} is a {type(target).__name__}. Pass a Keras layer, tf.Module or generator.")
        if private_keras.is_layer(target) and not private_keras.is_built(target):
            raise ReproError(f"{name} is not built, so its layers have no seeds yet. Call it on one batch first.")
        generators = (
            [] if private_keras.is_generator(target) else list({id(g): g for g in generators_of(target)}.values())
        )
        _tracked[name] = weakref.ref(target, _search_again), generators
    _search_again()


def forget_tracked() -> None:
    _tracked.clear()
    _search_again()


def _search_again(_: object = None) -> None:
    global _checked
    _checked = None


def generators_of(target: Any) -> Iterator[Generator]:
    if private_keras.is_generator(target):
        yield target
    elif private_keras.is_layer(target):
        for layer in private_keras.layers_of(target):
            yield from private_keras.layer_generators(layer)
    else:
        for part in tf.train.TrackableView(target).descendants()[1:]:
            if private_keras.is_generator(part) or private_keras.is_layer(part):
                yield from generators_of(part)


def all_generators() -> list[Generator]:
    """Every generator on the heap that has a TensorFlow variable. Keras 3 also keeps generators of other backends."""
    kinds = (
        tf.random.Generator,
        *(k.random.SeedGenerator for k in private.keras_modules() if private_keras.is_keras3(k)),
    )
    found = (value for value in gc.get_objects() if issubclass(type(value), kinds) and "pending" not in vars(value))
    return [*(one for one in found if isinstance(variables.first_copy(one.state), tf.Variable)), *_op_counters.values()]


class _Waiting(tf.random.Generator):  # type: ignore[misc]
    """The global generator until its first use. Making a variable would start TensorFlow, after which the
    user could no longer choose devices or make a strategy."""

    def __init__(self, key: bytes) -> None:
        self.__dict__["pending"] = key

    def __getattr__(self, name: str) -> object:
        if name in private.GENERATOR_FIELDS and self.wake():
            return getattr(self, name)
        raise AttributeError(name)

    def wake(self) -> bool:
        key = self.__dict__.pop("pending", None)
        if key is not None:
            with tf.init_scope():
                super().__init__(
                    state=np.frombuffer(_bytes(key, "tf.random", 3), "<i8"), alg=tf.random.Algorithm.PHILOX
                )
        return key is not None


def _bytes(key: bytes, name: str, words: int) -> bytes:
    return hashlib.shake_128(key + name.encode()).digest(8 * words)


class _OpCounter:
    """Counts the calls of random ops in traced functions. See `traced_ops`."""

    def __init__(self, state: tf.Variable) -> None:
        self.state = state


#: A counter's name is `_OP`, its stream, `_PLACE` and its place. Those of one stream start alike.
_OP, _PLACE = "traced op ", " @ "
#: Stands for the key in the counters of traced ops, after the script has called `tf.random.set_seed`.
_OWN_KEY = f"{_OP}key"
#: By name. Traced functions hold them, so they outlive a job.
_op_counters: dict[str, Generator] = {}
#: The words of `_OWN_KEY`, and of restored counters whose ops have yet to be traced in this process.
_unclaimed: dict[str, np.ndarray] = {}


def _start(key: bytes, name: str, words: int) -> bytes:
    """Where a generator starts on a stream."""
    if name.startswith(_OP):
        key, name = _unclaimed[_OWN_KEY].tobytes() if _OWN_KEY in _unclaimed else key, name.partition(_PLACE)[0]
    return _bytes(key, name, words)


def op_counter(stream: str, place: str, device: str) -> tf.Variable:
    """Return a counter. A new one stands where it would if it had been there all along."""
    name = f"{_OP}{stream}{_PLACE}{place}"
    if name not in _op_counters:
        words = _unclaimed.pop(name, np.frombuffer(_start(_key or b"", name, 3), "<i8"))
        with tf.init_scope(), tf.device(device):
            _op_counters[name] = _OpCounter(private.plain_variable(tf.constant(words)))
        _search_again()
    return _op_counters[name].state


def op_counters_among(held: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
    known = {id(counter.state) for counter in _op_counters.values()}
    distinct = {id(variable): variable for variable in held if id(variable) in known}
    return {f"op_counter_{index}": variable for index, variable in enumerate(distinct.values())}


def restart_ops(key: bytes) -> None:
    """Put the counters of traced ops, and nothing else, on another stream."""
    _unclaimed.clear()
    _unclaimed[_OWN_KEY] = np.frombuffer(key, "<i8")
    for name, counter in _op_counters.items():
        variables.write([counter.state], [np.frombuffer(_start(key, name, 3), "<i8")])


def owners(*, create: bool) -> dict[str, list[Generator]]:
    """The generators that exist, by name. With `create`, the global ones are made if TensorFlow has started."""
    found = {name: [counter] for name, counter in _op_counters.items()}
    generator = private.global_generator()
    if create and private.started() and isinstance(generator, _Waiting):
        generator.wake()
    if generator is not None and "pending" not in vars(generator):
        found["tf.random"] = [generator]
    if (seeds := private_keras.keras_global_seeds(create=create and private.started())) is not None:
        found["keras.random"] = [seeds]
    for name, (reference, generators) in list(_tracked.items()):
        target = reference()
        if target is None:
            del _tracked[name]
        else:
            found[f"tracked {name}"] = [target] if private_keras.is_generator(target) else generators
    return {name: generators for name, generators in found.items() if generators}


class _Bank:
    """All seed variables as one vector, read or written by one call: an eager op for each is too slow."""

    def __init__(self, by_name: Mapping[str, list[Generator]]) -> None:
        self.identity = _identity(by_name)
        self._by_name = dict(by_name)  # keeps the ids in `identity` from being reused
        held = {
            name: [copy for generator in generators for copy in variables.copies(generator.state)]
            for name, generators in by_name.items()
        }
        self.sizes = {name: sum(int(copy.shape[0]) for copy in copies) for name, copies in held.items()}
        self._variables = [copy for copies in held.values() for copy in copies]
        lengths = [int(variable.shape[0]) for variable in self._variables]

        def write(data: tf.Tensor) -> None:
            for variable, part in zip(self._variables, tf.split(tf.io.decode_raw(data, tf.int64), lengths)):
                variable.assign(tf.cast(part, variable.dtype), read_value=False)

        def read() -> tf.Tensor:
            return tf.concat([tf.cast(variable, tf.int64) for variable in self._variables], 0)

        traced = tf.function(write, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))
        self.write = private.direct_call(traced)
        self._read = tf.function(read, autograph=False).get_concrete_function()

    def by_name(self, words: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.sizes, np.split(words, np.cumsum(list(self.sizes.values()))[:-1])))

    def fresh(self, key: bytes) -> bytes:
        return b"".join([_start(key, name, size) for name, size in self.sizes.items()])

    def read(self) -> np.ndarray:
        return np.asarray(self._read().numpy())


def _identity(by_name: Mapping[str, list[Generator]]) -> list[object]:
    return [(name, *map(id, generators)) for name, generators in by_name.items()]


_bank: _Bank | None = None
#: The global generators at the last full search, or None if another search is due.
_checked: tuple[object, object] | None = None
#: The stream that generators which do not exist yet are to start on.
_key: bytes | None = None


def _current_bank(*, create: bool) -> _Bank | None:
    global _bank, _checked
    if not tf.executing_eagerly():  # a tf.compat.v1 graph
        return None
    # Every step comes through here, so the full search runs only when its answer may have changed.
    globals_now = private.global_generator(), private_keras.keras_global_seeds(create=False)
    if _checked is None or globals_now[0] is not _checked[0] or globals_now[1] is not _checked[1]:
        by_name = owners(create=create)
        if _bank is None or _bank.identity != _identity(by_name):
            _bank = _Bank(by_name) if by_name else None
        _checked = globals_now if create and private.started() else None
    return _bank


def _set_key(key: bytes | None) -> None:
    global _key
    _key = key
    generator = private.global_generator()
    if key is not None and (generator is None or "pending" in vars(generator)):
        if generator is None:
            tf.random.set_global_generator(generator := _Waiting(key))
        generator.__dict__["pending"] = key


def rekey(key: bytes) -> None:
    _set_key(key)
    _unclaimed.clear()
    if bank := _current_bank(create=True):
        bank.write(bank.fresh(key))


def capture() -> Snapshot:
    bank = _current_bank(create=False)
    return _key, {**_unclaimed, **(bank.by_name(bank.read()) if bank else {})}


def export() -> Snapshot:
    """Like `capture`, less the counters that have not moved. Which of those exist depends on what has been traced."""
    key, values = capture()
    unmoved = {
        name for name in _op_counters if name in values and values[name].tobytes() == _start(key or b"", name, 3)
    }
    moved = sorted(name for name in values.keys() - unmoved if name.startswith(_OP))
    return key, {name: values[name] for name in [*(one for one in values if not one.startswith(_OP)), *moved]}


def restore(key: bytes | None, values: Mapping[str, np.ndarray | list[int]]) -> None:
    """Put back what `capture` returned. A generator that was made since starts where `rekey` would have put it."""
    _set_key(key)
    _unclaimed.clear()
    for name in values.keys() - _op_counters.keys():
        if name.startswith(_OP):
            _unclaimed[name] = np.asarray(values[name], "<i8")
    if bank := _current_bank(create=False):
        fitting = {name: words for name, words in values.items() if len(words) == bank.sizes.get(name)}
        if fitting.keys() != bank.sizes.keys():
            fitting = {**bank.by_name(bank.read() if key is None else np.frombuffer(bank.fresh(key), "<i8")), **fitting}
        bank.write(np.concatenate([fitting[name] for name in bank.sizes], dtype="<i8").tobytes())


def load(key: bytes | None, values: Mapping[str, np.ndarray | list[int]]) -> None:
    """Restore in another process, where every saved generator must have a counterpart."""
    if values:
        tf.constant(0)  # starts TensorFlow, so that the global generators can be made
    _set_key(key)
    bank = _current_bank(create=True)
    for name, words in values.items():
        if name.startswith("tracked ") and len(words) != (bank.sizes.get(name) if bank else None):
            raise ReproError(
                f"The RNG state holds the seeds of a {name!r} that is not tracked here, or has other random "
                "layers. Build it as before, and pass it to dist_repro.tensorflow.track() before restoring."
            )
    restore(key, values)
