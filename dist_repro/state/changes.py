"""What a checkpoint holds of the script's variables. `search.py` finds a change, and `putting_back.py` applies it.

A checkpoint keeps each change under a label: `function:name`, `module:name`, or just the name of a global of the
script. A change is a tuple of a tag and a value:

    value, contents     The value takes the variable's place, or is written into its array.
    view                An array, and by the path or name of the one whose memory it shares, its place there
    parameter, result   A tensor that required gradients, as a leaf or as a result
    tensor              Any such change to a tensor's `own` values, the changes to the `parts` that `tensor_fields.py`
                        lists, those that it is now `without`, and by name the places of `state`'s tensors `inside` it
    container           Likewise for a list or dict of the user's class, whose `parts` are its attributes
    text                The type and text of a Decimal, Fraction, UUID, date or datetime. A timedelta's microseconds.
    clock               A change to an attribute that holds a clock's reading. It counts only if the object lacks it.
    file                The name of a file that is read, and an offset. If its lines are iterated over, the offset ends
                        the chunk in memory, and a third number counts the characters taken from that.
    items               A container's `form`, and a change for each of its `items`
    object, code        An object's `class` or a function's `name`, the changes to its `parts`, and whether those are
                        the `whole` of it
    recipe              The name that `recipes.py` gives to the dataset, loader or hooks that training has put there
    packed              The `tables` of a long container or another object, and whether to write it `in place`
    packed with         The path of such a change, and a number in it
    entry               The `class`, `state`, `notes` and `attributes` of an object that could be in `state`
    memoized            Under `functools.cache`, each call that returned generators, arrays or floats, and their states
    iterator            A fingerprint of its place
    alias, shared       The path of an earlier change to the same object. `shared`: both names held it from the start.
    state               The name of an object that `state` holds
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Callable, Optional, cast

from dist_repro.checkpoint.encoding import Mesh, copy_of
from dist_repro.state.sorts import Sort

#: A tag, and what goes with it. They are listed above. None stands for a part that training has left alone.
Change = tuple[str, Any]
Changes = dict[Any, Optional[Change]]

#: A longer container is judged as a whole.
MAX_PARTS = 256
_WITH_FIELDS = ("tensor", "container")


def below(where: str, key: object, sort: Sort) -> str:
    return f"{where}[{key!r}]" if sort is Sort.CONTAINER else f"{where}.{key}"


def copy_for_script(changes: Mapping[str, Change], meshes: Sequence[Mesh]) -> dict[str, Change]:
    """A copy that the script may keep and change. A large array that is only written into another is not copied."""
    shared: list[Change] = []

    def replaced(change: Change | None, by: Callable[[Change], Change]) -> Change | None:
        if change and change[0] in _WITH_FIELDS:
            return change[0], {**change[1], "own": replaced(change[1]["own"], by)}
        if change and change[0] in ("items", "object", "code"):
            key = "items" if change[0] == "items" else "parts"
            return change[0], {**change[1], key: {name: replaced(one, by) for name, one in change[1][key].items()}}
        return by(change) if change and change[0] == "contents" else change

    def set_aside(change: Change) -> Change:
        shared.append(change)
        return "contents", len(shared) - 1

    copied = copy_of({label: replaced(change, set_aside) for label, change in changes.items()}, meshes)
    return {label: cast(Change, replaced(one, lambda index: shared[index[1]])) for label, one in copied.items()}


def of_values(change: Change) -> Change:
    """For a tensor whose attributes have changed too, the change to its values alone."""
    tag, payload = change
    return (payload["own"] or change) if tag == "tensor" else change


def named(changes: Mapping[str, Change], names: Collection[str], above: str = "") -> Iterator[tuple[str, object]]:
    """The changes to the variables and attributes that have these names."""
    for label, (tag, payload) in changes.items():
        if tag in ("object", "code"):
            yield from named(payload["parts"], names, f"{above}{label}.")
        elif label.rpartition(":")[2] in names and tag not in ("alias", "shared", "state"):
            yield above + label, payload


def paths(where: str, change: Change) -> Iterator[tuple[str, bool]]:
    tag, payload = change
    if tag in _WITH_FIELDS:
        yield from paths(where, payload["own"]) if payload["own"] else ()
        yield from ((f"{where}.{name}", True) for name in payload["without"])
    elif tag != "shared" and (tag not in ("object", "code") or payload["whole"]):
        yield where, tag != "contents" and not (tag == "packed" and payload["in place"])
    has_parts = tag in ("object", "code", *_WITH_FIELDS)
    parts = payload["items"] if tag == "items" else payload["parts"] if has_parts else {}
    for key, part in parts.items() if len(parts) <= MAX_PARTS else ():
        if part is not None:
            yield from paths(below(where, key, Sort.CONTAINER if tag == "items" else Sort.OBJECT), part)
