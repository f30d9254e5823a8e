"""Turns what `torch_watcher` sees into one record for each optimizer update."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from dist_repro.rng import global_generators
from dist_repro.torch.state.tensors import is_sharded
from dist_repro.torch.trace import probe
from dist_repro.trace import fingerprints
from dist_repro.trace.fingerprints import Fingerprint, Part
from dist_repro.trace.lines import Record
from dist_repro.trace.recorder import Probe
from dist_repro.verify.inside import torch_held, torch_loaders, variables
from dist_repro.verify.inside.draws import Draws
from dist_repro.verify.inside.session import Session
from dist_repro.verify.reports import Delivery, Evidence, Reporter


def _tensors(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, depth - 1)


@dataclass
class _Call:
    """A call of a module with gradients enabled, and how things stood as it began."""

    generators: dict[str, str]
    draws: int
    delivery: Delivery | None
    #: The tensors that no weight has gone into.
    inputs: list[Part]
    ahead: list[str]
    module: torch.nn.Module | None = None
    #: Whether a backward pass has come through it. Otherwise it only prepared data, evaluated or warmed up.
    counts: bool = False

    def reached(self, *_: object) -> None:
        self.counts = True


def _parameters(optimizer: Optimizer | None) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _sample(state: object) -> object:
    """An optimizer's state, with only the start of each large tensor. A difference further on shows in the weights."""
    if isinstance(state, dict):
        return {name: _sample(value) for name, value in state.items()}
    return variables.start_of(state)


def _results(record: Record) -> Record:
    return {
        kind: {name: value.result() if fingerprints.is_pending(value) else value for name, value in values.items()}
        for kind, values in record.items()
    }


