import pytest
import trio.testing

from tests.cluster import open_cluster


@pytest.fixture
async def cluster():
    """An empty simulated subnet. pytest-trio uses virtual time only if the test itself asks."""
    assert isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
    async with open_cluster() as opened:
        opened.options["announce"] = False  # so that lookups by name start cold
        opened.options["route_audit"] = 0  # so that tests can count the queries
        yield opened


@pytest.fixture
def inline_threads(monkeypatch):
    """Virtual time would run on while a thread reads the file."""

    async def inline(function, *arguments, **_):
        return function(*arguments)

    monkeypatch.setattr(trio.to_thread, "run_sync", inline)
