"""Follows the work that a script hands to other threads, so that a save made there is dated and waited for."""

from __future__ import annotations

import queue
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable


@dataclass
class Work:
    #: The steps done when it was handed over.
    count: int
    is_done: Callable[[], bool] = lambda: False

    def end(self) -> None:
        self.is_done = lambda: True


def is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_the_scripts(frame: FrameType) -> bool:
    """A library's own threads may run for as long as the process does."""
    from dist_repro import objects

    return not objects.is_machinery(frame.f_globals)


class Background:
    def __init__(self) -> None:
        #: The steps done for what is handed over now. None until that is known.
        self.count: int | None = None
        self._open: list[Work] = []
        self._queued: dict[tuple[int, int], Work] = {}

    @staticmethod
    def current() -> Work | None:
        """What this thread is working on."""
        return vars(threading.current_thread()).get("_dist_repro_work")

    def _take_up(self, work: Work | None, thread: threading.Thread | None = None) -> None:
        if thread is None and (earlier := self.current()):
            earlier.end()
        vars(thread or threading.current_thread())["_dist_repro_work"] = work

    def _hand_over(self) -> Work | None:
        if self.count is None or not is_main():
            return None
        self._open.append(work := Work(self.count))
        return work

    def unfinished(self) -> int:
        self._open = [work for work in self._open if not work.is_done()]
        return len(self._open)

    def install(self) -> None:
        start, submit, put, get = threading.Thread.start, ThreadPoolExecutor.submit, queue.Queue.put, queue.Queue.get

        def started(thread: threading.Thread) -> None:
            if self.count is not None and _is_the_scripts(sys._getframe(1)) and (work := self._hand_over()):
                work.is_done = lambda: not thread.is_alive()
                self._take_up(work, thread)
            start(thread)

        def submitted(pool: ThreadPoolExecutor, call: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            work = self._hand_over()

            def dated() -> object:
                self._take_up(work)
                return call(*args, **kwargs)

            future: Future[object] = submit(pool, dated)
            if work:
                work.is_done = future.done
            return future

        def was_put(into: queue.Queue[object], item: object, *args: Any, **kwargs: Any) -> None:
            if not is_main():
                self._take_up(None)  # it feeds the script, as a prefetcher does
            elif (id(into), id(item)) not in self._queued and (work := self._hand_over()):
                self._queued[id(into), id(item)] = work
            put(into, item, *args, **kwargs)

        def was_taken(source: queue.Queue[object], *args: Any, **kwargs: Any) -> object:
            self._take_up(None)
            item = get(source, *args, **kwargs)
            self._take_up(self._queued.pop((id(source), id(item)), None))
            if is_main():
                self._take_up(None)
            return item

        for owner, name, replacement in (
            (threading.Thread, "start", started),
            (ThreadPoolExecutor, "submit", submitted),
            (queue.Queue, "put", was_put),
            (queue.Queue, "get", was_taken),
        ):
            setattr(owner, name, replacement)
