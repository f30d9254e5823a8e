"""Bad input on 3 ranks: one error on all of them, no hang, and no checkpoint harmed."""

import logging
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader
from tests.harness import files
from tests.torch.training import Job, Noisy, network


def test_a_wrong_seed_on_one_rank(three):
    message = three.refusal(lambda: dist_repro.init(7.5 if dist.get_rank() == 1 else 7))
    assert message.startswith("On rank 1: The seed is 7.5")


def test_rank_0s_seed_wins_with_one_warning_and_one_log_line(three):
    def case():
        records, logger = [], logging.getLogger("dist_repro")
        logger.setLevel(logging.INFO)
        logger.addFilter(records.append)
        try:
            return dist_repro.init(10 + dist.get_rank()), [record.getMessage() for record in records]
        finally:
            logger.filters.clear()

    outcomes = three.outcomes(case)
    assert [outcome.value[0] for outcome in outcomes] == [dist_repro.Job(10, r, 3, r, "torch") for r in range(3)]
    assert [(len(outcome.warnings), len(outcome.value[1])) for outcome in outcomes] == [(1, 1), (0, 0), (0, 0)]
    assert "ranks 1, 2 passed another" in outcomes[0].warnings[0]
    assert all(part in outcomes[0].value[1][0] for part in ("seed 10", f"torch={torch.__version__}"))


def test_a_drawn_seed_or_one_that_a_single_host_knows_reaches_all(three):
    assert len(set(three.run(lambda: dist_repro.init().seed))) == 1
    assert three.run(lambda: dist_repro.init(5 if dist.get_rank() == 2 else None).seed) == [5] * 3


def test_only_rank_0_saves(three, tmp_path):
    def case():
        dist_repro.init(1)
        run = Run(tmp_path, {})
        run.save()
        dist_repro.init(1, timeout=20)
        dist_repro.startup.initialization.cluster().transport.timeout = 1
        if dist.get_rank() != 0:
            dist.barrier()  # they come only after rank 0 has given up, and are told the same
        with pytest.raises(ReproError) as caught:
            run.save()
        if dist.get_rank() == 0:
            dist.barrier()
        return str(caught.value)

    assert all("ranks 1, 2 did not arrive within 1 s" in message for message in three.run(case))
    assert files.checkpoints(tmp_path) == ["step-000000000000"]


def test_a_slow_rank_is_waited_for(three):
    def case():
        dist_repro.init(1)
        time.sleep(0.5 * (dist.get_rank() == 1))
        return len(dist_repro.gather_rng_state()["ranks"])

    assert three.run(case) == [3] * 3


def test_ranks_that_save_different_steps(three, tmp_path):
    def case():
        dist_repro.init(1)
        run = Run(tmp_path, {})
        list(run.steps(2 if dist.get_rank() == 2 else 1))
        run.save()

    assert "ranks 0, 1 in run.save() at step 1; rank 2 in run.save() at step 2" in three.refusal(case)
    assert files.checkpoints(tmp_path) == []


def test_a_stock_loader_in_state(three, tmp_path):
    def case():
        dist_repro.init(1)
        Run(tmp_path, {"loader": data.DataLoader(range(3))})

    assert "state['loader'] is a stock DataLoader" in three.refusal(case)


def test_something_unstorable_on_one_rank(three, tmp_path):
    def case():
        dist_repro.init(1)
        Run(tmp_path, {"log": {"file": print if dist.get_rank() == 2 else None}})

    assert three.refusal(case).startswith("On rank 2: state['log']['file']")


class Wrapped(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


DISAGREEMENTS = {
    "subset": (lambda: DataLoader(data.Subset(range(30), torch.randperm(30)[:20].tolist())), "split"),
    "wrapped subset": (lambda: DataLoader(Wrapped(data.Subset(range(30), torch.randperm(30)[:20].tolist()))), "split"),
    "tensors": (lambda: DataLoader(data.TensorDataset(torch.randperm(30)[:20])), "split"),
    "sampler": (lambda: DataLoader(range(30), sampler=data.SubsetRandomSampler(torch.randperm(30)[:20])), "split"),
    "length": (lambda: DataLoader(range(int(torch.randint(10, 9999, ())))), "dataset length"),
    "weights": (lambda: nn.Linear(2, 2).requires_grad_(False), "initial weights"),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_set_up_outside_shared(three, tmp_path, name):
    def case(enter, **options):
        dist_repro.init(1)
        with dist_repro.shared("setup") if enter else dist_repro.isolate_rng():
            return Run(tmp_path, {"x": DISAGREEMENTS[name][0]()}, **options)

    for start in (lambda: case(False).resume(), lambda: list(case(False).steps(1))):
        message = three.refusal(start)
        assert f"disagree on the {DISAGREEMENTS[name][1]}" in message and "shared()" in message
    assert three.run(lambda: case(True).resume()) == three.run(lambda: case(False, per_rank=["x"]).resume()) == [0] * 3


MISMATCHES = {
    "shape": (
        lambda job: {"model": nn.Sequential(nn.Linear(8, 9), *network()[1:])},
        "0.weight was torch.float32 (67, 8)",
    ),
    "dtype": (lambda job: {"model": network().double()}, "and is torch.float64"),
    "layers": (lambda job: {"model": network()[:2]}, "4.weight is only in the checkpoint"),
    "optimizer": (lambda job: {"optimizer": torch.optim.SGD(job.model.parameters(), 1)}, "was a torch optimizer AdamW"),
    "groups": (lambda job: {"optimizer": torch.optim.AdamW(network()[0].parameters())}, "had [6] parameters"),
    "batches": (lambda job: {"loader": DataLoader(Noisy(57), 5, True)}, "batch_size was 4 and is 5"),
    "names": (lambda job: {"extra": {}}, "Pass the same names"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_state_that_does_not_match(three, tmp_path, name):
    change, expected = MISMATCHES[name]

    def case():
        job = Job(tmp_path)
        Run(tmp_path, {**job.state, **change(job)}).resume()

    three.run(lambda: Job(tmp_path, save_every=2).train_until("step", 2))
    before = files.contents(tmp_path)
    assert expected in three.refusal(case)
    assert files.contents(tmp_path) == before


def test_a_newer_format(three, tmp_path):
    three.run(lambda: Job(tmp_path, save_every=1).train_until("step", 2))
    files.file_of(tmp_path, 2, "manifest").write_text('{"version": 7}')
    before = files.contents(tmp_path)
    assert "Upgrade dist_repro" in three.refusal(lambda: Job(tmp_path).train())
    assert files.contents(tmp_path) == before