class Steps:
    """Collects the record of the coming update. The gradient probe reports to it as to a recorder."""

    detailed = False

    def __init__(self, session: Session, optimizers: list[weakref.ref[Optimizer]]) -> None:
        self._session, self._optimizers = session, optimizers
        self._probes: list[Probe] = []
        self._hooked: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._at_last_update: dict[str, str] = {}
        self._pass = -1
        self.draws = Draws(enabled=session.plan is not None)
        session.undo.append(self.draws.stop)
        self._call: _Call | None = None
        #: The script's variables that held, at the last update, tensors that no call had been given yet.
        self._unused: dict[str, weakref.ref[torch.Tensor]] = {}
        self._used: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._clear()

    def _clear(self) -> None:
        self._record: Record = {}
        self._calls: list[_Call] = []
        self._gradients: list[tuple[int, Part]] = []

    def _all_parameters(self) -> list[torch.Tensor]:
        return list({id(p): p for reference in self._optimizers for p in _parameters(reference())}.values())

    def before_call(self, arguments: object) -> None:
        self.draws.follow()
        self.draws.pause()
        if not torch.is_grad_enabled():
            Reporter.evaluated |= not self._calls
            return
        inputs = [tensor for tensor in _tensors(arguments) if not tensor.requires_grad]
        self._used.update({id(tensor): tensor for tensor in inputs})
        self._call = _Call(
            global_generators.fingerprints(),
            len(self.draws.found),
            next(iter(torch_loaders.latest), None),
            fingerprints.of(inputs).parts,
            [name for name, held in self._unused.items() if any(held() is tensor for tensor in inputs)],
        )

    def after_call(self, module: torch.nn.Module, outputs: object) -> None:
        self.draws.follow()
        call, self._call = self._call, None
        if call is None:
            return
        call.module, tensors = module, list(_tensors(outputs))
        # A view's node is replaced if the script changes it in place.
        nodes = [(tensor if tensor._base is None else tensor._base).grad_fn for tensor in tensors]
        for node in filter(None, nodes):
            node.register_hook(call.reached)
        call.counts = not tensors and any(one.requires_grad for one in module.parameters())  # it returns an object
        if any(nodes) or call.counts:
            self._calls.append(call)

    def backward(self, tensors: object) -> None:
        self.draws.end()
        if self._gradients and all(parameter.grad is None for parameter in self._all_parameters()):
            self._calls, self._gradients = [call for call in self._calls if not call.counts], []  # they were dropped
        if new := [p for p in self._all_parameters() if id(p) not in self._hooked and p.requires_grad]:
            self._hooked.update({id(parameter): parameter for parameter in new})
            if found := probe.probe({str(index): parameter for index, parameter in enumerate(new)}):
                found.begin(self)  # type: ignore[arg-type]
                self._probes.append(found)
                self._session.undo.append(found.end)
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self._record["logged"] = {"loss": fingerprints.loggable(tensors)}

    def add_gradients(self, by_index: dict[int, Part]) -> None:
        self._gradients += by_index.items()

    def before_update(self, optimizer: Optimizer) -> None:
        self.draws.end()
        self._session.before_update()
        groups = optimizer.param_groups
        self._record["before"] = {
            "weights": fingerprints.of(self._all_parameters()),
            "optimizer": fingerprints.of([_sample(optimizer.state.get(one)) for one in _parameters(optimizer)]),
            "learning rate": fingerprints.of([(g.get("lr"), g.get("momentum"), g.get("betas")) for g in groups]),
        }

    def after_update(self, optimizer: Optimizer) -> None:
        """Finish the record. All that follows the forward pass is read here, since a closure runs inside the update."""
        session, record, parameters = self._session, self._record, self._all_parameters()
        calls = [call for call in self._calls if call.counts]
        now = global_generators.fingerprints()
        began = calls[0].generators if calls else now
        record["generators"] = {name: position for name, position in now.items() if began.get(name) != position}
        batch = [part for call in calls for part in call.inputs]
        record["batch"] = {"": Fingerprint(batch)} if batch else {}
        if self._gradients:
            record["gradients"] = {"": Fingerprint(p for _, p in sorted(self._gradients, key=lambda pair: pair[0]))}
        record["after"] = {"weights": fingerprints.of(parameters)}
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if in_group:
            record["after"]["reduced gradients"] = fingerprints.of([one.grad for one in _parameters(optimizer)])
        models = list({id(call.module): call.module for call in calls if call.module is not None}.values())
        buffers = [buffer for model in models for buffer in model.buffers()]
        saves_buffers = not (in_group and torch.distributed.get_rank())  # scripts save only rank 0's
        if buffers and saves_buffers:
            record["after"]["buffers"] = fingerprints.of(buffers)
        live = list(variables.reachable(variables.live())) if session.plan else []
        known = [*parameters, *buffers, *(parameter for model in models for parameter in model.parameters())]
        record["after"].update(torch_held.state(live, known, buffers=saves_buffers))
        drawn = [name for name in now if self._at_last_update.get(name, began.get(name)) != now[name]]
        latest = next(iter(torch_loaders.latest), None)  # compiled code calls no module
        evidence = Evidence(generators=began, drawn=drawn, loader=latest, sharded=any(map(is_sharded, parameters)))
        if calls:
            first = calls[0]
            evidence.update({"loader": first.delivery, "draws": self.draws.found[: first.draws], "ahead": first.ahead})
        record["evidence"] = dict(evidence)
        self._note_pass(evidence["loader"])
        session.add(_results(record), functools.partial(_final, parameters))
        if session.plan and session.number:
            moments = [tensor for one in self._optimizers for tensor in _tensors(getattr(one(), "state", None))]
            own = torch_held.apart_from(live, [*parameters, *moments])
            variables.record(session.home, session.rank, session.number - 1, own, parameters)
        tensors = [(name, value) for name, value, _ in live if type(value) is torch.Tensor]
        self._unused = {name: weakref.ref(tensor) for name, tensor in tensors if id(tensor) not in self._used}
        self._at_last_update = now
        self._clear()
        self.draws.restart()

    def _note_pass(self, delivery: Delivery | None) -> None:
        report = self._session.report
        if delivery is not None:
            report.epoch_length = delivery["length"]
            if self._session.number and delivery["number"] != self._pass:
                report.pass_ends.append(self._session.number)
            self._pass = delivery["number"]


def _final(parameters: list[torch.Tensor], is_killed: bool) -> dict[str, str]:
    """A script that has run to its end has shown all that its schedulers do."""
    if is_killed:
        return torch_held.forecasts(list(variables.reachable(variables.live())))
    return {"weights": fingerprints.of(parameters).result()}
