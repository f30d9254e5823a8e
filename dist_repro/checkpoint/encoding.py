"""Python values as JSON trees plus array bytes, with their exact types and without pickle.

None, booleans, strings, lists, finite floats and integers of magnitude below 2**53 are plain JSON. Every other value
is an object whose "$" names its type, as in `{"$": "tuple", "items": [0.9, 0.999]}`. These are its other fields:

    int, float, complex            `hex`: the integer, or the big-endian IEEE 754 bytes
    tuple, set, frozenset, deque   `items`. A deque also has `maxlen`.
    range                          `items`: its start, stop and step
    dict, OrderedDict, Counter     `items`, as [key, value] pairs
    defaultdict                    `items`, and `factory`: the name of a built-in type
    bytes, bytearray               `data`
    path                           `text`
    packed                         `tables`, whose value 0 is a state that holds other types, or a long container
    rows                           `chunks`: arrays whose rows are a list of small arrays
    secret                         None. It stands for a credential that was left out.
    scalar                         NumPy's: `dtype` and `hex`
    ndarray, torch.Tensor          `dtype`, `shape`, `data`, and `order`: the axes from slowest to fastest in memory.
                                   `layouts.py` explains `layout`. A tensor also has `device`, the type of its device.
    torch.sparse                   `shape`, `coalesced`, and `parts`: the indices and values of a COO tensor
    torch.DTensor                  `shape`, `stride`, `mesh` and `placements`. `chunk` has this rank's `offsets` and
                                   `tensor`. `whole` is a name that all chunks of one tensor share.
    tensorflow.Tensor              `dtype`, `shape`, and `data` or `strings`
    torch.dtype, torch.device      `name`
    torch.Size                     `shape`

`data` is the name of an array in a tensor file or a shard file.
"""

from __future__ import annotations

import functools
import json
import math
import struct
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dist_repro import frameworks
from dist_repro.checkpoint import blobs, layouts
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.packing import NotPacked, Packer, Rows
from dist_repro.checkpoint.unpacking import Missing, note_if_set, unpack
from dist_repro.errors import ReproError
from dist_repro.process import secrets
from dist_repro.process.memory import Data

T = TypeVar("T")
#: An encoded value that is not plain JSON. Its "$" names the type, which decides what other fields it has.
Node = dict[str, Any]
#: A framework's mesh of devices, and its description in JSON.
Mesh = tuple[Any, Any]
#: By type of device, a framework's device.
Devices = dict[str, Any]

MAX_DEPTH = 64
#: A mapping with more keys holds data, such as a vocabulary, so its keys do not name secrets.
_MAX_NAMES = 512
#: State with a longer container is packed, which is much quicker than a node for each item.
_LONG = 1 << 16
#: Of the changes in `state/changes.py`, those that hold only a path, and all that hold a single value.
_TAGS_OF_PATHS = frozenset({"alias", "shared", "state"})
_TAGS = _TAGS_OF_PATHS | {"value", "contents", "parameter", "result", "view"}

_REMEDY = (
    "Use numbers, strings, bytes, dense tensors, numeric arrays and built-in containers of them. Any other object "
    "needs a name of its own in `state`."
)

_MAPPINGS: dict[str, type] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
MAPPING_TAGS = (*_MAPPINGS, "defaultdict")
_COLLECTIONS: dict[str, type] = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_FACTORIES: dict[str, type] = {cls.__name__: cls for cls in (dict, list, set, int, float, str)}


class Codec(Protocol):
    """A framework's values. Its nodes are tagged "<framework>.<type>"."""

    def encode(self, value: object, encoder: Encoder, path: str) -> Node | None:
        """None for a value that is not the framework's, or that cannot be stored."""

    def decode(self, node: Node, decoder: Decoder) -> object: ...


CODECS = frameworks.Slot[Codec]()


def chunked_nodes(tree: object) -> Iterator[Node]:
    """The nodes of sharded arrays. Each has this rank's `chunk`, and a name for the `whole` that is cut up."""
    if isinstance(tree, dict) and "$" in tree and "chunk" in tree:
        yield tree
    elif isinstance(tree, (dict, list)):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from chunked_nodes(child)


class _NotPlain(ReproError):
    """A value has no node of its own."""


