"""Turns what `torch_watcher` sees into one record for each optimizer update."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping

import torch
from torch.optim import Optimizer

from dist_repro.rng import global_generators
from dist_repro.torch.state.tensors import is_sharded
from dist_repro.torch.trace import probe
from dist_repro.trace import fingerprints
from dist_repro.trace.fingerprints import Fingerprint, Part
from dist_repro.trace.lines import Record
from dist_repro.trace.recorder import Probe
from dist_repro.verify.inside import torch_loaders, variables
from dist_repro.verify.inside.session import Session
from dist_repro.verify.reports import Delivery, Evidence

_SAMPLED = 4096


def _inputs(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    """The tensors that no weight has gone into."""
    if isinstance(value, torch.Tensor):
        if not value.requires_grad:
            yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _inputs(item, depth - 1)


def _parameters(optimizer: Optimizer | None) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _sample(state: object) -> object:
    """The state, with only the start of each large tensor.

    That shows whether it was restored. A difference further on shows in the weights.
    """
    if isinstance(state, dict):
        return {name: _sample(value) for name, value in state.items()}
    if type(state) is torch.Tensor and not state.is_sparse and state.numel() > _SAMPLED and state.is_contiguous():
        return state.view(-1)[:_SAMPLED]
    return state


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
        self._clear()

    def _clear(self) -> None:
        self._record: Record = {}
        self._batch: list[Part] = []
        self._gradients: list[tuple[int, Part]] = []
        self._models: list[torch.nn.Module] = []
        self._generators: dict[str, str] | None = None
        self._delivery: Delivery | None = None

    def _all_parameters(self) -> list[torch.Tensor]:
        return list({id(p): p for reference in self._optimizers for p in _parameters(reference())}.values())

    def forward(self, module: torch.nn.Module, arguments: object) -> None:
        if self._generators is None:
            self._generators = global_generators.fingerprints()
            self._delivery = next(iter(torch_loaders.latest), None)
        self._batch += fingerprints.of(list(_inputs(arguments))).parts
        if not any(module is known for known in self._models):
            self._models.append(module)

    def backward(self, tensors: object) -> None:
        if new := [p for p in self._all_parameters() if id(p) not in self._hooked and p.requires_grad]:
            self._hooked.update({id(parameter): parameter for parameter in new})
            if found := probe.probe({str(index): parameter for index, parameter in enumerate(new)}):
                found.begin(self)  # type: ignore[arg-type]
                self._probes.append(found)
                self._session.undo.append(found.end)
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self._record["logged"] = {"loss": fingerprints.loggable(tensors)}

    def add_gradients(self, by_index: list[tuple[int, Part]]) -> None:
        self._gradients += by_index

    def before_update(self, optimizer: Optimizer) -> None:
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
        now = global_generators.fingerprints()
        began = self._generators or now
        record["generators"] = {name: position for name, position in now.items() if began.get(name) != position}
        record["batch"] = {"": Fingerprint(self._batch)} if self._batch else {}
        if self._gradients:
            record["gradients"] = {"": Fingerprint(p for _, p in sorted(self._gradients, key=lambda pair: pair[0]))}
        record["after"] = {"weights": fingerprints.of(parameters)}
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if in_group:
            record["after"]["reduced gradients"] = fingerprints.of([one.grad for one in _parameters(optimizer)])
        buffers = [buffer for model in self._models for buffer in model.buffers()]
        if buffers and not (in_group and torch.distributed.get_rank()):  # scripts save only rank 0's
            record["after"]["buffers"] = fingerprints.of(buffers)
        live = list(variables.reachable(variables.live())) if session.plan else []
        record["after"].update(_other_models(live, parameters, self._models))
        drawn = [name for name in now if self._at_last_update.get(name, began.get(name)) != now[name]]
        sharded = any(map(is_sharded, parameters))
        record["evidence"] = dict(Evidence(generators=began, drawn=drawn, loader=self._delivery, sharded=sharded))
        self._note_pass()
        session.add(_results(record), lambda: {"weights": fingerprints.of(parameters).result()})
        if session.plan and session.number:
            variables.record(session.home, session.rank, session.number - 1, live)
        self._at_last_update = now
        self._clear()

    def _note_pass(self) -> None:
        report, delivery = self._session.report, self._delivery
        if delivery is not None:
            report.epoch_length = delivery["length"]
            if self._session.number and delivery["number"] != self._pass:
                report.pass_ends.append(self._session.number)
            self._pass = delivery["number"]


def _other_models(
    live: list[variables.Variable], trained: list[torch.Tensor], called: list[torch.nn.Module]
) -> dict[str, Fingerprint]:
    """Fingerprints of the models that no optimizer updates, such as a moving average."""
    seen, found = {id(p) for p in (*trained, *(p for model in called for p in model.parameters()))}, {}
    for name, value, _ in live:
        if issubclass(type(value), torch.nn.Module) and (own := [p for p in value.parameters() if id(p) not in seen]):
            seen.update(map(id, own))
            found[f"`{name}`"] = fingerprints.of(own)
    return found
