"""What a tensor or an object outside `state` has besides its values. Each is resumed without a step to repeat."""

import ctypes
import textwrap
import types
import weakref

import pytest
import torch
from torch import nn

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.state import joining
from tests.harness.cli import diff
from tests.harness.scripts import execute
from tests.run.with_torch.test_replaced_data import count_up, go_back, in_a_variable, in_an_attribute, in_place, launch


def in_an_object(path, make, change, use):
    def change_inside(box, step):
        box.secret = change(box.secret, step)
        return box

    return in_a_variable(path, lambda: types.SimpleNamespace(secret=make()), change_inside, lambda b: use(b.secret))


def trainable():
    return torch.ones(3, requires_grad=True)


def with_gradient(weight):
    return [weight.tolist(), [-1.0] * 3 if weight.grad is None else weight.grad.tolist()]


def descend(weight, step):
    (weight * torch.randn(3)).sum().backward()
    if step % 3 == 2:
        with torch.no_grad():
            weight -= weight.grad
        weight.grad = None
    return weight


def descend_anew(weight, step):
    return descend(trainable() if step % 3 == 0 else weight, step)


def aged(tensor, step):
    tensor.age = getattr(tensor, "age", 0) + 1
    return tensor


def lay_out_anew(matrix, step):
    if step == 1:
        matrix.data = matrix.contiguous() if matrix.stride(0) == 1 else matrix.T.contiguous().T
    return matrix.add_(1)


def grow(weight, step):
    weight.grad, weight.data = None, torch.randn(4 + step)
    weight.square().sum().backward()
    return weight


def with_code(tensor, step):
    tensor = tensor + 1
    tensor.shifted = lambda: step
    return tensor


def doubled(gradient):
    return 2 * gradient


def hooked():
    weight = trainable()
    return weight, weight.register_hook(doubled)


def slope(weight):
    return torch.autograd.grad(weight.sum(), weight)[0]


class Easy:
    level = 1


class Hard(Easy):
    level = 2


def at_step_1(change):
    return in_place(lambda value, step: step == 1 and change(value))


CASES = {
    "a gradient": (trainable, descend, with_gradient),
    "a parameter's gradient": (lambda: nn.Parameter(torch.ones(3)), descend, with_gradient),
    "a new tensor's gradient": (trainable, descend_anew, with_gradient),
    "a dropped gradient": (lambda: descend(trainable(), 0), at_step_1(lambda w: delattr(w, "grad")), with_gradient),
    "a frozen parameter": (lambda: nn.Parameter(torch.ones(3), False), lambda w, _: w.add_(1), torch.clone),
    "resized": (trainable, grow, with_gradient),
    "code is left out": (lambda: torch.ones(3), with_code, torch.clone),
    "thawed": (lambda: torch.ones(3), at_step_1(torch.Tensor.requires_grad_), lambda w: w.requires_grad),
    "frozen": (trainable, at_step_1(lambda w: w.requires_grad_(False)), lambda w: w.requires_grad),
    "an attribute": (lambda: aged(torch.ones(3), 0), aged, lambda w: w.age),
    "a deleted attribute": (
        lambda: aged(torch.ones(3), 0),
        at_step_1(lambda w: delattr(w, "age")),
        lambda w: hasattr(w, "age"),
    ),
    "a new tensor's attribute": (lambda: aged(torch.ones(3), 0), lambda w, _: aged(aged(w + 1, 0), 0), lambda w: w.age),
    "strides": (lambda: torch.zeros(3, 4), lay_out_anew, torch.Tensor.stride),
    "plain strides": (lambda: torch.zeros(4, 3).T, lay_out_anew, torch.Tensor.stride),
    "limits": (lambda: torch.finfo(), lambda old, step: torch.finfo(torch.half) if step == 1 else old, lambda f: f.eps),
    "a hook that is taken off": (hooked, at_step_1(lambda pair: pair[1].remove()), lambda pair: slope(pair[0])),
    "a number of C": (ctypes.c_double, in_place(count_up), lambda number: number.value),
    "a class": (Easy, at_step_1(lambda one: setattr(one, "__class__", Hard)), lambda one: one.level),
}


@pytest.mark.parametrize("train", [in_a_variable, in_an_object, in_an_attribute])
@pytest.mark.parametrize("name", CASES)
def test_it_comes_back(tmp_path, name, train):
    straight = launch(train, tmp_path, *CASES[name])
    assert straight[4] != straight[0]
    for step in (2, 4, 5):  # the later checkpoints are those of a resumed run
        go_back(tmp_path, step)
        assert launch(train, tmp_path, *CASES[name]) == straight


@pytest.mark.parametrize("train", [in_a_variable, in_an_object, in_an_attribute])
def test_a_hook_that_training_has_put_on_a_tensor_stops_the_resume(tmp_path, train):
    case = trainable, at_step_1(lambda weight: weight.register_hook(doubled)), slope
    assert launch(train, tmp_path, *case)[4] == [2.0] * 3
    go_back(tmp_path)
    with pytest.raises(ReproError, match=r"<hooks> was doubled|put doubled into"):
        launch(train, tmp_path, *case)