def chunks_of(rows: Rows) -> Iterator[list[Any]]:
    """So many rows at a time are stacked, which happens only while their bytes are being read."""
    count = 8 * blobs.PIECE // rows[0].nbytes
    return (rows[start : start + count] for start in range(0, len(rows), count))


def _is_tagged(pair: tuple[object, ...]) -> bool:
    """Whether it is a change that sets a variable to one value, or to numbers. Its tag is no secret, whatever the name.

    Under a name such as `credentials` any other change loses its tag, so that a resume leaves that object alone.
    """
    tag = pair[0] if len(pair) == 2 and type(pair[0]) is str else None
    if tag not in _TAGS:
        return tag == "tensor"
    held = pair[1].values() if isinstance(pair[1], dict) else pair[1] if isinstance(pair[1], list) else ()
    return all(isinstance(one, (int, float)) for one in held)


def is_packed(tree: object) -> bool:
    return isinstance(tree, dict) and tree.get("$") == "packed"


def holds_set(tree: object) -> bool:
    """Whether the tree holds a set of several items anywhere."""
    if isinstance(tree, list):
        return any(map(holds_set, tree))
    if not isinstance(tree, dict) or "items" not in tree:
        return False
    return (tree["$"] == "set" and len(tree["items"]) > 1) or holds_set(tree["items"])


