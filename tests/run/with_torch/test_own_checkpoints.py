"""`Run(None, ...)` beside the user's own `torch.save` or DCP."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from dist_repro import ReproError
from dist_repro.torch import DataLoader, VirtualRanks
from tests.torch.training import Noisy, bits, network


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy(60)[index][0].fill_(index / 60).add(torch.rand(8)) for index in range(60))


class Own:
    """3 epochs of 5 steps. It saves in the place `at`, and goes on."""

    def __init__(
        self, path, *, workers=0, gather=False, sampler=False, stream=False, accumulate=1, extra=dict, net=None
    ):
        self.path, self.gather, self.accumulate = path, gather, accumulate
        self.rank = dist_repro.init(5).rank
        with dist_repro.shared("setup"):
            self.net = (net or network)()
        self.model = DistributedDataParallel(self.net) if dist.is_initialized() else self.net
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.7)
        data = Stream() if stream else Noisy(20 * dist_repro.current().world_size)
        order = {"sampler": torch.utils.data.DistributedSampler(data)} if sampler else {"shuffle": not stream}
        self.stock = torch.utils.data.DataLoader(data, 4, num_workers=workers, **order)
        self.loader = DataLoader.from_loader(self.stock, **({"shards": 1} if stream else {}))
        self.extra = extra()
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "loader")}
        self.run = dist_repro.Run(None, {**self.state, **self.extra})

    def save(self):
        value = self.run.state_dict(gather=True) if self.gather else None
        if self.rank == 0:
            parts = {"model": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save({**parts, "run": value or self.run.state_dict()}, self.path)

    def load(self):
        saved = torch.load(self.path, weights_only=True)
        self.net.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.run.load_state_dict(saved["run"])
        return self

    def loss(self, batch):
        scale = 1 + sum(torch.rand((), generator=one) for one in self.extra.values() if type(one) is torch.Generator)
        loss = self.model(batch[0] if isinstance(batch, list) else batch).square().mean() * scale
        for meter in (one for one in self.extra.values() if type(one) is dict):
            loss, meter["last"] = loss * (1 + meter["last"]), loss.item()
        return loss

    def train(self, at=None, *, between=int):
        for epoch in range(self.loader.epoch, 3):
            for batch in self.run.steps(self.loader):
                updates = (self.run.steps_done + 1) % self.accumulate == 0
                with torch.enable_grad() if updates else self.model.no_sync():
                    self.loss(batch).backward()
                if updates:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                if at == self.run.steps_done + 1:
                    self.save()
            self.scheduler.step()
            between()
            if at == f"epoch {epoch}":
                self.save()
            between()
        return bits([self.net if self.rank == 0 else list(self.net.parameters()), self.optimizer])


def resumes_exactly(path, at, **options):
    straight = Own(path, **options).train(at)
    dist.barrier()
    return Own(path, workers=1, **options).load().train() == straight


@pytest.mark.parametrize(("at", "sampler"), [(7, False), (7, True), (10, False), ("epoch 0", False)])
def test_a_save_on_rank_0_alone_resumes_exactly(three, tmp_path, at, sampler):
    assert three.run(lambda: resumes_exactly(tmp_path / "last.pt", at, sampler=sampler)) == [True] * 3
    assert os.listdir(tmp_path) == ["last.pt"]


def test_control_the_same_save_without_our_value_differs(three, tmp_path):
    def launch():
        straight = Own(tmp_path / "last.pt").train(7)
        dist.barrier()
        job = Own(tmp_path / "last.pt")
        job.run.load_state_dict = lambda _: job.loader.load_state_dict({**job.loader.state_dict(), **place})
        return job.load().train() == straight

    place = {"epoch": 1, "position": 2}
    assert three.run(launch) == [False] * 3


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.seen = torch.zeros(8)

    def forward(self, x):
        self.seen = (self.seen + x.mean(0)) / 2
        return super().forward(x - self.seen)


OF_THEIR_OWN = {
    "state['rng']": {"extra": lambda: {"rng": torch.Generator().manual_seed(dist.get_rank())}},
    "its own share of the data": {"stream": True},
    "accumulating": {"accumulate": 2},
    "state['meter'] differs": {"extra": lambda: {"meter": {"last": 0.0}}},
    "state['model'] differs": {"net": Averaging},
}


@pytest.mark.parametrize("what", OF_THEIR_OWN)
def test_state_of_each_rank_is_refused_until_it_is_gathered(three, tmp_path, what):
    def refused():
        job = Own(tmp_path / "last.pt", **OF_THEIR_OWN[what])
        job.save = job.run.state_dict
        job.train(7)

    message = three.refusal(refused)
    assert what in message and "gather=True" in message
    assert three.run(lambda: resumes_exactly(tmp_path / "last.pt", 7, gather=True, **OF_THEIR_OWN[what])) == [True] * 3


def test_draws_between_steps_are_exact_or_stopped(three, tmp_path):
    def train(job, at=None):
        draws = []
        job.train(at, between=lambda: draws.append(torch.rand(()).item()))
        return draws

    def launch(at, gather, draws_first=False):
        straight = train(Own(tmp_path / "last.pt", gather=gather), at)
        dist.barrier()
        job = Own(tmp_path / "last.pt").load()
        if draws_first:
            torch.rand(())
        return train(job)[-4:] == straight[-4:]

    assert three.run(launch, 5, False) == three.run(launch, "epoch 0", True) == [True] * 3
    assert "gather=True" in three.refusal(lambda: launch("epoch 0", False, draws_first=True))


@pytest.mark.only_in("torch", "newest-torch")
def test_it_is_a_stateful_of_dcp(three, tmp_path):
    def launch():
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as whole

        class Optimizer:
            def __init__(self, job):
                self.parts = job.model, job.optimizer

            def state_dict(self):
                return whole.get_optimizer_state_dict(*self.parts)

            def load_state_dict(self, state):
                whole.set_optimizer_state_dict(*self.parts, state)

        first, second = Own(None), None
        first.save = lambda: dcp.save({"model": first.net, "optimizer": Optimizer(first), "run": first.run}, **where)
        straight = first.train(7), bits(first.net)
        second = Own(None, workers=1)
        dcp.load({"model": second.net, "optimizer": Optimizer(second), "run": second.run}, **where)
        return second.run.steps_done, (second.train(), bits(second.net)) == straight

    where = {"checkpoint_id": tmp_path}
    assert three.run(launch) == [(7, True)] * 3


@pytest.mark.only_in("torch", "newest-torch")
def test_a_sharded_model_resumes_through_dcp(three, tmp_path):
    def train(resume):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as whole
        from torch.distributed.fsdp import fully_shard

        dist_repro.init(5)
        with dist_repro.shared("setup"):
            model = fully_shard(network())
        optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(Noisy(60), 4, shuffle=True)
        run = dist_repro.Run(None, {"model": model, "optimizer": optimizer, "loader": loader})

        def parts():
            return dict(zip(("model", "optimizer"), whole.get_state_dict(model, optimizer)))

        if resume:
            dcp.load(saved := {**parts(), "run": run.state_dict(gather=True)}, checkpoint_id=tmp_path)
            whole.set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
            run.load_state_dict(saved["run"])
        for x, _ in run.steps(loader):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if run.steps_done == 2:
                dcp.save({**parts(), "run": run.state_dict(gather=True)}, checkpoint_id=tmp_path)
        return bits([[parameter.to_local() for parameter in model.parameters()], list(model.buffers())])

    assert three.run(train, False) == three.run(train, True)


def test_virtual_ranks_resume_on_another_number_of_processes(three, tmp_path):
    def train(resume):
        rank = dist_repro.init(5).rank
        with dist_repro.shared("setup"):
            net = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 4))
        ranks, optimizer = VirtualRanks(4, net), torch.optim.AdamW(net.parameters())
        loader = DataLoader.from_loader(torch.utils.data.DataLoader(Noisy(48), 2, True), virtual_ranks=4)
        run = dist_repro.Run(None, {"net": net, "optimizer": optimizer, "loader": loader})
        if resume:
            for part, saved in zip((net, optimizer, run), torch.load(tmp_path / "last.pt", weights_only=True)):
                part.load_state_dict(saved)
        for batch in run.steps(loader):
            optimizer.zero_grad()
            for x, _ in ranks.each(batch):
                net(x).square().mean().backward()
            optimizer.step()
            if run.steps_done == 2 and rank == 0:
                torch.save([part.state_dict() for part in (net, optimizer, run)], tmp_path / "last.pt")
        return bits(net)

    assert three.run(train, False) == [train(True)] * 3


@pytest.mark.only_in("torch", "newest-torch")
def test_a_sharded_model_on_virtual_ranks_resumes_unsharded(three, tmp_path):
    def start(sharded):
        from torch.distributed.fsdp import fully_shard

        dist_repro.init(5)
        with dist_repro.shared("setup"):
            net = fully_shard(nn.Linear(8, 4)) if sharded else nn.Linear(8, 4)
        return VirtualRanks(4, net), dist_repro.Run(None, {"net": net})

    def save():
        _ranks, run = start(True)
        list(run.steps(2))
        return run.state_dict()

    value, (_ranks, run) = three.run(save)[0], start(False)
    run.load_state_dict(value)
    assert run.steps_done == 2


def test_it_writes_nothing_and_its_value_is_small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    job = Own(None, net=lambda: nn.Linear(8, 40_000))
    job.train()
    (text,) = job.run.state_dict().values()
    assert len(text) < 40_000 and not os.listdir() and signal.getsignal(signal.SIGTERM) == handler


def test_a_change_after_the_save_in_its_step_is_refused(tmp_path):
    job = Own(tmp_path / "last.pt")
    with (
        pytest.raises(dist_repro.ReproError, match=r"state\['scheduler'\] changed after run.state_dict"),
        job.run.step(),
    ):
        job.optimizer.step()
        job.save()
        job.scheduler.step()


def test_what_is_refused(tmp_path):
    Own(tmp_path / "last.pt").train(7)
    saved, job = torch.load(tmp_path / "last.pt"), Own(None)
    ((key, text),) = saved["run"].items()
    with_directory = dist_repro.Run(tmp_path / "run", {})
    for message, call in [
        (
            r"state\['model'\], state\['optimizer'\] is not what was saved",
            lambda: job.run.load_state_dict(saved["run"]),
        ),
        ("not from run.state_dict", lambda: job.run.load_state_dict(saved)),
        ("not from run.state_dict", lambda: job.run.load_state_dict(None)),
        ("checksum", lambda: job.run.load_state_dict({key: text[:-400]})),
        ("needs a directory", job.run.save),
        ("needs a directory", job.run.resume),
        ("needs a directory", job.run.stop),
        ("writes nothing", lambda: dist_repro.Run(None, {}, save_every=1)),
        ("writes its own", with_directory.state_dict),
    ]:
        with pytest.raises(ReproError, match=message):
            call()
    assert (job.run.steps_done, job.loader.position) == (0, 0)
    job.run.load_state_dict(saved["run"], exact=False)
    assert (job.run.steps_done, job.loader.epoch, job.loader.position) == (7, 1, 2)
