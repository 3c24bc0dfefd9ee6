"""`observe yes`, the count for each caller, and the log's line for each request."""

import bisect
import logging
import os
from pathlib import Path

import attrs
import pytest
import trio

from ibacm.base.usage import IPOIB, KERNEL_OTHER, KERNEL_REPEAT, Identity, Kind, Tally
from ibacm.cache.policy import Caller
from ibacm.resolve.declined import Declined
from ibacm.resolve.requests import PathRequest
from libacm.addresses import Gid
from libacm.path import PathRecord
from libacm.wire import Counters, Status
from tests.cluster import Pending
from tests.messages import NODELAY, QUERY_SA, lookup, path, resolve
from tests.served_cluster import open_site

US = Identity(Kind.PROGRAM, Path("/proc/self/comm").read_text().rstrip("\n"), os.geteuid())
LUSTRE = Identity(Kind.KERNEL, "Lustre")
TCP_PORTS = 0x0106_0000
AS_A_JOB = lookup("192.0.2.2", "192.0.2.1")


def rows(node):
    return dict(node.daemon.context.usage.rows())


async def set_options(node, **changes):
    assert await node.reload(options=attrs.evolve(node.daemon.context.options, **changes)) == []


def ask_as_the_kernel(node, gid, service_id=0):
    record = PathRecord(service_id=service_id, sgid=node.gid, dgid=gid, pkey=0xFFFF)
    request = PathRequest(record, device_port=("ibsim0", 1), caller=Caller.KERNEL)
    node.daemon.kernel_resolver.resolve(request, pending := Pending())
    return pending


@pytest.fixture
async def observing(autojump_clock):
    async with open_site(observe=True) as site:
        await trio.sleep(1)
        yield site


async def test_each_outcome_is_counted_for_its_caller(site, client, autojump_clock):
    for _ in range(5):
        assert (await client.ask(AS_A_JOB)).path.dlid == 12
    assert (await client.ask(lookup("nobody"))).status == Status.ETIMEDOUT
    assert (await client.ask(resolve())).status == Status.EDESTTYPE
    for service_id in 0, 0, TCP_PORTS + 987, TCP_PORTS + 7471:
        assert (await ask_as_the_kernel(site.host1, site.host3.gid, service_id)).path.dlid == 13
    assert rows(site.host1) == {
        US: Tally(requests=7, cached=4, failed=2, queries_sent=1, queries_saved=4),
        IPOIB: Tally(requests=2, cached=1, queries_sent=1, queries_saved=1),
        LUSTRE: Tally(requests=1, cached=1, queries_saved=1),
        KERNEL_OTHER: Tally(requests=1, cached=1, queries_saved=1),
    }
    counters = site.host1.counters
    assert (counters.resolve, counters.route_cache, counters.route_query) == (11, 7, 2)


async def test_requests_that_share_a_query_save_the_others(site, client, autojump_clock):
    await client.ask_all([resolve(path(dlid=12), tid=tid) for tid in range(10)])
    assert rows(site.host1) == {US: Tally(requests=10, queries_sent=1, queries_saved=9)}


async def test_a_process_is_named_anew_once_its_number_may_be_anothers(site, autojump_clock):
    await (await site.connect()).ask(AS_A_JOB)
    await trio.sleep(2)
    try:
        Path("/proc/self/comm").write_text("renamed")
        await (await site.connect()).ask(AS_A_JOB)
    finally:
        Path("/proc/self/comm").write_text(US.name)
    assert set(rows(site.host1)) == {US, US._replace(name="renamed")}


async def test_the_counts_survive_a_restart(site, client, autojump_clock):
    host1 = site.host1
    for _ in range(3):
        await client.ask(AS_A_JOB)
    before, since, snapshot = rows(host1), host1.daemon.context.usage.since, host1.daemon.snapshot()
    await host1.stop()
    await host1.start(snapshot=snapshot)
    assert before[US].requests == 3
    assert (rows(host1), host1.daemon.context.usage.since) == (before, since)


