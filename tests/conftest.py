import importlib
import os
import pkgutil
from contextlib import ExitStack

import pytest
import trio
from hypothesis import HealthCheck, settings

from etc import build_hit_loop
from tests.lab_driver import Lab, show_logs

IN_CI = "CI" in os.environ

# A loaded machine must not fail a property, and CI must give the same verdict every time.
settings.register_profile(
    "ibacm",
    deadline=None,
    derandomize=IN_CI,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("ibacm")


def pytest_sessionstart():
    build_hit_loop.update()


def pytest_collection_finish(session):
    """Hypothesis draws on the constants of our loaded modules, so no test may add to those."""
    if not any(item.get_closest_marker("hypothesis") for item in session.items):
        return
    for package in "libacm", "ibacm", "ib_acme":
        folders = importlib.import_module(package).__path__
        for module in pkgutil.walk_packages(folders, f"{package}."):
            if not module.name.endswith("__main__") and ".verbs_" not in module.name:
                importlib.import_module(module.name)


@pytest.fixture(params=["compiled", "python"])
def hit_loop(request, monkeypatch):
    """Runs the test with each loop, in the daemons that it starts."""
    monkeypatch.setenv("IBACM_HIT_LOOP", request.param)
    return request.param


@pytest.fixture(autouse=True)
def seeded_scheduler(request):
    """trio shuffles the tasks that are ready. Hypothesis seeds that only for its own tests."""
    if IN_CI:
        trio._core._run._r.seed(request.node.nodeid)


@pytest.fixture
def make_lab():
    """Start a lab for this test alone: `make_lab("--hosts", "3")`."""
    with ExitStack() as labs:

        def make(*options, **keywords):
            lab = labs.enter_context(Lab(*options, **keywords))
            labs.callback(show_logs, lab)
            return lab

        yield make
