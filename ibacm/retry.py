"""Small ways to wait. None of them wakes an idle daemon."""

from __future__ import annotations

import collections
from collections.abc import Awaitable, Callable, Iterator
from random import Random
from typing import Generic, NoReturn, TypeVar

import trio

Item = TypeVar("Item")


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


class Line(Generic[Item]):
    """Work that waits its turn, served from both ends alternately.

    The old end sees that everyone is served; the new end, that a flood which came earlier does
    not bury whoever asks next. Work that can wait has a line of its own, behind the rest.
    """

    def __init__(self) -> None:
        self._front: collections.OrderedDict[Item, None] = collections.OrderedDict()
        self._back: collections.OrderedDict[Item, None] = collections.OrderedDict()
        self._added = Signal()
        self._newest_next = False

    def __len__(self) -> int:
        return len(self._front) + len(self._back)

    def add(self, item: Item, *, urgent: bool = False, can_wait: bool = False) -> None:
        if not self:
            self._newest_next = False
            self._added.set()
        (self._back if can_wait else self._front)[item] = None
        if urgent:
            self._front.move_to_end(item, last=False)

    def hurry(self, item: Item) -> None:
        if item in self._back:
            self._front[item] = self._back.pop(item)

    def discard(self, item: Item) -> None:
        self._front.pop(item, None)
        self._back.pop(item, None)

    def oldest_of_more_than(self, count: int) -> list[Item]:
        """The oldest of the work that can wait and of the rest, where there is that much."""
        back = [next(iter(self._back))] if self._back and len(self) > count else []
        return back + ([next(iter(self._front))] if len(self._front) > count else [])

    def pop(self) -> Item:
        item, _ = (self._front or self._back).popitem(last=self._newest_next)
        self._newest_next = not self._newest_next
        return item

    async def wait(self) -> None:
        while not self:
            await self._added.wait()


def back_off(random: Random, first: float, longest: float) -> Iterator[float]:
    """Pauses that double, jittered so that a cluster's nodes do not retry together."""
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, longest)


async def keep_registered(
    register: Callable[[], Awaitable[bool]], again: Signal, random: Random
) -> NoReturn:
    """Call `register` until it succeeds, and start over whenever `again` is set."""
    while True:
        for pause in back_off(random, 0.5, 30):
            again.clear()
            if await register():
                await again.wait()
                break
            if await again.wait_until(trio.current_time() + pause):
                break
        # Every node has had the same event, and events come in bursts.
        await trio.sleep(random.uniform(0.02, 0.2))
