import pytest

from tests.lab.conftest import make_lab  # noqa: F401
from tests.packaging.roots import build_packages


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """The built files, by their extensions."""
    return build_packages(tmp_path_factory.mktemp("dist"))