@pytest.mark.parametrize(
    "request_",
    [
        AS_A_JOB,
        lookup("192.0.2.2", None),
        lookup("2001:db8::2", None, flags=NODELAY),
        lookup("192.0.2.1", None),  # this node itself, which is always in the cache
        resolve(path(sgid=Gid("fe80::200:0:0:101"), dgid=Gid("fe80::200:0:0:201"), pkey=0xFFFF)),
    ],
)
async def test_a_job_is_declined_at_once_whatever_the_cache_holds(
    observing, autojump_clock, request_
):
    job = await observing.connect()
    for _ in range(3):
        asked_at = trio.current_time()
        reply = await job.ask(request_)
        assert (reply.status, reply.body, trio.current_time()) == (Status.ENODATA, b"", asked_at)
        await trio.sleep(1)
    assert rows(observing.host1)[US].declined == 3


@pytest.mark.parametrize(
    "request_",
    [
        lookup("192.0.2.2", "192.0.2.1", tid=1),  # libacm's first
        lookup("host2"),
        resolve(path(QUERY_SA, dlid=12)),
    ],
)
async def test_what_librdmacm_never_sends_is_answered(observing, autojump_clock, request_):
    client = await observing.connect()
    for _ in range(3):
        assert (await client.ask(request_)).path.dlid == 12


async def test_a_request_that_fits_no_endpoint_gets_its_usual_error(observing, autojump_clock):
    reply = await (await observing.connect()).ask(lookup("203.0.113.9", "203.0.113.1"))
    assert reply.status == Status.ESRCADDR
    assert rows(observing.host1) == {US: Tally(requests=1, declined=1)}


async def test_the_answers_to_libacm_do_not_reach_a_job(observing, autojump_clock):
    client = await observing.connect()
    for tid in 1, 2, 3:
        assert (await client.ask(lookup("192.0.2.2", "192.0.2.1", tid=tid))).status == 0
    assert (await client.ask(AS_A_JOB)).status == Status.ENODATA


async def test_a_miss_is_looked_up_and_a_hit_is_audited(observing, autojump_clock):
    host1, job = observing.host1, await observing.connect()
    for _ in range(3):
        await job.ask(AS_A_JOB)
        await trio.sleep(1)
    assert rows(host1) == {
        US: Tally(requests=3, queries_sent=3, declined=3, would_hit=2, audits_agreed=2)
    }
    assert len(host1.path_queries()) == 3
    # The samples are queries, but they are not requests, hits or errors.
    assert host1.counters == Counters(0, 3, 3, 1, 0, 3, 0)


async def test_an_audit_finds_a_path_that_would_have_been_wrong(observing, autojump_clock):
    host1, host3 = observing.host1, observing.host3
    assert (await ask_as_the_kernel(host1, host3.gid)).status == Status.ENODATA
    await trio.sleep(1)
    await host3.stop()
    host3.change(lid=99)
    assert (await ask_as_the_kernel(host1, host3.gid)).status == Status.ENODATA
    await trio.sleep(1)
    assert rows(host1) == {
        IPOIB: Tally(requests=2, queries_sent=2, declined=2, would_hit=1, audits_differed=1)
    }


async def test_a_sample_that_fails_is_no_error_of_a_request(observing, autojump_clock):
    await (await observing.connect()).ask(lookup("192.0.2.77", "192.0.2.1"))
    await trio.sleep(60)
    assert observing.host1.counters == Counters(0, 1, 1, 1, 0, 0, 0)


async def test_a_fault_in_one_sample_ends_neither_the_daemon_nor_the_sampling(
    observing, autojump_clock, monkeypatch
):
    host1, job = observing.host1, await observing.connect()
    with monkeypatch.context() as patch:
        patch.setattr(Declined, "look_up", None)
        await job.ask(AS_A_JOB)
        await trio.sleep(2)
    assert host1.log.records.pop().exc_info[0] is TypeError
    await job.ask(AS_A_JOB)
    await trio.sleep(2)
    assert rows(host1)[US].queries_sent == 1


