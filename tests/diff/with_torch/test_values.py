"""`diff` compares the values in files, however they were spelt."""

import collections
import decimal
import enum
import json
import os
import pickle
import types
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

from dist_repro.diff.files.spans import Span
from dist_repro.diff.plain_files import compare_files
from tests.harness.cli import diff, here


class Outer:
    class Key:
        def __init__(self, *parts):
            self.parts = parts


class Tagged(torch.Tensor):
    pass


Colour = enum.Enum("Colour", "RED BLUE", module=__name__)
Key = Outer.Key


def tagged(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def sparse(indices, values):
    return torch.sparse_coo_tensor([indices], values, (4,))


def quantized(tensor, scale=0.5):
    return torch.quantize_per_tensor(tensor, scale, 0, torch.qint8)


def records(padding, last):
    dtype = np.dtype([("a", "u1"), ("b", "f8", (2,))], align=True)
    array = np.full(2 * dtype.itemsize, padding, np.uint8).view(dtype)
    array["a"], array["b"] = 1, last
    return array


def ring(*labels):
    nodes = [Key(label) for label in labels]
    for node in nodes:
        node.others = set(nodes)
    return nodes


def doubled(leaf):
    for _ in range(100):
        leaf = [leaf, leaf]
    return leaf


def cases():
    """A value, an equal one that is spelt otherwise, and one that differs."""
    z, m = torch.tensor([1 + 2j, 3 - 1j]), torch.arange(12.0).reshape(3, 4)
    a, one, two = np.arange(24.0).reshape(2, 3, 4), np.int64(1), np.int64(2)
    turned, ordered = m.T.contiguous().T, collections.OrderedDict
    layers = {"a": torch.nn.ReLU(), "b": torch.nn.Tanh()}
    channels = torch.tensor([0.5, 1, 2]), torch.zeros(3, dtype=torch.long), 0, torch.quint8
    return {
        "conj": (z.conj(), z.conj().resolve_conj(), z),
        "conj128": (z.cdouble().conj()[0], z.cdouble().conj().resolve_conj()[0], z.cdouble()[0]),
        "neg": (z.conj().imag, torch.tensor([-2.0, 1]), z.imag),
        "neg and conj": (torch._neg_view(z.conj()), torch.tensor([-1 + 2j, -3 - 1j]), torch._neg_view(z)),
        "neg integers": (torch._neg_view(m.int()), -m.int(), m.int()),
        "strided": (m[1:, ::2], m[1:, ::2].clone(), m[1:, 1::2]),
        "transposed": (m, turned, m.reshape(4, 3).T),
        "expanded": (m[:1].expand(3, 4), m[:1].repeat(3, 1), m),
        "vast": tuple(row.expand(1 << 40, 4) for row in (m[0], m[0].clone(), m[1])),
        "windows": (m.unfold(1, 2, 1), m.unfold(1, 2, 1).contiguous(), (m + 1).unfold(1, 2, 1)),
        "empty": (m[:0], torch.ones(0, 4), torch.ones(0, 3)),
        "zero": (m * 0, torch.zeros(3, 4), m * -0.0),
        "dtype": (m.half(), turned.half(), m.half().view(torch.bfloat16)),
        "float8": tuple(x.to(torch.float8_e5m2) for x in (m, turned, m + 1)),
        "parameter": (torch.nn.Parameter(m), m, torch.nn.Parameter(m + 1)),
        "parameter's attribute": tuple(tagged(torch.nn.Parameter(x), n=n) for x, n in ((m, 1), (turned, 1), (m, 2))),
        "subclass": (m.as_subclass(Tagged), turned.as_subclass(Tagged), m),
        "sparse": (sparse([2, 0, 2], [1.0, 2, 3]), sparse([0, 2], [2.0, 4]).coalesce(), sparse([0, 3], [2.0, 4])),
        "csr": (m.to_sparse_csr(), turned.to_sparse_csr(), m.flip(0).to_sparse_csr()),
        "quantized": (quantized(m)[1:], quantized(m[1:]), quantized(2 * m[1:], 1.0)),
        "by channel": tuple(torch.quantize_per_channel(x, *channels) for x in (m, turned, m + 2)),
        "nested": tuple(torch.nested.nested_tensor([x[0], x[1, :2]]) for x in (m, turned, m + 1)),
        "array": (a, np.asfortranarray(a), a[::-1]),
        "axes": (a.transpose(1, 0, 2), a.transpose(1, 0, 2).copy(), a.reshape(3, 2, 4)),
        "byte order": (a, a.astype(">f8"), a.view(">f8")),
        "array or tensor": (m.numpy(), turned.numpy(), m),
        "records": (records(0, 1), records(7, 1), records(0, 2)),
        "long double": (a.astype("g"), np.asfortranarray(a).astype("g"), a.astype("g") + 1),
        "dates": tuple(np.array([1, 2], f"M8[{unit}]") for unit in ("s", "s", "ms")),
        "text": tuple(np.array(words) for words in (["a", "bcd"], ["a", "bcd"], ["a", "bce"])),
        "objects": tuple(np.array([[1, {0, 8}], [x, None]], object, order=o) for x, o in ("aC", "aF", "bC")),
        "masked": tuple(np.ma.array(x, mask=a > n) for x, n in ((a, 3), (np.asfortranarray(a), 3), (a, 4))),
        "set": (set([0, 8, 16]), set([16, 8, 0]), {0, 8, 24}),  # noqa: C405
        "sets of objects": tuple({frozenset(map(Key, range(n, 30))), Key()} for n in (0, 0, 1)),
        "set of tensors": ({m + n for n in range(9)}, {turned + n for n in range(9)}, {m - n for n in range(9)}),
        "NumPy keys": ({one: 0.1, two: 0.9}, {two: 0.9, one: 0.1}, {two: 0.1, one: 0.9}),
        "object keys": ({Key(1): 1, Key(2): 2}, {Key(2): 2, Key(1): 1}, {Key(2): 1, Key(1): 2}),
        "deep keys": tuple({Key(doubled(n)): 1} for n in (1, 1, 2)),
        "enum keys": ({Colour.RED: 1}, {Colour.RED: 1}, {Colour.BLUE: 1}),
        "key's type": ({1: 0}, ordered({1: 0}), {"1": 0}),
        "dotted key": ({"a.b": 0}, {"a.b": 0}, {"a": {"b": 0}}),
        "list": ([1], [1], (1,)),
        "longer list": ([1], [1], [1, None]),
        "true": ([1, float("nan")], [1, float("nan")], [True, float("nan")]),
        "long": ([10**5000, "a" * 99, b"\xff" * 99], [10**5000, "a" * 99, b"\xff" * 99], [10**5000 + 1]),
        "order": (ordered(a=1, b=2), ordered(a=1, b=2), ordered(b=2, a=1)),
        "state_dict": (ordered(a=m, b=z), ordered(b=z, a=m), tagged(ordered(a=m, b=z), epoch=1)),
        "layers": tuple(torch.nn.Sequential(ordered((n, layers[n]) for n in names)) for names in ("ab", "ab", "ba")),
        "containers": tuple([collections.deque([n], 3), collections.Counter(a=1), decimal.Decimal(1)] for n in "aab"),
        "defaultdict": tuple(collections.defaultdict(make, a=1) for make in (int, int, list)),
        "cycle": (ring(1, 2, 3), ring(1, 2, 3), ring(1, 2, 4)),
        "shared": (doubled(1), doubled(1), doubled(2)),
    }


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # some of these kinds of tensor are prototypes, and others deprecated
    CASES = cases()
if torch.__version__ < "2.4":  # it cannot save these
    del CASES["float8"], CASES["nested"]

WRITERS = [
    torch.save,
    lambda value, path: torch.save(value, path, pickle_protocol=5),
    lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    lambda value, path: path.write_bytes(pickle.dumps(value)),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_values_count_and_their_spelling_does_not(tmp_path, name):
    paths = [tmp_path / side for side in ("first", "equal", "other")]
    for write in WRITERS:
        for value, path in zip(CASES[name], paths):
            write({"value": value}, path)
        assert compare_files(paths[0], paths[1]).values == []
        assert compare_files(paths[0], paths[2]).values and compare_files(paths[2], paths[1]).values


def details(a, b):
    return {value["path"]: value["detail"] for value in diff(a, b)["values"]}


def test_a_difference_is_named_and_measured(tmp_path):
    for n in (0, 1):
        long = torch.zeros(300_000)
        long[::100_000] = n * torch.tensor([1, 4, 2])
        scores = {np.int64(7): np.float32(n), (1, "a"): n}
        value = {"long": long, "wide": long[:2].expand(5, 2), "scores": scores, "seen": {n}, "l": [0] * (n + 1)}
        torch.save(types.SimpleNamespace(**value), tmp_path / str(n))
    assert details(tmp_path / "0", tmp_path / "1") == {
        "long": "float32 (300000,), 3 of 300,000 elements, by at most 4",
        "wide": "float32 (5, 2), 5 of 10 elements, by at most 1",
        "scores.int64(7)": "float32(0.0) against float32(1.0)",
        "scores.(1, 'a')": "0 against 1",
        "seen.0": "only in A",
        "seen.1": "only in B",
        "l.1": "only in B",
    }


def test_formats_compare_with_one_another(tmp_path):
    weights = torch.arange(6.0).reshape(2, 3)
    torch.save({"net": {"w": weights}}, tmp_path / "a.pt")
    for name, metadata in [("a", {"step": "1"}), ("b", {"step": "2"})]:
        safetensors.torch.save_file({"net.w": weights}, tmp_path / f"{name}.safetensors", metadata)
    np.savez(tmp_path / "a.npz", **{"net.w": np.asfortranarray(weights.numpy())})
    np.savez_compressed(tmp_path / "b.npz", **{"net.w": weights.numpy()})
    np.savez_compressed(tmp_path / "c.npz", **{"net.w": weights.numpy() + 1})
    for other in ("a.safetensors", "a.npz", "b.npz"):
        assert not details(tmp_path / "a.pt", tmp_path / other)
        assert list(details(tmp_path / "c.npz", tmp_path / other)) == ["net.w"]
    assert list(details(tmp_path / "a.safetensors", tmp_path / "b.safetensors")) == ["__metadata__.step"]
    assert "step, which is not compared" in diff(tmp_path / "a.pt", tmp_path / "a.safetensors")["notes"][0]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_code_counts(tmp_path):
    for name, layer in [("a", torch.nn.ReLU()), ("b", torch.nn.Tanh())]:
        torch.jit.trace(layer, torch.ones(1)).save(str(tmp_path / name))
    assert not details(tmp_path / "a", tmp_path / "a")
    assert any(path.startswith("code/") for path in details(tmp_path / "a", tmp_path / "b"))


@pytest.mark.parametrize(
    "write", [*WRITERS[::2], WRITERS[3], safetensors.torch.save_file, lambda value, path: np.savez(path, **value)]
)
def test_no_byte_is_overlooked(tmp_path, write):
    write({"w": torch.ones(9)}, tmp_path / "a.npz")
    write({"w": torch.zeros(9)}, tmp_path / "b.npz")
    ones, zeros = ((tmp_path / name).read_bytes() for name in ("a.npz", "b.npz"))
    cut = [ones[:size] for size in range(0, len(ones), 41)]
    for data in (ones + b"more", ones + zeros, zeros + ones, ones[:4] + ones, *cut):
        (tmp_path / "odd").write_bytes(data)
        assert diff(tmp_path / "a.npz", tmp_path / "odd")["verdict"] != "identical"


def test_a_storage_is_read_once_however_many_views_it_has(tmp_path, monkeypatch):
    flat, sizes, view = torch.ones(500_000), [], Span.view
    torch.save(list(flat.split(1000)), tmp_path / "a")
    monkeypatch.setattr(Span, "view", lambda span: sizes.append(span.size) or view(span))
    assert not compare_files(tmp_path / "a", tmp_path / "a").values
    assert 2 <= sum(sizes) / flat.nbytes < 2.5


def test_folders_are_compared_file_by_file(tmp_path):
    for name in "ab":
        (folder := tmp_path / name / "inner").mkdir(parents=True)
        torch.save({"w": torch.ones(2, 3) if name == "a" else torch.ones(3, 2).T}, folder / "model.bin")
        (folder / "config.json").write_text(json.dumps({"rate": 1, "depth": 2}, sort_keys=name == "a"))
        (folder / "log").write_text("abc")
        for taken in ("manifest.json", "trace"):  # names that a run has too
            (folder.parent / taken).write_text("{}")
        (folder / "checkpoints").touch()
        (folder / "loop").symlink_to(folder.parent)
        os.mkfifo(folder / "pipe")
    a, b = tmp_path / "a", tmp_path / "b"
    assert here("diff", a, b, "--html", tmp_path / "page").output.startswith("Identical: the folders' values.")
    torch.save({"w": torch.zeros(2, 3)}, folder / "model.bin")
    (folder / "config.json").write_text('{"rate": 3, "depth": 2}')
    (folder / "log").write_text("abd")
    (b / ".hidden").touch()
    assert details(a, b) == {
        ".hidden": "only in B",
        "inner/config.json: rate": "1 against 3",
        "inner/log": "1 of 3 bytes",
        "inner/model.bin: w": "float32 (2, 3), 6 of 6 elements, by at most 1",
    }
    shown = []
    compare_files(a / "inner/model.bin", folder / "model.bin", lambda *progress: shown.append(progress[:2]))
    assert shown == [("model.bin", 0), ("model.bin", 24)]
