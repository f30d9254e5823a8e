"""Records a turn's calls of torchmetrics, so that every process can make all ranks' calls in one order."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_repro.frameworks import is_instance
from dist_repro.integrations.shadows import shadowed, wrapped

#: A metric's number, its method, and the arguments.
Call = tuple[int, str, tuple[object, ...], dict[str, object]]


def _outermost(value: object) -> Iterator[Any]:
    if is_instance(value, "torchmetrics", "Metric") or is_instance(value, "torchmetrics", "MetricCollection"):
        yield value
    elif isinstance(value, torch.nn.Module):
        for child in value.children():
            yield from _outermost(child)


def _never() -> bool:
    return False


class Metrics:
    def __init__(self, holders: Iterable[object]) -> None:
        self._metrics = list({id(one): one for holder in holders for one in _outermost(holder)}.values())
        #: By number, a copy that works out the value of a single batch.
        self._spares: dict[int, Any] = {}
        # Each process comes to hold all ranks' state, so there is nothing left to synchronise.
        for part in (part for metric in self._metrics for part in metric.modules()):
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = _never

    def _record(
        self, calls: list[Call], number: int, method: str, _: object, *arguments: object, **options: object
    ) -> Any:
        calls.append((number, method, arguments, options))
        if method != "forward":
            return None
        self._spares[number].reset()
        return self._spares[number](*arguments, **options)

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        calls: list[Call] = []
        with ExitStack() as stack:
            for number, metric in enumerate(self._metrics):
                if number not in self._spares:
                    with shadowed(metric, _forward_cache=None):  # it may hold a graph
                        self._spares[number] = copy.deepcopy(metric)
                methods = {
                    name: functools.partial(self._record, calls, number, name)
                    for name in ("forward", "update", "reset")
                }
                stack.enter_context(wrapped(metric, **methods))
            yield calls

    def replay(self, calls: Iterable[Call]) -> None:
        with torch.no_grad():
            for number, method, arguments, options in calls:
                getattr(self._metrics[number], method)(*arguments, **options)
