"""Stopped and resumed runs against the straight one."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.torch import DataLoader
from tests.harness import files
from tests.torch.training import Job, Stop, bits, draws


@pytest.fixture(scope="module")
def straight(three, tmp_path_factory):
    path = tmp_path_factory.mktemp("straight")
    return three.run(lambda: Job(path).train())


@pytest.mark.parametrize(
    ("save_every", "stops", "resumes_at"),
    [
        pytest.param(7, [("step", 8)], 7, id="in the second epoch"),
        pytest.param(3, [("step", 9)], 9, id="before an epoch's last batch"),
        pytest.param(5, [("step", 10)], 10, id="saved on an epoch's last batch"),
        pytest.param(5, [("epoch end", 10)], 5, id="just after the inner loop"),
        pytest.param(1, [("step", 2), ("step", 3), ("epoch end", 5), ("step", 12)], 12, id="resumed again and again"),
    ],
)
def test_a_resume_equals_straight(three, straight, tmp_path, save_every, stops, resumes_at):
    for stop in stops:
        three.run(lambda stop=stop: Job(tmp_path, save_every=save_every).train_until(*stop))
    assert files.saved_steps(tmp_path)[-1] == resumes_at
    assert three.run(lambda: Job(tmp_path, workers=2).train()) == straight


def test_stock_ddp_fails_the_same_resume(three, tmp_path):
    control, warning = three.warned(lambda: Job(tmp_path / "a", pin=False).train())
    assert "no pinned reduction" in warning
    assert three.warned(lambda: Job(tmp_path / "b", pin=False).train())[0] == control
    three.warned(lambda: Job(tmp_path / "c", pin=False, save_every=7).train_until("step", 8))
    for outcome in three.outcomes(lambda: Job(tmp_path / "c", pin=False).train()):
        assert "Step 7 differs" in outcome.error[1] and "Suspects: Gradients have no pinned" in outcome.error[1]


def test_a_save_after_the_inner_loop(three, straight, tmp_path):
    three.run(lambda: Job(tmp_path).train_until("epoch end", 5, save=True))
    assert three.run(lambda: Job(tmp_path).train()) == straight


def test_a_save_forced_on_the_last_batch_runs_the_epochs_end_once(three, straight, tmp_path):
    def case(stop):
        job = Job(tmp_path)
        job.run.resume()
        for epoch in range(job.loader.epoch, 3):
            job.loader.set_epoch(epoch)
            for batch in job.loader:
                with job.run.step():
                    job.update(*batch)
                if job.run.steps_done == stop:
                    return job.run.save()
            job.scheduler.step()
        return bits(job.state)

    three.run(case, 10)
    for resumed, expected in zip(three.run(case, None), straight):
        assert {**resumed, "losses": None} == {**expected, "losses": None}


@pytest.mark.parametrize("early", [True, False], ids=["before the Run", "after resume"])
def test_sanity_checks_and_a_drawing_logger_change_nothing(three, straight, tmp_path, early):
    def case():
        job = Job(tmp_path, save_every=4)

        def sanity_check():
            job.model.eval()
            with torch.no_grad():
                for x, _ in itertools.islice(job.loader, 2):
                    job.model.module(x + torch.rand(()))
            job.model.train()

        if early:
            job.loader = job.state["loader"] = DataLoader(job.loader.dataset, batch_size=4, shuffle=True)
            sanity_check()
            job.run = Run(tmp_path, job.state)
        job.run.resume()
        if not early:
            sanity_check()
        for _ in range(job.loader.epoch, 3):
            for batch in job.loader:
                with job.run.step():
                    loss = job.update(*batch)
                if dist_repro.current().rank == 0:
                    draws()
            job.losses.append(loss)
            job.scheduler.step()
        return bits(job.state)

    assert three.run(case) == straight


def test_a_save_just_after_an_evaluation_keeps_each_ranks_buffers(three, tmp_path):
    def case(stop):
        job = Job(tmp_path / str(stop is None))
        job.run.resume()
        iterator = iter(job.loader)
        for step in range(job.run.steps_done, 3):
            with job.run.step():
                job.update(*next(iterator))
            if step == 1:
                with torch.no_grad():
                    job.model(torch.randn(4, 8))
                if stop:
                    return job.run.save()
        return bits(job.model)

    three.run(case, True)
    assert three.run(case, False) == three.run(case, None)


def test_each_rank_gets_its_own_generators_back(three, tmp_path):
    def case():
        rank = dist_repro.init(1).rank
        own = {"np": np.random.default_rng(rank), "old": np.random.RandomState(rank), "py": random.Random(rank)}
        generator = torch.Generator().manual_seed(rank)
        run = Run(tmp_path, {**own, "torch": generator}, save_every=2)
        run.resume()
        return [(*(g.random() for g in own.values()), torch.rand(1, generator=generator).item()) for _ in run.steps(3)]

    first = three.run(case)
    assert three.run(case) == [seen[2:] for seen in first]
    assert len({seen[2] for seen in first}) == 3


def test_what_ranks_share_is_stored_once_and_loads_without_wrappers(three, tmp_path):
    def case():
        dist_repro.init(1)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500)))
        run = Run(tmp_path, {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters(), 0.1))})
        for _ in run.steps(2):
            optimizer.zero_grad()
            model(torch.randn(4, 500)).square().sum().backward()
            optimizer.step()
        run.save()
        return bits(model.module)

    by_rank = three.run(case)
    assert by_rank[0] != by_rank[1]
    assert [bits(dist_repro.load(tmp_path, rank=rank)["model"]) for rank in range(3)] == by_rank
    assert files.file_of(tmp_path, 2, "tensors").stat().st_size < 1.05 * 4 * 500 * 500


def test_ranks_need_no_shared_directory_and_may_swap_theirs(three, straight, tmp_path):
    def folder(shift):
        return tmp_path / str((torch.distributed.get_rank() + shift) % 3)

    three.run(lambda: Job(folder(0), save_every=2).train_until("step", 5))
    three.run(lambda: Job(folder(1), save_every=2).train_until("step", 9))
    assert (files.saved_steps(tmp_path / "0")[-1], files.saved_steps(tmp_path / "1")[-1]) == (4, 8)
    three.run(lambda: Job(folder(0)).run.resume() == 8 or pytest.fail("an older checkpoint was used"))
    assert three.run(lambda: Job(folder(0)).train()) == straight


def test_all_ranks_fall_back_from_a_damaged_checkpoint(three, straight, tmp_path):
    three.run(lambda: Job(tmp_path, save_every=3).train_until("step", 7))
    files.flip_bit(victim := files.file_of(tmp_path, 6, "tensors"))
    resumed, warning = three.warned(lambda: Job(tmp_path).train())
    assert resumed == straight
    assert str(victim) in warning


def test_another_rank_count_is_refused_unless_opted_in(two, three, tmp_path):
    def case(**options):
        dist_repro.init(1)
        loader = DataLoader(range(60), batch_size=2)
        run = Run(tmp_path, {"loader": loader}, save_every=6)
        run.resume(**options)
        return [batch.tolist() for batch in itertools.islice(run.steps(loader), 7)], draws()

    two.run(case)
    before = files.contents(tmp_path)
    message = three.refusal(case)
    assert all(part in message for part in ("on 2 ranks", "has 3", "virtual ranks", "exact=False"))
    assert files.contents(tmp_path) == before
    results = three.run(lambda: case(exact=False))
    assert [batches[0] for batches, _ in results] == [[24, 25], [26, 27], [28, 29]]
    assert len({drawn for _, drawn in results}) == 3


def test_an_iteration_based_loop_with_accumulation(tmp_path):
    def case(path, stop=None):
        job = Job(path, save_every=1)
        job.run.resume()
        batches = (batch for _ in itertools.count() for batch in job.loader)
        for step in job.run.steps(9):
            if step == stop:
                return None
            for _ in range(2):
                job.update(*next(batches))
        return bits(job.model)

    expected = case(tmp_path / "straight")
    for stop in range(1, 9):
        case(tmp_path / "stopped", stop)
    assert case(tmp_path / "stopped") == expected


def test_a_save_in_the_middle_of_unmarked_accumulation(three, tmp_path):
    def case():
        job = Job(tmp_path, save_every=7)
        start = job.run.resume()
        for step in job.run.steps(9):
            with nullcontext() if step % 3 == 2 else job.model.no_sync():
                job.model(torch.randn(4, 8)).square().sum().backward()
            if step % 3 == 2:
                job.optimizer.step()
                job.optimizer.zero_grad()
        return start, bits(job.model)

    straight = three.run(case)
    assert three.run(case) == [(7, result) for _, result in straight]


def test_two_zipped_loaders_of_unequal_length(tmp_path):
    def case(path, stop=None):
        dist_repro.init(1)
        a, b = DataLoader(range(5), shuffle=True, name="a"), DataLoader(range(3), shuffle=True, name="b")
        run = Run(path, {"a": a, "b": b, "seen": (seen := [])}, save_every=1)
        run.resume()
        for _ in range(b.epoch, 3):
            for x, y in run.steps(zip(a, b)):
                if run.steps_done == stop:
                    raise Stop
                seen.append((int(x), int(y)))
            seen.append("end")
        return seen

    for stop in range(1, 9):
        with pytest.raises(Stop):
            case(tmp_path / "stopped", stop)
    assert case(tmp_path / "stopped") == case(tmp_path / "straight")


def test_a_prefetching_thread_is_refused(tmp_path):
    job = Job(tmp_path)
    with ThreadPoolExecutor() as threads, pytest.raises(ReproError, match="background thread"):
        threads.submit(list, job.loader).result()


def test_a_stock_loader_is_named(tmp_path):
    with pytest.warns(ReproWarning, match="stock DataLoader"):
        Job(tmp_path).run.steps(data.DataLoader(range(5)))


@pytest.mark.parametrize("misuse", [lambda loader: loader.set_epoch(0), lambda loader: [*loader, *loader]])
def test_nothing_on_the_way_back_loses_the_resumed_position(tmp_path, misuse):
    Job(tmp_path / "a", save_every=7).train_until("step", 8)
    job = Job(tmp_path / "a")
    job.run.resume()
    misuse(job.loader)
    job.run.resume = lambda: None
    assert job.train() == Job(tmp_path / "b").train()


def test_an_iterator_from_before_the_resume_is_refused(tmp_path):
    Job(tmp_path, save_every=7).train_until("step", 8)
    job = Job(tmp_path)
    next(iterator := iter(job.loader))
    job.run.resume()
    with pytest.raises(ReproError, match="Make a new one"):
        next(iterator)
