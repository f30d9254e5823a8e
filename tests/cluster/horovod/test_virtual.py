"""Virtual ranks over MPI and over Horovod give the bits of one process."""

import pytest

from tests.harness.pool import Pool
from tests.harness.processes import mpirun


def pool(backend, size):
    def set_up():
        import dist_repro

        if backend == "horovod":
            import horovod.torch as hvd

            hvd.init()
        job = dist_repro.init(0)
        assert job.backend == backend
        return job.rank

    return Pool(lambda: mpirun(size), size, set_up, {"HOROVOD_FUSION_THRESHOLD": 0})


def loops(path):
    from tests.torch.virtual import loops as virtual

    names = ("GAN", "tied, frozen and unused", "plateau")
    return [virtual.plain(path / "plain"), *(virtual.LOOPS[name](path / name) for name in names)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    one = pool("single", 1)
    yield one.run(loops, tmp_path_factory.mktemp("alone"))[0]
    one.close()


@pytest.mark.parametrize("backend", ["mpi", "horovod"])
def test_3_processes(alone, tmp_path, backend):
    def leave_early():
        from tests.torch.virtual.test_virtual import leave_early

        leave_early("break", [2])

    three = pool(backend, 3)
    assert three.run(loops, tmp_path) == [alone] * 3
    assert "On process 1" in three.refusal(leave_early)
    three.close()
