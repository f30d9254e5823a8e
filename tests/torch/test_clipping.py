"""The norm of `clip_grad_norm_` is frozen, however the values are grouped. tests/torch/virtual has it sharded."""

import math
from contextlib import nullcontext

import pytest
import torch

from dist_repro.torch import clip_grad_norm_, clipping
from tests.harness.device import gpu_paths
from tests.torch.training import bits


def by_definition(gradients):
    """With Python's integers."""
    parts = [torch.view_as_real(one) if one.is_complex() else one for one in gradients]
    values = torch.cat([one.double().flatten() for one in parts])
    scale = 2.0 ** (22 - math.frexp(values.abs().max())[1])
    return math.sqrt(sum((values * scale).square().long().tolist())) / scale


def drawn(dtypes):
    generator = torch.Generator().manual_seed(0)
    shapes = [(), (), (1,), (7,), (0, 3), (5, 3), (2, 3), (2, 3, 2, 2), (3, 3, 2, 2), (600, 1001), (1 << 18,)]
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes for dtype in dtypes]
    return [one.contiguous(memory_format=torch.channels_last) if one.dim() == 4 else one for one in values]


@pytest.mark.parametrize("paths", [nullcontext, gpu_paths])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.bfloat16, torch.float16], [torch.float64, torch.complex64]])
def test_the_norm_and_the_gradients_have_the_bits_of_the_definition(monkeypatch, paths, dtypes):
    monkeypatch.setattr(clipping, "_GPU_PIECE", 2 << 18)
    gradients = drawn(dtypes)
    parameters = [torch.empty_like(one).requires_grad_() for one in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient.clone()
    with paths():
        norm = clip_grad_norm_(parameters, 0.7)
    assert bits(norm) == bits(torch.tensor(by_definition(gradients), dtype=torch.float64).to(norm.dtype))
    for gradient in gradients:
        (torch.view_as_real(gradient) if gradient.is_complex() else gradient).mul_(0.7 / (norm + 1e-6))
    assert bits([one.grad for one in parameters]) == bits(gradients)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_value_that_is_not_finite_shows_in_the_norm_on_a_gpu_too(value):
    parameters = [torch.zeros(3, requires_grad=True) for _ in range(3)]
    for parameter, middle in zip(parameters, [1, value, 2]):
        parameter.grad = torch.tensor([1.0, middle, 1.0])
    with gpu_paths():
        assert repr(clip_grad_norm_(parameters, 1).item()) == repr(abs(value))


def test_many_large_values_do_not_overflow_in_a_gpus_piece():
    parameter = torch.zeros(1 << 22, requires_grad=True)
    parameter.grad = torch.full_like(parameter, 1 - 2**-10)
    with gpu_paths():
        assert clip_grad_norm_(parameter, 1).item() == 2046
