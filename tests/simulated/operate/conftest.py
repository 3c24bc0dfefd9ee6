import contextlib
import tempfile
from pathlib import Path

import pytest
import trio

from ib_acme.hosts import operands
from ibacm.admin import server as control
from tests.cluster import open_cluster
from tests.simulated.operate.desk import Desk


@pytest.fixture
async def desk(mock_clock, capsys):
    """Time stands still unless the test moves it. Autojump would not wait for acme's thread."""
    assert trio.lowlevel.current_clock() is mock_clock, "the test must name the clock itself"
    # pytest's own folders are too long for a socket's path.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        async with open_cluster() as cluster:
            yield Desk(cluster, Path(folder), cleanup, capsys)


@pytest.fixture
def become(monkeypatch):
    """Have the daemon take later connections for this user's. The lab tests real credentials."""
    return lambda user: monkeypatch.setattr(control, "user_of", lambda sock: user)


@pytest.fixture(autouse=True)
def name_service(monkeypatch):
    """In the place of the system's: a dictionary from names to IP addresses."""
    known = {}
    monkeypatch.setattr(
        operands,
        "addresses_of",
        lambda names, timeout: {name: known[name] for name in names if name in known},
    )
    monkeypatch.delenv("IBACM_SERVICE", raising=False)
    return known
