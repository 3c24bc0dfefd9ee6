"""Ways to wait that cost less than a task."""

from __future__ import annotations

import collections
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, NoReturn, TypeVar

import attrs
import trio

T = TypeVar("T")


class Signal:
    """An event for one waiter, which clears it by waking. Any number of sets count as one."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    def clear(self) -> None:
        if self._event.is_set():
            self._event = trio.Event()

    async def wait(self) -> None:
        await self._event.wait()
        self._event = trio.Event()

    async def wait_until(self, deadline: float) -> bool:
        """Whether it was set in time."""
        with trio.move_on_at(deadline):
            await self.wait()
            return True
        return False


@attrs.define(eq=False, weakref_slot=False, kw_only=True)
class Future(Generic[T]):
    """A result that coroutines from `start` can await. They go on within `set`, in order."""

    result: T | None = None
    _waiting: list[Coroutine[Any, None, None]] = attrs.field(factory=list, init=False)

    def __await__(self) -> Generator[Future[T], None, T]:
        if self.result is None:
            yield self
        assert self.result is not None
        return self.result

    def set(self, result: T) -> None:
        self.result = result
        waiting, self._waiting = self._waiting, []
        for coroutine in waiting:
            start(coroutine)

    async def wait(self) -> T:
        """Wait for the result in a trio task, which cannot await a future."""
        is_set = trio.Event()

        async def tell() -> None:
            await self
            is_set.set()

        start(tell())
        await is_set.wait()
        assert self.result is not None
        return self.result


def start(coroutine: Coroutine[Any, None, None]) -> None:
    """Run a coroutine that awaits only futures, now and without a task.

    48,000 waiting tasks cost 184 MB, and each wake-up a round of trio's loop.
    """
    try:
        coroutine.send(None)._waiting.append(coroutine)
    except StopIteration:
        return


class Timers:
    """All timers last equally long, so a FIFO keeps them sorted."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._running: collections.deque[tuple[float, Callable[[], None]]] = collections.deque()
        self._added = Signal()

    def start(self, on_end: Callable[[], None]) -> None:
        self._running.append((trio.current_time() + self._seconds, on_end))
        self._added.set()

    async def run(self) -> NoReturn:
        while True:
            while not self._running:
                await self._added.wait()
            await trio.sleep_until(self._running[0][0])
            # All at once: in a busy daemon, each round of trio's loop takes milliseconds.
            now = trio.current_time()
            while self._running and self._running[0][0] <= now:
                self._running.popleft()[1]()


class RequestQueue(Generic[T]):
    """Served from both ends in turn. Work that can wait is behind all the rest.

    The old end gets everyone served, and the new end keeps a flood from delaying the next request.
    """

    def __init__(self) -> None:
        self._front: collections.OrderedDict[T, None] = collections.OrderedDict()
        self._back: collections.OrderedDict[T, None] = collections.OrderedDict()
        self._newest_next = False

    def __len__(self) -> int:
        return len(self._front) + len(self._back)

    def add(self, item: T, *, urgent: bool = False, can_wait: bool = False) -> None:
        if not self:
            self._newest_next = False
        (self._back if can_wait else self._front)[item] = None
        if urgent:
            self._front.move_to_end(item, last=False)
            self._newest_next = False

    def promote(self, item: T) -> None:
        if item in self._back:
            self._front[item] = self._back.pop(item)

    def discard(self, item: T) -> None:
        self._front.pop(item, None)
        self._back.pop(item, None)

    def oldest_past(self, count: float) -> list[T]:
        """The oldest of the work that can wait and of the rest, where more than `count` wait."""
        back = [next(iter(self._back))] if self._back and len(self) > count else []
        return back + ([next(iter(self._front))] if len(self._front) > count else [])

    def pop(self) -> T:
        item, _ = (self._front or self._back).popitem(last=self._newest_next)
        self._newest_next = not self._newest_next
        return item
