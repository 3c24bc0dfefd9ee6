"""Lets the hit loop wait for requests in trio's place, while no other task has anything to do.

Being woken through trio costs ten times as much as a hit, and a job's requests come one at a time.
So the hit loop waits itself, until trio's next deadline or until trio's own epoll set is ready.
trio has no public name for that set. If a release of trio moves it, hits are only slower.
"""

from __future__ import annotations

import trio

# While other tasks are busy, this is how long requests go unread before the server gives up.
_PATIENCE = 0.0002


def find_trio_descriptor() -> int:
    """It is readable when trio has I/O, a signal or a call from a thread to handle.

    -1 if it cannot be found, and under a virtual clock, which moves only while trio waits.
    """
    try:
        internals = trio._core._run
        runner = internals.GLOBAL_RUN_CONTEXT.runner
        if isinstance(runner.clock, internals.SystemClock) and not runner.is_guest:
            return runner.io_manager._epoll.fileno()
    except AttributeError:
        pass
    return -1


async def wait_until_alone() -> bool:
    """True if every other task is blocked. That holds until the caller wakes one, or awaits."""
    with trio.move_on_after(_PATIENCE):
        # This is `trio.testing.wait_all_tasks_blocked`. Importing that module would load pytest.
        await trio._core.wait_all_tasks_blocked()  # type: ignore[attr-defined]
        return True
    return False


def seconds_free() -> float:
    """After `wait_until_alone`: how long trio has nothing to do, unless its descriptor is ready."""
    statistics = trio.lowlevel.current_statistics()
    return 0.0 if statistics.tasks_runnable else statistics.seconds_to_next_deadline
