"""The ops of well-known models, listed on the meta device. tests/gpu/test_models.py trains some on a card."""

import sys

import pytest

import dist_repro
from dist_repro.torch.kernels.registration import FORMS
from tests.harness.pool import Pool
from tests.torch.kernels import cases, zoo


def suspect_ops(build, names):
    """By model, its ops that strict mode may refuse on CUDA."""
    dist_repro.init(1)
    found = {}
    for name in names:
        _, loss = build(name, "meta")
        with cases.Calls() as calls:
            loss().backward()
        ops = {cases.name_of(op) for op, arguments, _ in calls.seen if not counts_integers(op, arguments)}
        found[name] = ops & (cases.VARYING | cases.SOMETIMES_VARYING)
    return found


def counts_integers(operator, arguments):
    return cases.name_of(operator) == "cumsum" and not arguments[0].is_floating_point()


@pytest.fixture
def process():
    yield (pool := Pool(lambda: [sys.executable], 1, int))
    pool.close()


def test_none_of_torchvisions_is_refused(process):
    (found,) = process.run(suspect_ops, zoo.vision_model, list(zoo.VISION))
    assert not set().union(*found.values()) - FORMS.keys()
    need_ours = " ".join(name.partition("_")[0] for name, ops in found.items() if ops)
    assert need_ours == "alexnet vgg16 googlenet fcn deeplabv3 lraspp s3d raft"


def test_none_of_hugging_faces_is_refused():
    found = suspect_ops(zoo.hugging_face_model, zoo.HUGGING_FACE)
    assert not set().union(*found.values()) - FORMS.keys()
    assert {"_adaptive_avg_pool2d_backward", "nll_loss2d_forward"} <= found["UperNetForSemanticSegmentation"]
