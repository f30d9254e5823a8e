"""What repeats exactly in a script with no Run, but is wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from dist_repro.diff import causes
from dist_repro.diff.causes import Cause
from dist_repro.diff.report import Difference
from dist_repro.state import agreement
from dist_repro.trace import lines
from dist_repro.trace.lines import Record
from dist_repro.trace.segments import histories
from dist_repro.verify.launches import Outcome
from dist_repro.verify.reports import WORKERS, Delivery, evidence_in


def _records(outcome: Outcome) -> list[list[Record]]:
    """For each step, the records of all ranks."""
    by_rank = []
    for _, history in sorted(histories(outcome.home).items()):
        events = dict(history.events())
        by_rank.append([{**lines.parse_step(step, line), **events.get(step, {})} for step, line in history.steps()])
    return [list(step) for step in zip(*by_rank)]


def _are_replicas(steps: list[list[Record]]) -> bool:
    first = steps[0]
    equal = any(len({one[kind].get("weights") for one in first}) == 1 for kind in ("before", "after"))
    return len(first) > 1 and equal and not evidence_in(first[0]).get("sharded")


def drift(outcome: Outcome) -> Difference | None:
    """Where the replicas' weights part for good. Those that meet again, as in local SGD, have not drifted."""
    steps, found = _records(outcome), None
    if not _are_replicas(steps):
        return None
    for step, records in enumerate(steps):
        for kind in ("before", "after"):
            apart = agreement.drifted([{"weights": {"": one[kind].get("weights", "")}} for one in records])
            if not apart and found and step > found[0] + 1:
                return None
            found = (found or (step, apart["weights"])) if apart else None
    if found is None:
        return None
    return Difference(*found, "state", ["weights"], "the weights, between ranks", *causes.drift(found[1]))


def _all_alike(steps: list[list[Record]], kind: str, name: str) -> bool:
    values = [{one.get(kind, {}).get(name) for one in records} for records in steps]
    return all(len(step) == 1 for step in values) and len({value for step in values for value in step}) > 1


def _of_ranks(steps: list[list[Record]]) -> Iterator[Cause]:
    if _all_alike(steps, "batch", ""):
        if _are_replicas(steps):
            yield Cause(
                "same samples",
                "All ranks train on the same batch at each step. Give the loader a DistributedSampler, or use "
                "dist_repro.torch.DataLoader.",
            )
    elif len(steps[0]) > 1 and "batch" in steps[0][0] and _all_alike(steps, "generators", "torch"):
        yield Cause(
            "same dropout",
            "All ranks draw the same random numbers in the model, such as its dropout masks. Add the rank to the seed "
            "once the model is built, or call dist_repro.init(seed).",
        )


def _of_epochs(deliveries: list[Delivery]) -> Iterator[Cause]:
    orders: dict[tuple[str, int], dict[int, list[int]]] = defaultdict(dict)
    for one in deliveries:
        if indices := one.get("indices"):
            orders[one["dataset"], one["number"]].setdefault(one["position"], indices)
    passes = [(dataset, batches) for (dataset, _), batches in orders.items()]
    for (dataset, first), (other, second) in zip(passes, passes[1:]):
        common = sorted(first.keys() & second.keys())
        then, now = ([index for position in common for index in batches[position]] for batches in (first, second))
        if dataset == other and len(then) >= 8 and then == now and then[:-1] != sorted(then[:-1]):
            yield Cause(
                "same order",
                "The samples are shuffled, but come in the same order in every epoch. Call sampler.set_epoch(epoch) "
                "at the start of each, and do not seed there again.",
            )
            return


def _of_workers(outcome: Outcome, datasets: set[str]) -> Iterator[Cause]:
    workers = defaultdict(list)
    for parent, dataset, worker, drawn in outcome.noted(WORKERS):
        if dataset in datasets:
            for name, positions in drawn.items():
                workers[parent, dataset, name, positions].append(worker)
    for (_, _, name, _), ids in workers.items():
        if len(ids) > 1:
            where = "in all workers" if len(set(ids)) > 1 else "in every epoch"
            yield Cause(
                "same augmentation",
                f"The loader's workers draw the same numbers from {name} {where}. Seed it from "
                "torch.initial_seed() in a worker_init_fn, or pass worker_init_fn=dist_repro.worker_init.",
            )
            return


def of(outcome: Outcome) -> list[Cause]:
    steps = _records(outcome)
    deliveries = [evidence_in(records[0]).get("loader") or {} for records in steps]
    datasets = {one["dataset"] for one in deliveries if "dataset" in one}
    return [*_of_ranks(steps), *_of_epochs(deliveries), *_of_workers(outcome, datasets)]
