import pytest
import trio

from tests.served_cluster import open_site


@pytest.fixture(autouse=True)
def with_each_loop(hit_loop):
    pass


@pytest.fixture
async def site(autojump_clock):
    assert trio.lowlevel.current_clock() is autojump_clock, "the test must name the clock itself"
    async with open_site() as site:
        yield site


@pytest.fixture
async def client(site):
    return await site.connect()
