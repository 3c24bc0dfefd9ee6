"""Waiting for steps under asyncio or trio."""

from __future__ import annotations

import threading

import anyio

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
    if isinstance(step, Ready):
        with anyio.move_on_after(step.seconds):
            await (anyio.wait_writable if step.writable else anyio.wait_readable)(step.socket)
    elif isinstance(step, InThread):
        await _run_in_thread(step)
    else:
        await anyio.sleep(step.seconds)


async def _run_in_thread(step: InThread) -> None:
    """Not in anyio's worker threads: under asyncio, a stuck one would delay the program's exit."""
    thread = threading.Thread(target=step.function, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # out of threads; the caller asks again
        await anyio.sleep(0.05)
    began = anyio.current_time()
    while thread.is_alive() and (waited := anyio.current_time() - began) < step.seconds:
        await anyio.sleep(min(0.001 + waited / 4, step.seconds - waited))
