"""Waiting for steps under asyncio or trio."""

from __future__ import annotations

import anyio
import anyio.to_thread

from .steps import InThread, Pause, Ready, Result, Steps


async def run_steps(steps: Steps[Result]) -> Result:
    try:
        while True:
            await _wait(next(steps))
    except StopIteration as done:
        result: Result = done.value
        return result
    finally:
        steps.close()


async def _wait(step: Ready | Pause | InThread) -> None:
    if isinstance(step, Pause):
        await anyio.sleep(step.seconds)
        return
    with anyio.move_on_after(step.seconds):
        if isinstance(step, Ready):
            await (anyio.wait_writable if step.writable else anyio.wait_readable)(step.socket)
            return
        # Under the shared limit on threads, 40 slow name lookups would hold up all the others.
        limiter = anyio.CapacityLimiter(1)
        try:
            await anyio.to_thread.run_sync(step.function, abandon_on_cancel=True, limiter=limiter)
        except RuntimeError:  # out of threads; the caller asks again
            await anyio.sleep(0.05)