class Encoder:
    """Turns values into JSON trees, and collects the array bytes that those refer to."""

    def __init__(
        self, earlier: Encoder | None = None, *, leave_on_device: bool = False, with_secrets: bool = False
    ) -> None:
        """With `earlier`, memory that it has hashed is not hashed again.

        With `leave_on_device`, bytes on a device go by a signature until `rename` gives them their checksum.
        `with_secrets` is for a tree that stays in memory.
        """
        self._with_secrets = with_secrets
        self._longest = sys.maxsize
        self.leaves_on_device: bool = earlier.leaves_on_device if earlier else leave_on_device
        #: The device of the latest tensor of each type of device.
        self.devices: Devices = {}
        #: The bytes that the trees refer to. Equal bytes are kept once.
        self.blobs: dict[str, Blob] = {}
        #: The names of those that are shards, which do not pass through rank 0.
        self.sharded: set[str] = set()
        #: What the shards are laid out on, in the framework's terms. Decoding needs it back.
        self.meshes: list[Mesh] = []
        #: Whether sharded tensors are described as whole ones, for a digest. That makes encoding collective.
        self.gathers = False
        self.hashed: dict[Hashable, tuple[str, Blob]] = earlier.hashed if earlier else {}

    def add(self, dtype: str, shape: Sequence[int], read: Callable[[], Data], memory: Hashable = None) -> str:
        """Keep an array's bytes and return their name. `memory` says where they are, for as long as `read` lives."""
        if memory in self.hashed:
            name, blob = self.hashed[memory]
        else:
            data = read()
            name, blob = blobs.checksum(data), blobs.describe(dtype, shape, len(data), read)
            if memory is not None:
                self.hashed[memory] = name, blob
        self.blobs.setdefault(name, blob)
        return name

    def add_large(self, dtype: str, shape: Sequence[int], read: Callable[[], Data], memory: Hashable) -> str:
        """As `add`, for many bytes on the host that any thread may read."""
        return self.add(dtype, shape, read, memory)

    def add_on_device(self, blob: Blob, signature: Callable[[], str], memory: Hashable) -> str:
        if memory not in self.hashed:
            self.hashed[memory] = signature(), blob
        name, blob = self.hashed[memory]
        self.blobs.setdefault(name, blob)
        return name

    def rename(self, tree: T, checksums: Mapping[str, str], copies: Mapping[str, Blob]) -> T:
        """Put checksums in the place of signatures, here and in a tree. `copies` take the place of their blobs."""

        def renamed(node: object) -> object:
            if isinstance(node, list):
                return [renamed(item) for item in node]
            if not isinstance(node, dict):
                return node
            if "$" not in node or "data" not in node:
                return {key: renamed(item) for key, item in node.items()}
            return {**node, "data": checksums.get(node["data"], node["data"])}

        self.leaves_on_device = False
        self.blobs = {checksums.get(name, name): copies.get(name, blob) for name, blob in self.blobs.items()}
        self.sharded = {checksums.get(name, name) for name in self.sharded}
        self.hashed = {memory: (checksums.get(name, name), blob) for memory, (name, blob) in self.hashed.items()}
        return cast(T, renamed(tree)) if checksums else tree

    @functools.cached_property
    def _known_secrets(self) -> frozenset[str]:
        return secrets.known()

    def _is_secret(self, value: str | bytes, name: str, *, listed: bool) -> bool:
        if self._with_secrets or len(value) < 4 or (isinstance(value, bytes) and len(value) > 1 << 16):
            return False
        text = value if isinstance(value, str) else value.decode("latin-1")
        return secrets.is_secret(name, text, self._known_secrets, listed=listed or isinstance(value, bytes))

    def encode_state(self, value: object, path: str) -> Any:
        """As `encode`, but a value that holds other objects, or a long container, is packed."""
        before = dict(self.blobs), set(self.sharded)
        try:
            self._longest = _LONG
            return self.encode(value, path)
        except _NotPlain as error:
            self.blobs, self.sharded = before
            packer = Packer(can_store, lambda _: None)
            try:
                packer.add(value)
            except NotPacked as cause:
                raise ReproError(f"{path} holds a {cause}, which a checkpoint cannot store. {_REMEDY}") from error
        finally:
            self._longest = sys.maxsize
        return {"$": "packed", "tables": self.encode(packer.tables, path)}

    def encode(self, value: Any, path: str, depth: int = 0, name: str | None = "", *, listed: bool = False) -> Any:
        """`name` is the value's key, by which a secret may be told. It is None for a key itself."""
        cls = type(value)
        is_text = cls in (str, bytes) and name is not None
        if value is secrets.WITHHELD or (is_text and self._is_secret(value, name or "", listed=listed)):
            return {"$": "secret"}
        if value is None or cls in (bool, str):
            return value
        if cls is int:
            return value if abs(value) < 1 << 53 else {"$": "int", "hex": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"$": "float", "hex": struct.pack(">d", value).hex()}
        if depth >= MAX_DEPTH:
            raise ReproError(f"{path:.200} is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
        node = self._container(value, path, depth + 1, name)
        if node is None:
            node = self._leaf(value, path)
        if node is None and frameworks.is_jax(value):
            raise ReproError(f"{path} {frameworks.NO_JAX}")
        if node is None:
            raise _NotPlain(
                f"{path} is a {cls.__module__}.{cls.__qualname__} that a checkpoint cannot store. {_REMEDY}"
            )
        return node

    def _container(self, value: Any, path: str, depth: int, name: str | None) -> Node | list[object] | None:
        cls = type(value)

        def items() -> list[object]:
            listed = cls is not tuple or len(value) != 2  # an attribute comes as a pair of its value and a flag
            return [self.encode(item, f"{path}[{i}]", depth, name, listed=listed) for i, item in enumerate(value)]

        def pairs() -> list[list[object]]:
            named, found = len(value) <= _MAX_NAMES, []
            for key, item in value.items():
                inner = None if name is None else secrets.name_inside(name, key) if named else ""
                encoded_key = self.encode(key, f"A key of {path}", depth, None)
                listed = not (named and type(key) is str)
                found.append([encoded_key, self.encode(item, f"{path}[{key!r}]", depth, inner, listed=listed)])
            return found

        if cls in (list, tuple, deque, set, dict, OrderedDict, Counter, defaultdict) and len(value) > self._longest:
            raise _NotPlain(f"{path} is long")
        if cls is list:
            return items()
        if cls is tuple and _is_tagged(value):
            payload = self.encode(value[1], f"{path}[1]", depth, None if value[0] in _TAGS_OF_PATHS else name)
            return {"$": "tuple", "items": [value[0], payload]}
        if cls is tuple:
            return {"$": "tuple", "items": items()}
        if cls in (set, frozenset):
            return {"$": cls.__name__, "items": sorted(items(), key=json.dumps)}
        if cls is deque:
            return {"$": "deque", "items": items(), "maxlen": value.maxlen}
        if cls in _MAPPINGS.values():
            return {"$": cls.__name__, "items": pairs()}
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return {"$": "defaultdict", "items": pairs(), "factory": value.default_factory.__name__}
        return None

    def _leaf(self, value: Any, path: str) -> Node | None:
        cls = type(value)
        if cls in (bytes, bytearray):
            return {"$": cls.__name__, "data": self.add("uint8", [len(value)], lambda: value)}
        if cls is complex:
            return {"$": "complex", "hex": struct.pack(">dd", value.real, value.imag).hex()}
        if cls is range:
            return {"$": "range", "items": [self.encode(n, "") for n in (value.start, value.stop, value.step)]}
        if cls is Rows and isinstance(value[0], np.ndarray):
            return {"$": "rows", "chunks": list(map(self._stacked, chunks_of(value)))}
        if isinstance(value, Path):
            return {"$": "path", "text": str(value)}
        if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
            return self._numpy(value)
        return next(filter(None, (codec.encode(value, self, path) for codec in CODECS.active())), None)

    def _stacked(self, rows: list[Any]) -> Node:
        dtype, shape = rows[0].dtype, [len(rows), *rows[0].shape]
        data = self.add("", shape, lambda: np.array(rows, dtype).reshape(-1).view(np.uint8).data)
        form = {"shape": shape, "order": list(range(len(shape))), "layout": None}
        return {"$": "ndarray", "dtype": dtype.str, **form, "data": data}

    def _numpy(self, value: ArrayLike) -> Node:
        array = np.asarray(value)
        if isinstance(value, np.generic):
            return {"$": "scalar", "dtype": array.dtype.str, "hex": array.tobytes().hex()}
        order = list(range(array.ndim)) if array.flags.c_contiguous else layouts.memory_order(array.strides)
        stored = array.transpose(order)
        data = self.add(
            array.dtype.name if array.dtype.isnative else "",
            stored.shape,
            lambda: np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data,
        )
        form = {"shape": list(array.shape), "order": order, "layout": _layout(array, order)}
        return {"$": "ndarray", "dtype": array.dtype.str, **form, "data": data}


def _layout(array: NDArray[Any], order: Sequence[int]) -> list[int] | None:
    """NumPy aligns no array in particular, so its results do not depend on the offset."""
    size = array.itemsize
    if array.flags.c_contiguous or not size or any(stride % size for stride in array.strides):
        return None
    return layouts.of(array.shape, order, [stride // size for stride in array.strides], 0, size)


def _laid_out(array: NDArray[Any], layout: Sequence[int]) -> NDArray[Any]:
    (length, start), size = layouts.span(array.shape, layout), array.itemsize
    strides = [stride * size for stride in layout[:-1]]
    view: NDArray[Any] = np.ndarray(array.shape, array.dtype, np.empty(length, array.dtype), start * size, strides)
    view[...] = array
    return view


class Trial(Encoder):
    """Finds what cannot be stored, and reads no array."""

    def __init__(self) -> None:
        super().__init__(with_secrets=True)

    def add(self, dtype: str, shape: Sequence[int], read: Callable[[], Data], memory: Hashable = None) -> str:
        return ""


class _Postponing(Encoder):
    def __init__(self) -> None:
        super().__init__(with_secrets=True)
        self.reads: dict[str, Callable[[], Data]] = {}

    def add_large(self, dtype: str, shape: Sequence[int], read: Callable[[], Data], memory: Hashable) -> str:
        self.reads[str(memory)] = read
        return str(memory)


def tree_of_state(value: object, path: str) -> Any:
    """What `encode_state` gives, with the large arrays hashed on several threads."""
    encoder = _Postponing()
    tree = encoder.encode_state(value, path)
    with ThreadPoolExecutor(blobs.THREADS) as threads:
        checksums = threads.map(lambda read: blobs.checksum(read()), encoder.reads.values())
        return encoder.rename(tree, dict(zip(encoder.reads, checksums)), {})


def can_store(value: object) -> bool:
    """Whether a checkpoint can hold it without packing."""
    try:
        Trial().encode(value, "")
    except ReproError:
        return False
    return True


class Decoder:
    """Turns trees back into values. Each array gets memory of its own, even where equal bytes were stored once."""

    def __init__(
        self,
        stored: Mapping[str, Blob],
        *,
        chunks: Callable[[str], list[Node]] = lambda whole: [],
        hand_over: bool = False,
    ) -> None:
        self._stored = stored
        self._handed_over: set[str] | None = set() if hand_over else None
        #: All ranks' chunks of a sharded array.
        self.chunks = chunks
        #: Whether a tensor saved from an accelerator goes to this rank's, or stays on the host.
        self.to_device = False
        #: By type of device, the one that it then goes to. Otherwise it is the current one.
        self.devices: Devices = {}
        #: What sharded arrays are to be laid out on. With nothing here, they come back whole.
        self.meshes: Sequence[Mesh] = ()
        #: What a secret comes back as, and whether there has been one.
        self.secret: object = secrets.WITHHELD
        self.withheld = False
        #: Whether packed objects get their classes. If not, they come back as namespaces and plain containers, and
        #: arrays come back dense.
        self.builds = False

    def data(self, node: Node) -> Data:
        return self._stored[node["data"]].read()

    def own(self, node: Node) -> NDArray[np.uint8]:
        """A node's bytes, aligned and writable. Change none until all nodes have been decoded."""
        data = np.frombuffer(self.data(node), np.uint8)
        fit = data.size > blobs.PIECE and data.flags.writeable and data.ctypes.data % blobs.ALIGNMENT == 0
        if fit and self._handed_over is not None and node["data"] not in self._handed_over:
            self._handed_over.add(node["data"])
            return data
        copy = np.frombuffer(blobs.allocate(data.size), np.uint8)
        copy[:] = data
        return copy

    def decode(self, node: object) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag = node["$"]
        if "items" in node:
            return _rebuild(tag, self.decode(node["items"]), node)
        if tag == "packed":
            try:
                return unpack(self.decode(node["tables"]), (lambda _: None) if self.builds else None)[0]
            except Missing as error:
                raise ReproError(f"{error}. Define it before the resume.") from None
        if tag == "rows":
            return Rows(row for chunk in node["chunks"] for row in _unstacked(self.decode(chunk)))
        if tag == "secret":
            self.withheld = True
            return self.secret
        if tag == "int":
            return int(node["hex"], 16)
        if tag == "float":
            return struct.unpack(">d", bytes.fromhex(node["hex"]))[0]
        if tag == "complex":
            return complex(*struct.unpack(">dd", bytes.fromhex(node["hex"])))
        if tag in ("bytes", "bytearray"):
            return (bytes if tag == "bytes" else bytearray)(self.data(node))
        if tag == "path":
            return Path(node["text"])
        if tag == "scalar":
            return np.frombuffer(bytes.fromhex(node["hex"]), node["dtype"])[0]
        if tag == "ndarray":
            flat = np.frombuffer(self.own(node).data, node["dtype"])
            array = flat.reshape([node["shape"][axis] for axis in node["order"]])
            array = array.transpose(layouts.inverse(node["order"]))
            return _laid_out(array, node["layout"]) if self.builds and node.get("layout") else array
        framework = tag.partition(".")[0]
        if framework not in frameworks.NAMES:
            raise _unknown(tag)
        return CODECS.of(framework).decode(node, self)


def _unstacked(chunk: Any) -> list[Any]:
    """Its rows, without a copy. A tensor must keep its alignment, and count its own changes."""
    if isinstance(chunk, np.ndarray):
        return list(chunk) if chunk.ndim > 1 else [chunk[index, ...] for index in range(len(chunk))]
    is_aligned = chunk.stride(0) * chunk.element_size() % blobs.ALIGNMENT == 0
    return [row.data if is_aligned else row.clone() for row in chunk]


def copy_of(value: T, meshes: Sequence[Mesh] = (), *, to_device: bool = True) -> T:
    """A value as a checkpoint would give it back."""
    encoder = Encoder(with_secrets=True)
    tree = encoder.encode_state(value, "")
    decoder = Decoder(encoder.blobs)
    decoder.meshes, decoder.to_device, decoder.devices = meshes or encoder.meshes, to_device, encoder.devices
    decoder.builds = True
    return cast(T, decoder.decode(tree))


def _rebuild(tag: str, items: list[Any], node: Node) -> object:
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(items))
    if tag in _COLLECTIONS:
        return note_if_set(_COLLECTIONS[tag](items))
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[node["factory"]], items)
    if tag == "deque":
        return deque(items, node["maxlen"])
    if tag == "range":
        return range(*items)
    raise _unknown(tag)


def _unknown(tag: str) -> ReproError:
    return ReproError(f"The checkpoint holds a value of the unknown type {tag!r}. Upgrade dist_repro.")
