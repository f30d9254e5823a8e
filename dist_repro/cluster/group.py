"""Collective calls that succeed or fail on all ranks together."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, Callable, TypedDict, TypeVar, Union, overload

from dist_repro.cluster.transport import Transport
from dist_repro.errors import ReproError, name_ranks

T = TypeVar("T")
#: What comes back from JSON as the type that it was. A tuple does not: it comes back as a list.
_Plain = Union[None, bool, int, float, str, list[Any], Mapping[str, object]]
Proposal = TypeVar("Proposal", bound=_Plain)
Decision = TypeVar("Decision", bound=_Plain)


class _Reply(TypedDict, total=False):
    call: str
    value: object
    error: str


class Cluster:
    """The ranks of a job."""

    def __init__(self, backend: str, transport: Transport, local_rank: int | None) -> None:
        self.backend = backend
        #: For bulk bytes. Use it right after `agree` or `together`, when all ranks are known to be in step.
        self.transport = transport
        self.rank = transport.rank
        self.world_size = transport.world_size
        self.local_rank = local_rank
        self.pid = os.getpid()
        #: Whether `init` chose the backend by itself.
        self.guessed = False

    @overload
    def agree(
        self, call: str, propose: Callable[[], Proposal], decide: Callable[[list[Proposal]], Decision]
    ) -> Decision: ...

    @overload
    def agree(self, call: str, propose: Callable[[], object], decide: Callable[[list[Any]], object]) -> Any: ...

    def agree(self, call: str, propose: Callable[[], object], decide: Callable[[list[Any]], object]) -> object:
        """Run `propose` on each rank and `decide` on rank 0, and return the decision on all.

        An exception in either becomes one `ReproError` on all ranks. `call` is what the user called.

        Values travel as JSON, so at any depth a tuple arrives as a list and a dict's keys as strings. A call that
        proposes or decides a tuple is therefore not typed. Use a `TypedDict` for a record.
        """
        cause: Exception | None = None
        try:
            mine = json.dumps({"call": call, "value": propose()})
        except Exception as error:
            cause = error
            mine = json.dumps({"call": call, "error": _describe(call, error)})

        self.transport.barrier(call)
        replies = self.transport.gather(mine.encode())
        verdict = ""
        if self.rank == 0:
            try:
                verdict = json.dumps({"value": decide(_values([json.loads(bytes(r)) for r in replies]))})
            except Exception as error:
                cause = cause or error
                verdict = json.dumps({"error": _describe(call, error)})
        outcome = json.loads(bytes(self.transport.broadcast(verdict.encode(), 0)))
        if "error" in outcome:
            raise ReproError(outcome["error"]) from (cause.__cause__ if isinstance(cause, ReproError) else cause)
        return outcome["value"]

    def together(self, call: str, work: Callable[[], T]) -> T:
        """Return this rank's own result, once `work` has succeeded on every rank."""
        results: list[T] = []
        self.agree(call, lambda: results.append(work()), lambda _: None)
        return results[0]


def _describe(call: str, error: Exception) -> str:
    if isinstance(error, ReproError):
        return str(error)
    return f"{call} failed with {type(error).__name__}: {error}. Remove that cause and try again."


def ranks_by_value(values: list[T]) -> dict[T, list[int]]:
    """The ranks that hold each distinct value, in order of first appearance."""
    groups: dict[T, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(value, []).append(rank)
    return groups


def _values(replies: list[_Reply]) -> list[object]:
    calls = ranks_by_value([reply["call"] for reply in replies])
    if len(calls) > 1:
        where = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in calls.items())
        raise ReproError(
            f"The ranks are out of step: {where}. All ranks must take the same number of steps, and make "
            "the same dist_repro calls in the same order."
        )
    for message, ranks in ranks_by_value([reply.get("error") for reply in replies]).items():
        if message is not None:
            raise ReproError(message if len(ranks) == len(replies) else f"On {name_ranks(ranks)}: {message}")
    return [reply["value"] for reply in replies]
