"""Our forms against torch's kernels for the CPU. Under scripts/gpu they run on the card."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import dist_repro
from dist_repro.torch.kernels.registration import FORMS
from tests.harness.device import DEVICE
from tests.torch.kernels import cases
from tests.torch.kernels.cases import AsOnCuda, Calls, Draw, by_cuda_kernel, by_torch, call_of, case
from tests.torch.training import bits

NAMES = [name for name in FORMS if "." not in name]
#: The compiler breaks a graph at CTC.
COMPILED = [name for name in NAMES if name != "_ctc_loss_backward"]
each_form = pytest.mark.parametrize("name", NAMES)
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.fixture(autouse=True)
def strict():
    dist_repro.init(1)


def changed(arguments, change):
    return [change(one.detach()) if isinstance(one, torch.Tensor) else one for one in arguments]


def cast(arguments, dtype):
    return changed(arguments, lambda one: one.to(dtype) if one.is_floating_point() else one)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def ours(name, arguments):
    operator = cases.operator_for(name, arguments)
    return as_tuple(by_cuda_kernel(operator, *changed(arguments, lambda one: one.to(DEVICE))))


def check(name, arguments, dtype=torch.float64):
    """Half precision is compared with what torch computes in float32 from the same values."""
    arguments = cast(arguments, dtype)
    expected = as_tuple(by_torch(name, *cast(arguments, torch.promote_types(dtype, torch.float32))))
    found = ours(name, arguments)
    if name == "nll_loss2d_forward" and arguments[3] == 0:  # without a reduction, the sum of weights is not defined
        found, expected = found[:1], expected[:1]
    for one, other in zip(found, expected):
        assert (one.dtype, one.device.type) == (dtype, DEVICE)
        limit = TOLERANCES[dtype] * max([1, *other[other.isfinite()].abs().tolist()])
        torch.testing.assert_close(one.cpu().to(other.dtype), other, rtol=0, atol=limit, equal_nan=True)
    return found


def calls(name, seeds, **options):
    found = [call_of(name, *case(name, seed, **options)) for seed in seeds]
    return [arguments for arguments in found if arguments]


@each_form
def test_it_agrees_with_the_cpu_and_repeats(name):
    found = calls(name, range(60 if "grid" in name else 24))
    assert len(found) >= 20
    for number, arguments in enumerate(found):
        dtypes = list(TOLERANCES)[: 2 if name == "_ctc_loss_backward" else 4]
        for dtype in (torch.float64, dtypes[number % len(dtypes)]):
            first = check(name, arguments, dtype)
        assert bits(list(ours(name, cast(arguments, dtype))[: len(first)])) == bits(list(first))


@each_form
def test_it_is_the_derivative_of_the_forward_pass(name):
    for seed in range(6):
        function, inputs = case(name, seed, DEVICE)
        with AsOnCuda():
            assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_a_gradient_of_ours_can_be_differentiated_again():
    for name in ("_adaptive_avg_pool2d_backward", "upsample_bicubic2d_backward", "reflection_pad1d_backward"):
        with AsOnCuda():
            assert torch.autograd.gradgradcheck(*case(name, 1, DEVICE), fast_mode=True)


def channels_last(tensor):
    return tensor.contiguous(memory_format=LAYOUTS.get(tensor.dim(), torch.contiguous_format))


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


@each_form
def test_it_takes_any_strides_and_leaves_its_arguments_alone(name):
    for arguments in calls(name, range(4)):
        plain = check(name, arguments)
        for change in (channels_last, with_gaps):
            given = changed(arguments, lambda one: change(one.to(DEVICE)))  # noqa: B023
            before, found = repr(changed(given, torch.Tensor.tolist)), ours(name, given)
            torch.testing.assert_close(found[: len(plain)], plain)
            memory = {one.untyped_storage().data_ptr() for one in given if isinstance(one, torch.Tensor)}
            assert repr(changed(given, torch.Tensor.tolist)) == before
            assert memory.isdisjoint(one.untyped_storage().data_ptr() for one in found)


@pytest.mark.only_in("torch", "newest-torch")
@pytest.mark.parametrize("name", COMPILED)
def test_its_result_has_the_strides_that_the_compiler_expects(name):
    for arguments in calls(name, range(6)):
        for given in (arguments, changed(arguments, channels_last)):
            expected = as_tuple(by_torch(name, *changed(given, lambda one: one.to("meta"))))
            assert list(map(strides, ours(name, given))) == list(map(strides, expected))


@each_form
def test_an_empty_batch(name):
    for arguments in calls(name, range(3), empty=True):
        check(name, arguments)


@each_form
def test_autocast_changes_nothing(name):
    for arguments in calls(name, range(3)):
        arguments = cast(arguments, torch.float32)
        with torch.autocast(DEVICE, torch.bfloat16):
            found = ours(name, arguments)
        assert bits(found[0]) == bits(ours(name, arguments)[0])


@each_form
def test_it_calls_nothing_that_varies_waits_or_follows_tf32(name):
    """On the CPU's tensors such a call would pass."""
    unwanted = {*cases.VARYING, *cases.SOMETIMES_VARYING, "mm", "bmm", "convolution", "_local_scalar_dense", "nonzero"}
    for arguments in calls(name, range(12)):
        with Calls() as seen:
            FORMS[name](*changed(arguments, lambda one: one.to(DEVICE)))
        on_host = {name} if name == "_ctc_loss_backward" else set()
        assert seen.names() & unwanted == on_host


