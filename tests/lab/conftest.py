"""Fixtures for tests that need an InfiniBand lab."""

from contextlib import ExitStack

import pytest

from tests.lab.driver import Lab


@pytest.fixture
def make_lab():
    """Start a lab for this test alone: `make_lab("--hosts", "3")`."""
    with ExitStack() as labs:

        def make(*options, **keywords):
            lab = labs.enter_context(Lab(*options, **keywords))
            labs.callback(show_logs, lab)
            return lab

        yield make


@pytest.fixture
def lab(make_lab):
    """Four hosts with no daemon yet. host1 and host2 are also in partition 0x8002."""
    return make_lab("--hosts", "4", "--partition", "0x8002=host1,host2")


def show_logs(lab):
    """pytest shows this output if the test has failed."""
    for file in sorted(lab.folder.glob("hosts/*/log/*.log")):
        print(f"--- {file.relative_to(lab.folder)}\n{file.read_text(errors='replace')[-4000:]}")
