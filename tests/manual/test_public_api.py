"""What programs are written against. A name here goes or changes only with an upgrade step in the changelog."""

import importlib
import inspect
import signal

import pytest
import typer.main

from dist_repro.cli.app import app
from tests.harness.processes import python
from tests.manual.pages import PAGES

PUBLIC = {
    "dist_repro": """
        Job(seed, rank, world_size, local_rank, backend)
        ReproError
        ReproWarning
        Run(path, state, *, save_every=None, keep=3, pin=True, per_rank=(), background=False, trace=True, stop_on=(SIGTERM, SIGUSR1), check_steps=2, config=None, exempt=())
        Run.close()
        Run.epochs(total)
        Run.load_state_dict(state_dict, *, exact=True)
        Run.log(**values)
        Run.path
        Run.resume(*, source=None, step=None, tag=None, exact=True, new_hyperparameters=False)
        Run.save(*, tag=None, background=False)
        Run.state_dict(*, gather=False)
        Run.step(*, save=True)
        Run.steps(over)
        Run.steps_done
        Run.stop()
        current()
        derive_seed(*path, bits=63)
        environment()
        gather_rng_state()
        get_rng_state()
        init(seed=None, *, deterministic=True, backend='auto', per_rank=True, threads=None, timeout=1800.0)
        isolate_rng(*, enabled=True, devices=None)
        load(path, *, step=None, tag=None, rank=0)
        restore_rng_state(state)
        set_deterministic(enabled=True)
        set_rng_state(state)
        shared(name, *, group=None)
        stored_seed(path)
        worker_init(worker_id)
    """,  # noqa: E501
    "dist_repro.torch": """
        DataLoader(dataset, *args, name='data', shard=True, rank=None, world_size=None, pad=True, virtual_ranks=None, shards=None, presharded=False, **kwargs)
        DataLoader.epoch
        DataLoader.from_loader(loader, **ours)
        DataLoader.load_state_dict(state)
        DataLoader.position
        DataLoader.set_epoch(epoch)
        DataLoader.state_dict()
        VirtualRanks(count, *models)
        VirtualRanks.count
        VirtualRanks.each(*batches)
        VirtualRanks.mean(value)
        VirtualRanks.rank
        clip_grad_norm_(parameters, max_norm, *, error_if_nonfinite=False)
        materialize(model, device, init=None)
        pin_reduction(ddp)
    """,  # noqa: E501
    "dist_repro.tensorflow": """
        Batches(arrays, *, batch_size=32, shuffle=False, drop_last=False, map=None, name='data', shard=True, rank=None, world_size=None, pad=True)
        Batches.as_dataset()
        Batches.epoch
        Batches.load_state_dict(state)
        Batches.position
        Batches.set_epoch(epoch)
        Batches.state_dict()
        fit(run, model, x=None, y=None, batch_size=None, epochs=1, verbose='auto', callbacks=None, validation_split=0.0, validation_data=None, shuffle=None, class_weight=None, sample_weight=None, initial_epoch=None, steps_per_epoch=None, validation_steps=None, validation_batch_size=None, validation_freq=1, **options)
        track(**objects)
    """,  # noqa: E501
    "dist_repro.integrations.lightning": """
        ReproCallback(*, trace=True, exact=True)
        VirtualRanksStrategy(count, **options)
    """,
    "dist_repro.integrations.transformers": """
        ReproTrainer(*arguments, trace=True, exact=True, virtual_ranks=None, **options)
        reproducible(cls)
    """,
}
NEEDS = dict(zip(PUBLIC, ["torch", "torch", "tensorflow", "peers", "peers"]))

COMMANDS = {
    "diff": ["--html", "--json", "a", "b"],
    "doctor": ["--json", "--timeout"],
    "export": ["--entry", "--step", "--tag", "file", "run"],
    "inspect": ["--json", "path"],
    "replay": ["--isolation", "--json", "--ranks", "--scratch", "--steps", "--timeout", "command", "run"],
    "run": ["--trace", "command"],
    "verify": [
        "--isolation",
        "--json",
        "--kill-at",
        "--ranks",
        "--resume-with",
        "--scratch",
        "--steps",
        "--timeout",
        "--workers",
        "command",
    ],
}


def signature(function, *, method=False):
    given = list(inspect.signature(function).parameters.values())[method:]
    text = str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in given]))
    return text.replace(repr((signal.SIGTERM, signal.SIGUSR1)), "(SIGTERM, SIGUSR1)")


def describe(name, value):
    if not isinstance(value, type):
        return [name + signature(value)]
    if issubclass(value, Exception):
        return [name]
    ours = {n for base in value.__mro__ if base.__module__.startswith("dist_repro") for n in vars(base)}
    theirs = {n for base in value.__mro__ if not base.__module__.startswith("dist_repro") for n in vars(base)}
    members = {n: getattr(value, n) for n in ours - theirs if not n.startswith("_")}
    lines = [
        f"{name}.{n}{signature(member, method=not inspect.ismethod(member)) if callable(member) else ''}"
        for n, member in members.items()
    ]
    return [name + signature(value.__init__, method=True), *lines]


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.only_in(NEEDS[name])) for name in PUBLIC])
def test_the_names_and_signatures(name):
    module = importlib.import_module(name)
    found = sorted(line for public in module.__all__ for line in describe(public, getattr(module, public)))
    assert found == [line.strip() for line in PUBLIC[name].strip().splitlines()]
    page = PAGES["reference"].read_text()
    assert [line for line in found if f"`{line}`" not in page] == []


@pytest.mark.only_in("torch")
def test_the_commands_and_their_options():
    commands = typer.main.get_command(app).commands
    assert {name: sorted(o for p in command.params for o in p.opts) for name, command in commands.items()} == COMMANDS


@pytest.mark.only_in("torch")
def test_importing_changes_nothing_and_brings_no_framework():
    python("""
        import os, random, signal, sys, threading
        def world(): return dict(os.environ), random.getstate(), signal.getsignal(15), threading.active_count()
        before = world()
        import dist_repro
        assert "numpy" not in sys.modules and set(dist_repro.__all__) <= set(dir(dist_repro))
        from dist_repro import *
        assert world() == before and not {"torch", "tensorflow", "mpi4py"} & sys.modules.keys()
        assert not hasattr(dist_repro, "seed_everything")
    """).finish()
