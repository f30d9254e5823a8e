"""The loop's variables on several ranks, and torch's objects among them."""

import copy
import gc
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader, VirtualRanks
from tests.harness import files
from tests.torch.training import Stop, bits


def parts(**options):
    dist_repro.init(1)
    with dist_repro.shared("setup"):
        model, data = nn.Linear(4, 4), torch.randn(36, 4)
    loader = DataLoader(data, batch_size=3, shuffle=True, **options)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "loader": loader}


def update(state, loss):
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def die(run, at):
    if run.steps_done == at:
        raise Stop


def resumed(train, path, at, **edits):
    with suppress(Stop):
        train(path, at)
    return train(path, None, **edits)


@pytest.mark.parametrize("background", [False, True])
def test_each_rank_gets_its_own_back(three, tmp_path, background):
    def train(path, at, **options):
        state = parts()
        state["model"] = model = nn.parallel.DistributedDataParallel(state["model"])
        with Run(path, state, save_every=1, background=background, **options) as run:
            run.resume()
            hidden, losses, best = torch.zeros(3, 4), [], None
            for _ in run.epochs(2):
                model.module.bias.data *= 0.5
                for x in run.steps(state["loader"]):
                    die(run, at)
                    hidden = model(x + hidden.detach()).tanh()
                    update(state, loss := hidden.square().mean())
                    losses.append(loss.item())
                if dist.get_rank() == 0:
                    best = min(losses)
        return bits(model), losses, best

    straight = three.run(train, tmp_path / "a", None)
    assert three.run(resumed, train, tmp_path / "b", 6) == straight and straight[0][1] != straight[1][1]
    assert three.run(lambda: resumed(train, tmp_path / "c", 6, exempt=["hidden"]))[0][0] != straight[0][0]


def test_they_come_back_on_another_number_of_processes(three, two, tmp_path):
    def train(path, at):
        state = parts(virtual_ranks=3)
        ranks = VirtualRanks(3, model := state["model"])
        run, count, hidden = Run(path, state, save_every=1), 0, {}
        run.resume()
        with suppress(Stop):
            for _ in run.epochs(2):
                for batch in run.steps(state["loader"]):
                    die(run, at)
                    count += 1
                    for x in ranks.each(batch):
                        output = model(x + hidden.get(ranks.rank, 0)).tanh()
                        hidden[ranks.rank] = output.detach()
                        (output.square().mean() / count).backward()
                    state["optimizer"].step()
                    state["optimizer"].zero_grad()
        run.close()
        return bits(model), count

    three.run(train, tmp_path / "b", 2)
    two.run(train, tmp_path / "b", 5)
    assert three.run(train, tmp_path / "b", None) == [train(tmp_path / "a", None)] * 3


def test_a_difference_on_one_rank_stops_all_at_every_launch(three, tmp_path):
    def train(at, scale=1):
        state = parts()
        run = Run(tmp_path, state, save_every=4, per_rank=["model"], pin=False)
        run.resume()
        with suppress(Stop):
            for _ in run.epochs(3):
                for x in run.steps(state["loader"]):
                    die(run, at)
                    changed = (dist.get_rank(), run.steps_done) == (2, 6)
                    update(state, state["model"](x).square().mean() * (scale if changed else 1))
        return run.steps_done

    three.run(train, 7)
    before = files.contents(tmp_path / "trace"), files.contents(tmp_path / "checkpoints")
    for _ in range(2):
        assert "Step 6 differs from its first record on rank 2" in three.refusal(lambda: train(None, 2))
    assert (files.contents(tmp_path / "trace"), files.contents(tmp_path / "checkpoints")) == before
    assert three.run(train, None) == [12] * 3


def test_a_variable_of_each_ranks_own_needs_gathering_only_if_it_goes_into_training(three):
    def train(weight):
        state = parts()
        state["model"] = model = nn.parallel.DistributedDataParallel(state["model"])
        run, shown, baseline = Run(None, state), 0.0, 0.0
        for x in run.steps(state["loader"]):
            loss = model(x).square().mean() * (1 + baseline)
            loss.backward()
            shown += loss.item()
            baseline = weight * loss.item()
            if run.steps_done == 2:
                run.state_dict()

    three.run(train, 0)
    assert "baseline differs between ranks" in three.refusal(lambda: train(1))


def test_the_last_save_is_made_after_the_process_group_has_gone(launch, tmp_path):
    def script():
        dist.init_process_group("gloo")
        state, count = parts(), 0
        run = Run(tmp_path, state, save_every=4, per_rank=["model"])
        run.resume()
        for _ in run.epochs(1):
            for _ in state["loader"]:
                with run.step():
                    count += 1
        dist.destroy_process_group()
        return count

    for _ in range(2):
        assert [(leg.value, leg.status) for leg in launch(3, script)] == [(4, 0)] * 3
        assert files.saved_steps(tmp_path) == [4]


def test_what_is_computed_from_the_model_after_the_resume_is_the_first_launchs(tmp_path):
    def train(path, at):
        state = parts()
        model, run = state["model"], Run(path, state, save_every=1)

        def evaluate():
            return model(torch.ones(4)).sum().item()

        run.resume()
        anchor, teacher, first = [p.detach().clone() for p in model.parameters()], copy.deepcopy(model), evaluate()
        for x in run.steps(state["loader"]):
            die(run, at)
            penalty = sum((p - a).square().sum() for p, a in zip(model.parameters(), anchor))
            update(state, (model(x) - teacher(x).detach() - first).square().mean() + penalty)
        return bits(model)

    assert resumed(train, tmp_path / "b", 5) == train(tmp_path / "a", None)


def test_a_graph_that_spans_steps_stops_the_resume_and_the_advice_works(tmp_path):
    def train(path, at, marks=False):
        state, total = parts(), 0
        run = Run(path, state, save_every=1)
        run.resume()
        for index, x in enumerate(state["loader"]):
            with run.step(save=not marks or index % 3 == 2):
                die(run, at)
                total = total + state["model"](x).square().mean()
                if index % 3 == 2:
                    update(state, total)
                    total = 0
        return bits(state["model"])

    with pytest.raises(ReproError, match=r"backward pass goes through train:total.*save=False"):
        resumed(train, tmp_path / "a", 4)
    with suppress(Stop):
        train(tmp_path / "b", 4, marks=True)
    assert train(tmp_path / "b", None, marks=True) == train(tmp_path / "c", None)


def test_a_pass_before_the_run_uses_up_no_epoch(tmp_path):
    state = parts()
    first = bits(list(state["loader"]))
    assert bits(list(Run(tmp_path, state).steps(state["loader"]))) == first


def test_another_batch_sampler_goes_on_at_the_same_sample(tmp_path):
    def train(size, at):
        dist_repro.init(1)
        loader = DataLoader(range(60), batch_sampler=[list(range(n, n + size)) for n in range(0, 60, size)])
        run, seen = Run(tmp_path, {"loader": loader}, save_every=1), []
        run.resume(exact=False)
        for batch in run.steps(loader):
            die(run, at)
            seen += batch.tolist()
        return seen

    with suppress(Stop):
        train(3, 4)
    assert train(6, None) == list(range(60))


def test_a_closed_run_lets_go_of_the_loops_function(tmp_path):
    class Marker:
        pass

    def train(run, loader):
        held = Marker()
        for _ in range(2):
            for _ in run.steps(loader):
                assert held

    gc.disable()
    try:
        with Run(tmp_path, state := parts()) as run:
            train(run, state["loader"])
        assert not any(type(one) is Marker for one in gc.get_objects())
    finally:
        gc.enable()