def test_a_class_of_the_training_function(tmp_path):
    def train():
        class Meter:
            history = []  # noqa: RUF012

        dist_repro.init(1)
        meter = Meter()
        with Run(tmp_path, {}, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                meter.history.append(step)
                if step == 1:

                    class Unused:
                        pass

        return meter.history

    assert train() == list(range(6))
    go_back(tmp_path)
    assert train() == list(range(6))


def test_a_gradient_in_a_long_list(tmp_path):
    change = in_place(lambda weights, _: weights[7].sum().backward())
    case = lambda: [trainable() for _ in range(300)], change, lambda weights: with_gradient(weights[7])
    straight = launch(in_a_variable, tmp_path, *case)
    go_back(tmp_path)
    assert launch(in_a_variable, tmp_path, *case) == straight and straight[5][1] == [5.0] * 3


def test_a_tensor_in_state_has_them_too(tmp_path):
    def train():
        dist_repro.init(1)
        scale, seen = torch.ones(3), []
        with Run(tmp_path, {"scale": scale, "seen": seen}, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                if step == 1:
                    scale.requires_grad_()
                seen.append([aged(scale, step).age, scale.requires_grad])
        return seen

    straight = train()
    go_back(tmp_path)
    assert train() == straight and straight[5] == [6, True]


def test_gradients_before_the_first_update_of_an_optimizer_outside_state(tmp_path):
    def make():
        layer = nn.Linear(1, 1)
        return layer, torch.optim.SGD(layer.parameters(), 0.1)

    def change(held, step):
        held[0](torch.ones(1)).backward()
        if step == 4:
            held[1].step()

    case = make, in_place(change), lambda held: held[0].weight
    straight = launch(in_a_variable, tmp_path, *case)
    go_back(tmp_path)
    assert launch(in_a_variable, tmp_path, *case) == straight


def test_a_class_that_only_its_objects_write_into(tmp_path):
    code = """
        import zlib, dist_repro

        class Meter:
            history, dist_repro_exempt = [], ("digest",)

            def add(self, value):
                self.history.append(value)
                type(self).last, type(self).digest = value, zlib.compressobj()

        class Rows:
            cache = {}

            def __getitem__(self, index):
                return self.cache.setdefault(index, zlib.compressobj())

        def main(path):
            dist_repro.init(1)
            with dist_repro.Run(path, {}, save_every=1, keep=9, trace=False) as run:
                run.resume()
                for step in run.steps(6):
                    seen = getattr(meter, "last", None), list(meter.history)
                    meter.add(step), rows[step]
            return seen

        meter, rows = Meter(), Rows()
        RESULT = main(PATH)
    """
    straight = execute(textwrap.dedent(code), str(tmp_path / "run"))
    go_back(tmp_path / "run", 5)
    assert execute(textwrap.dedent(code), str(tmp_path / "run")) == straight == (4, [0, 1, 2, 3, 4])


def test_a_tensor_is_no_secret_whatever_its_name(tmp_path):
    def make():
        return types.SimpleNamespace(api_key=aged(torch.ones(3), 0))

    case = make, in_place(lambda box, step: aged(box.api_key, step)), lambda box: box.api_key.age
    straight = launch(in_a_variable, tmp_path, *case)
    go_back(tmp_path)
    assert launch(in_a_variable, tmp_path, *case) == straight == [1, 2, 3, 4, 5, 6]


def test_nor_is_a_list_of_numbers(tmp_path):
    case = lambda: types.SimpleNamespace(pwd=[]), in_place(lambda box, step: box.pwd.append(step)), lambda box: box.pwd
    straight = launch(in_a_variable, tmp_path, *case)
    go_back(tmp_path)
    assert launch(in_a_variable, tmp_path, *case) == straight and straight[5] == [0, 1, 2, 3, 4]


def test_a_tensor_that_differs_by_process_is_found_although_it_has_a_gradient():
    def saved(number):
        parts = {"grad": ("value", torch.ones(2))}
        return {"w": ("tensor", {"own": ("contents", torch.full((2,), number)), "parts": parts, "without": []})}

    assert list(joining.differing_arrays([saved(1.0), saved(1.0), saved(2.0)])) == ["w"]
    assert list(joining.differing_arrays([saved(1.0)] * 3)) == []


def test_diff_sees_a_gradient(tmp_path):
    for name, factor in (("a", 1), ("b", 1), ("c", 2)):
        change = in_place(lambda weight, _, factor=factor: (weight * factor).sum().backward())
        launch(in_a_variable, tmp_path / name, trainable, change, lambda _: 0)
    a, b, c = (tmp_path / name / "checkpoints" / "step-000000000004" for name in "abc")
    assert diff(a, b)["verdict"] == "identical"
    assert diff(a, c)["verdict"] != "identical"


@pytest.mark.parametrize("is_in_state", [True, False])
def test_a_weak_dict_by_weight(tmp_path, is_in_state):
    def train():
        dist_repro.init(1)
        net, seen = nn.Linear(1, 1), []
        box = net if is_in_state else types.SimpleNamespace()
        box.visits = weakref.WeakKeyDictionary()
        with Run(tmp_path, {"net": net, "seen": seen}, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for _ in run.steps(6):
                box.visits[net] = box.visits.get(net, 0) + 1
                seen.append(box.visits[net])
        return seen

    straight = train()
    go_back(tmp_path)
    assert train() == straight == [1, 2, 3, 4, 5, 6]


def test_flushing_denormals_from_some_step_on_stops_the_resume(tmp_path):
    case = lambda: 0, at_step_1(lambda _: torch.set_flush_denormal(True)), lambda _: torch.tensor(1e-40) * 1e30
    try:
        straight = launch(in_a_variable, tmp_path, *case)
    finally:
        torch.set_flush_denormal(False)
    assert straight[4] != straight[0]
    go_back(tmp_path)
    with pytest.raises(ReproError, match="flushes_denormals: True -> False"):
        launch(in_a_variable, tmp_path, *case)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_an_array_that_cannot_be_stored_is_named(tmp_path):
    def sparse(*_):
        return torch.randn(2, 2).to_sparse_csr()

    with pytest.raises(ReproError, match=r"in_a_variable:value is a Tensor \(torch.sparse_csr\)"):
        launch(in_a_variable, tmp_path, sparse, sparse, lambda matrix: matrix.to_dense())
