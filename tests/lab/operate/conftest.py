import pytest

from tests.lab_driver import Lab, show_logs


@pytest.fixture(scope="module")
def subnet():
    with Lab("--hosts", "3", trace=False) as lab:
        lab.start_c("host2")
        yield lab


@pytest.fixture
def lab(subnet):
    """host1 is fresh and has no daemon. host2 runs the C one, and host3 none."""
    subnet("stop", "host1")
    subnet.configure("host1")
    for file in subnet.path("host1", "run").glob("ibacm*"):
        file.unlink()
    yield subnet
    show_logs(subnet)
