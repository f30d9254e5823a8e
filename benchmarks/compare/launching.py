"""Starts a contender's ranks as new processes, and kills them where asked.

They are forked from a server that has imported the libraries, which would otherwise take most of the time.
"""

import hashlib
import importlib
import itertools
import json
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple, Optional

from tests.harness.processes import free_port

_DEADLINE = 180
#: Less than the weights, and more than any other file that a contender writes.
_FILE_LIMIT = 16 << 10
_SERVER = multiprocessing.get_context("forkserver")


class Launch(NamedTuple):
    save_every: int
    ranks: int = 1
    workers: int = 0
    sharded: bool = False
    #: SIGKILL comes when so many updates are done and the next is about to be made.
    kill_at: Optional[int] = None
    #: The first save after so many updates is killed inside a write.
    kill_saving_after: Optional[int] = None


class Ending(NamedTuple):
    #: "finished", "killed", "killed while writing", "failed" or "hung".
    how: str
    #: The weights' digest or the error.
    detail: Optional[str]
    #: After each update, some bytes of the weights, by which they can be found in a checkpoint.
    samples: list


def _module(contender):
    return f"benchmarks.compare.contenders.{contender}"


def preload(contenders):
    os.environ["OMP_NUM_THREADS"] = "1"
    modules = ["torch._dynamo", "benchmarks.compare.sharded", *map(_module, contenders)]
    _SERVER.set_forkserver_preload(
        modules + ["transformers.trainer"] * any("hf_trainer" in name for name in contenders)
    )


def _watch_updates(launch, report):
    from torch.optim import optimizer as hooks

    counter = itertools.count()

    def before(optimizer, *_):
        done = next(counter)
        if done == launch.kill_at:
            os.killpg(0, signal.SIGKILL)
        if done == launch.kill_saving_after:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (_FILE_LIMIT, _FILE_LIMIT))

    def after(optimizer, *_):
        largest = max((p for group in optimizer.param_groups for p in group["params"]), key=lambda p: p.numel())
        largest = largest.to_local() if launch.sharded else largest
        report("sample", largest.detach().numpy().tobytes()[:32].hex())

    def of_the_real_one(hook):
        """Wrappers pose as optimizers, and step the one inside them."""
        return lambda optimizer, *_: hook(optimizer) if type(optimizer).__name__ == "AdamW" else None

    hooks.register_optimizer_step_pre_hook(of_the_real_one(before))
    hooks.register_optimizer_step_post_hook(of_the_real_one(after))


def _rank(contender, path, launch, variables, log):
    from benchmarks.compare import sharded
    from benchmarks.compare.helpers import seed_all

    def report(kind, value):
        with open(log, "a") as file:
            file.write(json.dumps([kind, value]) + "\n")

    os.setsid()
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)
    seed_all(int.from_bytes(os.urandom(4), "little"))  # as in a new interpreter, and not the server's state
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    _watch_updates(launch, report)
    try:
        train = sharded.TRAINERS[contender] if launch.sharded else importlib.import_module(_module(contender)).train
        model = train(path, launch.workers, launch.save_every)
    except Exception as error:
        report("error", f"{type(error).__name__}: {error}"[:300])
        os._exit(1)
    tensors = (one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.state_dict().values())
    weights = b"".join(tensor.numpy().tobytes() for tensor in tensors)
    report("weights", hashlib.sha256(weights).hexdigest())


def _variables(rank, ranks, port):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
    return {name: str(value) for name, value in {**names, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items()}


def _await(processes):
    """Until rank 0 has ended, or another has failed."""
    deadline = time.monotonic() + _DEADLINE
    while processes[0].is_alive() and time.monotonic() < deadline:
        wait([processes[0].sentinel], 0.2)
        if any(process.exitcode == 1 for process in processes):
            break
    codes = [process.exitcode for process in processes]
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    return codes


def start(contender, path, launch):
    path.mkdir(exist_ok=True)
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(launch.ranks)]
        processes = []
        for rank, log in enumerate(logs):
            log.touch()
            arguments = contender, path, launch, _variables(rank, launch.ranks, port), log
            processes.append(_SERVER.Process(target=_rank, args=arguments))
            processes[-1].start()
        codes = _await(processes)
        reports = [[json.loads(line) for line in log.read_text().splitlines()] for log in logs]
    samples = [bytes.fromhex(value) for kind, value in reports[0] if kind == "sample"]
    if weights := dict(reports[0]).get("weights"):
        return Ending("finished", weights, samples)
    for number, how in [(signal.SIGKILL, "killed"), (signal.SIGXFSZ, "killed while writing")]:
        if -number in codes:
            return Ending(how, None, samples)
    errors = [value for report in reports for kind, value in report if kind == "error"]
    return Ending("hung" if codes[0] is None and not errors else "failed", next(iter(errors), None), samples)
