"""A digest of what a traced function computes, which is the same in every launch that traces it alike.

Names are left out, since they count the layers and functions that the process has made.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import xxhash

from dist_repro.tensorflow import graphs, private
from dist_repro.trace import fingerprints

#: Ops that only tell the user something. What they are given may well hold the time, or the launch's folder.
_REPORTING = re.compile(r"Assert|Print(V2)?|Write\w*Summary|WriteFile|(Create|Flush)Summary\w*")
#: Attributes that only tell one op from another.
_NAMING = frozenset({"debug_name", "group_key", "instance_key", "metadata", "shared_name"})
_COUNT_IN_NAME = re.compile(rb"_\d+")


def _hash(*parts: bytes) -> bytes:
    return xxhash.xxh3_64_digest(b"\0".join(parts))


def _text(text: bytes) -> bytes:
    return _COUNT_IN_NAME.sub(b"", text)


def _attributes(node: tf.compat.v1.NodeDef) -> Iterator[bytes]:
    for name, value in sorted(node.attr.items()):
        if name.startswith("_") or name in _NAMING or value.HasField("func") or value.list.func:
            continue
        is_text = value.HasField("s") or value.tensor.dtype == tf.string
        yield _text(b"".join([value.s, *value.tensor.string_val])) if is_text else value.SerializeToString()


def _of_function(name: str, arguments: Mapping[str, bytes]) -> bytes:
    """Each op counts with all that goes into it. Its place among the ops, and among a call's inputs, does not."""
    definition, known = private.function_definition(name), dict(arguments)

    def of_input(source: str) -> bytes:
        node, _, output = source.partition(":")
        return known.get(node, b"") + (b"" if node in passing else output.encode())

    effects, passing = [], set[str]()
    for node in definition.node_def:
        inputs = [of_input(source) for source in node.input if not source.startswith("^")]
        if callees := [_of_function(callee, {}) for callee in graphs.callees([node])]:
            known[node.name] = _hash(*callees, *sorted(inputs))
            passing.add(node.name)
        elif node.op == "Identity":
            known[node.name] = inputs[0]
            passing.add(node.name)
        else:  # a collective's other inputs are keys, which count the traces too
            counted = inputs[:1] if node.op.startswith("Collective") else inputs
            known[node.name] = _hash(node.op.encode(), *_attributes(node), *counted)
        if private.is_stateful(node.op) and node.op != "ReadVariableOp" and not _REPORTING.fullmatch(node.op):
            effects.append(known[node.name])
    return _hash(*sorted([*effects, *map(of_input, definition.ret.values())]))


def of_trace(trace: Any, variables: Mapping[int, str]) -> str:
    """`variables` names some by the ids of their handles. The tensors that it has captured count by their values."""
    name, captured = tf.compat.as_str(trace.name), trace.captured_inputs
    arguments = private.function_definition(name).signature.input_arg
    held = {}
    for argument, tensor in zip(reversed(arguments), reversed(captured)):
        is_handle = tensor.dtype in (tf.resource, tf.variant)
        held[argument.name] = (
            variables.get(id(tensor), "") if is_handle else fingerprints.of(tensor).result()
        ).encode()
    return _of_function(name, held).hex()