def pooled(size):
    return partial(F.adaptive_avg_pool2d, output_size=size)


def resized(size, **options):
    return partial(F.interpolate, size=size, **options)


#: Shapes for which a matrix, a wrong order of axes or all taps at once would take far more than the op's own tensors.
LONG = [
    ("_adaptive_avg_pool2d_backward", pooled((1, 9001)), (1, 2, 1, 20_000)),
    ("_adaptive_avg_pool2d_backward", pooled((3000, 2)), (1, 2, 2, 3000)),
    ("avg_pool3d_backward", partial(F.avg_pool3d, kernel_size=(1, 1, 99), stride=1), (1, 64, 1, 1, 500)),
    ("upsample_linear1d_backward", resized(50_000, mode="linear"), (1, 2, 20_000)),
    ("upsample_bicubic2d_backward", resized((2, 3000), mode="bicubic"), (1, 2, 3000, 2)),
    ("_upsample_bicubic2d_aa_backward", resized((2, 90), mode="bicubic", antialias=True), (1, 2, 2, 9000)),
    ("reflection_pad1d_backward", partial(F.pad, pad=(999, 999), mode="reflect"), (1, 2, 20_000)),
    (
        "grid_sampler_2d_backward",
        lambda x: F.grid_sample(x, x[:, :2].movedim(1, 3), "bicubic", "zeros", True),
        (1, 8, 40, 40),
    ),
]


@pytest.mark.parametrize(("name", "function", "shape"), LONG, ids=[name for name, *_ in LONG])
def test_no_tensor_on_the_way_is_much_larger_than_the_ops_own(name, function, shape):
    arguments = call_of(name, function, [Draw(0).values(*shape).requires_grad_()])
    check(name, arguments)
    with Calls() as seen:
        FORMS[name](*changed(arguments, torch.clone))
    largest = max(result.numel() for *_, result in seen.seen if isinstance(result, torch.Tensor))
    assert largest <= 2 * max(math.prod(shape), arguments[0].numel())


@pytest.mark.parametrize("name", ["_adaptive_avg_pool2d_backward", "avg_pool3d_backward", "grid_sampler_2d_backward"])
def test_an_infinite_gradient_reaches_only_the_inputs_that_it_should(name):
    for gradient, *others in calls(name, range(8)):
        gradient = gradient.clone()
        gradient.view(-1)[0] = math.inf
        spread, expected = ours(name, [gradient, *others])[0].cpu(), as_tuple(by_torch(name, gradient, *others))[0]
        assert torch.equal(spread.isfinite(), expected.isfinite())


