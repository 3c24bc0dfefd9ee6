"""Waiting for a condition, so that no test has to guess how long something takes."""

import time


def wait_for(condition, timeout=30, what=None):
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition.__qualname__}")
        time.sleep(0.02)
    return result
