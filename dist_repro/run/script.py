"""Follows where the script takes its steps. It looks only when a loop begins, and never in each step."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from dist_repro.run.scopes import Scope, Stack, innermost_loop
from dist_repro.run.selection import Selection
from dist_repro.state import recipes
from dist_repro.state.registry import Registry
from dist_repro.state.sorts import Sort
from dist_repro.state.variables import Variables


class Script:
    def __init__(self, registry: Registry, exempt: Collection[str]) -> None:
        self.stack, self.variables = Stack(), Variables(registry, exempt)
        self.selection = Selection(self.variables, self.stack)
        #: Where the steps are taken, without the frames. It is empty unless the loop is the script's own.
        self.around_steps: list[Scope] = []
        self.collects = False
        #: The function with the outermost loop, for a save that comes after it has returned.
        self.outermost: Scope | None = None
        #: What that is while no save is waiting.
        self._lasting: Scope | None = None

    @property
    def loop(self) -> str:
        """The name of the loop around the steps."""
        return innermost_loop(self.around_steps)

    def is_outermost(self, loop: str) -> bool:
        return next((scope.name_of(scope.loops[0]) for scope in self.around_steps if scope.loops), "") == loop

    def is_open(self, loop: str) -> bool:
        return any(scope.name_of(one) == loop for scope in self.stack.scopes(raised=True) for one in scope.loops)

    def _collects(self) -> bool:
        """Whether the loop uses results that gather where no variable holds them, as in a comprehension."""
        scopes = [scope for scope in self.around_steps if scope.loops]
        if not scopes or not scopes[-1].is_at_head or self.is_outermost(self.loop):
            return False
        inner = scopes[-1]
        is_summed = inner.flow.code.co_name == "<genexpr>" and len(scopes) > 1 and not scopes[-2].is_at_head
        if not is_summed and not inner.flow.collects(inner.loops[-1]):
            return False
        own = inner.loops[-1]
        if len(inner.loops) > 1:  # from Python 3.12 on, a comprehension is part of the function around it
            outer, span = inner, range(own.span.start - 1, own.span.stop)
        else:
            outer, span = scopes[-2], range(scopes[-2].offset, scopes[-2].offset)
        return is_summed or outer.flow.uses_result(span, outer.loops[0], own.targets)

    def visit(self, scopes: Sequence[Scope]) -> None:
        """Note that steps are taken from here."""
        self.around_steps = [dataclasses.replace(scope, source={}) for scope in scopes]
        outermost = next((scope for scope in scopes if scope.loops), None)
        self.outermost = self._lasting = outermost if outermost and self._must_hold(outermost) else None
        self.collects = self._collects()
        self.selection.note_first(scopes)

    def _must_hold(self, scope: Scope) -> bool:
        """Holding a function's frame holds the run, so that is done only where its variables could be gone."""
        ends_in_our_sight = scope.is_at_head and len(scope.loops) == 1
        return scope.is_module or not (ends_in_our_sight or self.stack.has_made_the_run(scope))

    def hold_outermost(self) -> None:
        """Keep the outermost loop's variables for a save that may be made only as the process ends."""
        self.outermost = next((scope for scope in self.stack.scopes() if scope.loops), None)

    def let_go(self) -> None:
        """That save has been made."""
        self.outermost = self._lasting

    def loop_ended(self) -> None:
        """A `run.steps` loop has ended."""
        self.selection.sources = []
        if self.is_outermost(self.loop):
            self.outermost_ended()

    def outermost_ended(self) -> None:
        """Keep the variables as they are now, before the code after the loop changes them."""
        scope = next((scope for scope in self.around_steps if scope.loops), None)
        if scope is None:
            return
        is_flat = scope.is_at_head and len(scope.loops) == 1 and not scope.is_module
        for running in self.stack.scopes():
            has_run_out = running.is_at_head and running.loops == scope.loops[:1]
            if running.flow is scope.flow and (has_run_out or is_flat):
                wanted, sorter = scope.flow.live(scope.loops[0].span.start), self.variables.sorter
                values = {
                    name: value
                    for name, value in running.read().items()
                    if name in wanted and (sorter.sort(value) is not Sort.LAUNCH or recipes.name_of(value))
                }
                self.outermost = self._lasting = dataclasses.replace(scope, source=values, loops=[])

    def forget(self) -> None:
        self.around_steps, self.selection.sources = [], []
        self.outermost = self._lasting = None