def test_half_precision_is_added_in_float32():
    ones, pixel = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16), torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16)
    places = torch.zeros(1, 1, 64, 64, dtype=torch.int64)
    assert ours("_adaptive_avg_pool2d_backward", [ones, pixel])[0].item() == 4096
    assert ours("adaptive_max_pool2d_backward", [ones, pixel, places])[0].item() == 4096
    assert ours("cudnn_grid_sampler_backward", [pixel, ones.new_zeros(1, 64, 64, 2), ones])[0].item() == 4096
    assert ours("nll_loss2d_forward", [ones, places[0], None, 2, -100])[0].item() == -4096


@pytest.mark.parametrize("mode", range(3))
def test_samples_that_are_nowhere_give_no_gradient_and_none_is_made_for_a_fixed_image(mode):
    grid = torch.tensor([math.nan, math.inf, -math.inf, 1e30]).view(1, 1, 4, 1).repeat(1, 1, 1, 2)
    arguments = [torch.ones(1, 2, 1, 4), torch.ones(1, 2, 3, 3), grid, mode, 0, False]
    assert not any(one.any() for one in ours("grid_sampler_2d_backward", [*arguments, [True, True]]))
    assert ours("grid_sampler_2d_backward", [*arguments, [False, True]])[0] is None


def test_unpooling_keeps_the_last_value_for_a_repeated_index():
    indices = torch.tensor([[[3, 0], [3, 3]]])
    (found,) = ours("max_unpool2d", [torch.arange(1.0, 5).view(1, 2, 2), indices, [2, 2]])
    assert found.flatten().tolist() == [2, 0, 0, 4]


def test_ignored_pixels_count_for_nothing():
    scores, target = torch.full((1, 2, 2, 2), -math.inf), torch.full((1, 2, 2), 255)
    for reduction in range(3):
        check("nll_loss2d_forward", [scores, target, None, reduction, 255])


BAD = {
    "a target of shape": ("nll_loss2d_forward", torch.zeros(1, 2, 1).long(), None, 1, -100),
    "torch.int64": ("nll_loss2d_forward", torch.zeros(1, 2, 2), None, 1, -100),
    "2 weights for 3 classes": ("nll_loss2d_forward", torch.zeros(1, 2, 2).long(), torch.ones(2), 1, -100),
    "indices of the same shape": ("max_unpool2d", torch.zeros(1, 3, 2, 1).long(), [4, 4]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_of_a_forward_pass_are_refused(message):
    name, *others = BAD[message]
    with pytest.raises(RuntimeError, match=message):
        ours(name, [torch.zeros(1, 3, 2, 2), *others])


def test_a_class_that_does_not_exist_is_refused():
    """On the CPU only, since a card's assertion would end its use in this process."""
    for label in (3, -1):
        with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
            FORMS["nll_loss2d_forward"](torch.zeros(1, 3, 1, 1), torch.full((1, 1, 1), label), None, 1, -100)


def gradients_of_all(backend):
    examples = [case(name, 2, DEVICE) for name in COMPILED]
    inputs = [[channels_last(one) for one in tensors] for _, tensors in examples]

    def loss(inputs):
        return sum(function(*tensors).square().sum() for (function, _), tensors in zip(examples, inputs))

    total = (torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(inputs)
    return total, *torch.autograd.grad(total, [tensors[0] for tensors in inputs])


@pytest.mark.slow
@pytest.mark.only_in("torch")
def test_they_serve_a_compiled_graph():
    """Without a card, the forms take the place of the CPU's kernels, as that of unpooling always does."""
    expected, served = gradients_of_all(None), set()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in set(COMPILED) - {"max_unpool2d"} if DEVICE == "cpu" else ():
            library.impl(name, lambda *arguments, name=name: served.add(name) or FORMS[name](*arguments), "CPU")
        torch.compiler.reset()
        torch.testing.assert_close(gradients_of_all("inductor" if DEVICE == "cuda" else "aot_eager"), expected)
    assert DEVICE == "cuda" or {"grid_sampler_2d_backward", "avg_pool3d_backward", "nll_loss2d_forward"} <= served
