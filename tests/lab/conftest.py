"""Fixtures for tests that need an InfiniBand lab."""

import pytest


@pytest.fixture
def lab(make_lab):
    """Four hosts with no daemon yet. host1 and host2 are also in partition 0x8002."""
    return make_lab("--hosts", "4", "--partition", "0x8002=host1,host2")
