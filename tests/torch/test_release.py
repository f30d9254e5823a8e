"""Jobs that an earlier release began, resumed with today's code, against that release's unbroken run."""

import pytest

from tests.harness import files
from tests.harness.cli import diff
from tests.torch import iterables
from tests.torch.sharded import Sharded
from tests.torch.training import Job
from tests.torch.virtual import loops as virtual

pytestmark = pytest.mark.slow


def test_ddp(release, three, tmp_path):
    straight = release.run(lambda: Job(tmp_path / "a").train())
    release.run(lambda: Job(tmp_path / "b", save_every=7).train_until("step", 9))
    assert files.saved_steps(tmp_path / "b") == [7]
    assert three.run(lambda: Job(tmp_path / "b", workers=1).train()) == straight
    assert three.run(lambda: Job(tmp_path / "c").train()) == straight
    assert diff(tmp_path / "a", tmp_path / "c")["verdict"] == "identical"


def test_virtual_ranks_on_another_number_of_processes(release, tmp_path):
    straight = release.run(virtual.plain, tmp_path / "a", 5)
    release.run(lambda: virtual.plain(tmp_path / "b", 5, stop=7))
    assert files.saved_steps(tmp_path / "b")[-1] == 6
    assert [virtual.plain(tmp_path / "b", 5)] * 3 == straight


@pytest.mark.only_in("torch")
def test_fsdp2(release, three, tmp_path):
    straight = release.run(lambda: Sharded(tmp_path / "a").train(9))
    release.run(lambda: Sharded(tmp_path / "b", save_every=3).train(5))
    assert files.saved_steps(tmp_path / "b") == [3]
    assert three.run(lambda: Sharded(tmp_path / "b").train(9)) == straight


def test_an_iterable_dataset(release, three, tmp_path):
    def read(name, stop=None):
        return iterables.read(tmp_path / name, lambda: iterables.Files(9, 14, 5, 11, 8, 13), shards=6, stop=stop)

    straight, begun = release.run(read, "a"), release.run(read, "b", 7)
    resumed = three.run(read, "b")
    assert [min(seen) for seen in resumed] == [7] * 3
    assert [{**first, **rest} for first, rest in zip(begun, resumed)] == straight
