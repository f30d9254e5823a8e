import importlib
import importlib.util
import sys

import pytest

from tests.harness import legs
from tests.harness.pool import Pool
from tests.harness.preloaded import Preloaded
from tests.harness.processes import forking, torchrun
from tests.harness.release import RELEASES, released_ranks
from tests.harness.torch_ranks import join_group

TRAINERS = "lightning.pytorch", "transformers.trainer"


@pytest.fixture(scope="session")
def three():
    yield (ranks := Pool(lambda: torchrun(3), 3, join_group, forking(*TRAINERS)))
    ranks.close()


def import_trainers():
    for name in (*TRAINERS, "torch._dynamo", "torch.distributed.fsdp", "tests.integrations.hooked"):
        importlib.import_module(name)
    if importlib.util.find_spec("trl"):
        importlib.import_module("trl.trainer.dpo_trainer"), importlib.import_module("trl.trainer.sft_trainer")
    return 0


@pytest.fixture(scope="package")
def launch():
    """`launch(size, function, ...)` runs a function as a job of its own, and returns each rank's `Leg`."""
    parent = Pool(lambda: [sys.executable], 1, import_trainers)
    yield lambda *args, **kwargs: parent.run(lambda: legs.launch(*args, **kwargs))[0]
    parent.close()


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    """Under torchrun, which the trainers recognise."""
    with released_ranks(request.param, lambda: torchrun(3), 3, join_group, forking(*TRAINERS)) as ranks:
        yield ranks


@pytest.fixture(scope="package")
def preloaded():
    yield (server := Preloaded(*TRAINERS, "sklearn.datasets"))
    server.close()