async def test_the_kernels_repeat_of_a_declined_job_is_not_counted_twice(observing, autojump_clock):
    host1, gid, job = observing.host1, observing.host2.gid, await observing.connect()
    await job.ask(AS_A_JOB)
    for service_id in 0, TCP_PORTS + 987, TCP_PORTS + 7471, TCP_PORTS + 7471:
        await ask_as_the_kernel(host1, gid, service_id)
    await job.ask(AS_A_JOB)
    await trio.sleep(5)
    await ask_as_the_kernel(host1, gid, TCP_PORTS + 7471)
    requests = {caller: tally.requests for caller, tally in rows(host1).items()}
    assert requests == {US: 2, IPOIB: 1, LUSTRE: 1, KERNEL_REPEAT: 1, KERNEL_OTHER: 2}
    assert host1.daemon.context.usage.totals()["kernel"].requests == 4


async def test_at_most_ten_queries_go_out_in_any_second(observing, autojump_clock):
    cluster, host1, times = observing.cluster, observing.host1, []
    peers = [await cluster.add().start() for _ in range(20)]
    await trio.sleep(1)
    cluster.lose = lambda packet: packet.source is host1.port and times.append(trio.current_time())
    job = await observing.connect()
    requests = [lookup(f"192.0.2.{peer.lid - 10}", "192.0.2.1") for peer in peers]
    for _ in range(100):
        await job.ask_all(requests)
        await trio.sleep(0.1)
    assert rows(host1)[US].audits_agreed > 10
    assert max(bisect.bisect(times, each + 1) - at for at, each in enumerate(times)) <= 10


async def test_going_live_and_back_takes_a_reload_and_keeps_the_job(observing, autojump_clock):
    host1, job = observing.host1, await observing.connect()
    await job.ask(AS_A_JOB)
    await trio.sleep(1)
    await set_options(host1, observe=False)
    for _ in range(3):
        assert (await job.ask(AS_A_JOB)).path.dlid == 12
        assert (await ask_as_the_kernel(host1, observing.host2.gid)).path.dlid == 12
    assert rows(host1)[US].cached == 3
    await set_options(host1, observe=True)
    assert (await job.ask(AS_A_JOB)).status == Status.ENODATA
    assert (await ask_as_the_kernel(host1, observing.host2.gid)).status == Status.ENODATA


async def test_going_live_ends_the_sampling(observing, autojump_clock):
    host1, job = observing.host1, await observing.connect()
    await job.ask_all([resolve(path(dlid=lid)) for lid in range(100, 200)])
    await trio.sleep(1.1)  # between two samples
    await set_options(host1, observe=False)
    sent = len(host1.path_queries())
    await trio.sleep(60)
    assert 0 < sent == len(host1.path_queries())


async def test_log_level_2_has_a_line_for_each_request(site, client, autojump_clock):
    host1 = site.host1
    for _ in range(3):
        await client.ask(AS_A_JOB)
    host1.log.setLevel(logging.DEBUG)
    host1.log._cache.clear()  # `setLevel` does that only for a registered logger
    await set_options(host1, log_level=2)
    for request in AS_A_JOB, AS_A_JOB, lookup("host3"), lookup("nobody"), resolve():
        await client.ask(request)
    await set_options(host1, observe=True)
    await ask_as_the_kernel(host1, site.host2.gid, TCP_PORTS + 987)
    us = f"{US.name} of user {US.uid}"
    assert host1.log.lines(" asked for ", logging.DEBUG) == [
        f"{us} asked for 192.0.2.2: LID 12, SL 0, from the cache",
        f"{us} asked for 192.0.2.2: LID 12, SL 0, from the cache",
        f"{us} asked for host3: LID 13, SL 0, looked up",
        f"{us} asked for nobody: failed with ETIMEDOUT",
        f"{us} asked for a path: failed with EDESTTYPE",
        f"the kernel (Lustre) asked for {site.host2.gid}: declined while observing;"
        " the cache had the path",
    ]
