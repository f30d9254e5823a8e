"""The one order in which ranks' values are added. Frozen: it decides users' bits.

Neighbours are added, then neighbouring sums, and so on: ((0+1)+(2+3))+4. A node of that tree is the
range of ranks below it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Callable, Generic, TypeVar

from dist_repro.errors import ReproError, check_integer

T = TypeVar("T")


def share(count: int, process: int, processes: int, *, round_robin: bool = False) -> range:
    """A process's virtual ranks. The bits do not depend on this choice."""
    count = check_integer("The number of virtual ranks", count, 1)
    if processes > count:
        raise ReproError(
            f"There are {processes} processes for {count} virtual ranks. Start at most {count} processes, or "
            "begin a new run with more virtual ranks."
        )
    if round_robin:
        return range(process, count, processes)
    each, extra = divmod(count, processes)
    return range(process * each + min(process, extra), (process + 1) * each + min(process + 1, extra))


class Adder(Generic[T]):
    """Takes adjacent nodes from left to right, and adds each pair of siblings as soon as it has both."""

    def __init__(self, leaves: int, add: Callable[[T, T], T]) -> None:
        self._leaves = leaves
        self._add = add
        self.stack: list[tuple[range, T]] = []

    def partners(self, node: range) -> int:
        """How many values from the top of the stack this node would be added to."""
        count = 0
        for left, _ in reversed(self.stack):
            size = len(left)
            if size & (size - 1) or left.start % (2 * size) or node.stop != min(left.stop + size, self._leaves):
                break
            node, count = range(left.start, node.stop), count + 1
        return count

    def push(self, node: range, value: T) -> None:
        for _ in range(self.partners(node)):
            left, left_value = self.stack.pop()
            node, value = range(left.start, node.stop), self._add(left_value, value)
        self.stack.append((node, value))


def leaf(rank: int) -> range:
    return range(rank, rank + 1)


def subtrees(ranks: range, leaves: int) -> list[range]:
    """The fewest nodes that cover a range of ranks."""
    adder: Adder[None] = Adder(leaves, lambda left, right: None)
    for rank in ranks:
        adder.push(leaf(rank), None)
    return [node for node, _ in adder.stack]


def total(nodes: Iterable[tuple[range, T]], leaves: int, add: Callable[[T, T], T]) -> T:
    """The root's value, from nodes that cover all ranks in order."""
    adder = Adder(leaves, add)
    for node, value in nodes:
        adder.push(node, value)
    ((_, root),) = adder.stack
    return root
