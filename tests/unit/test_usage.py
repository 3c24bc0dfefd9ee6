"""The table of callers, and the sentence that sums it up."""

import json
import time

import pytest

from ib_acme.commands.usage import summary, usage_lines
from ibacm.admin.usage import report_usage
from ibacm.base.usage import (
    ACME,
    IPOIB,
    KERNEL_REPEAT,
    MOST_ROWS,
    MOST_ROWS_OF_ONE,
    Identity,
    Kind,
    Tally,
    Usage,
)

SOLVER = Identity(Kind.PROGRAM, "solver", 1000)
REMOTE = Identity(Kind.REMOTE, "198.51.100.7")


def usage_of(rows):
    usage = Usage()
    usage.since = time.time() - 7 * 86400 - 60
    for identity, tally in rows.items():
        usage.tallies[usage.slot_of(identity)] = tally
    return usage


def hit(usage, identity):
    usage.hits[usage.slot_of(identity)] += 1


@pytest.mark.parametrize(
    ("service_id", "name"),
    [
        (0, "IPoIB"),
        (0x0106_03DB, "Lustre"),
        (0x0106_4E51, "NFS"),
        (0x0106_1144, "NVMe-oF"),
        (0x0106_0CBC, "iSER"),
        (0x0106_01BD, "SMB Direct"),
        (0x0106_1545, "SMB Direct"),
        (0x0106_48CA, "RDS"),
        (0x013F_1144, "NVMe-oF"),
        (0x0106_1D2F, "other"),
        (0x0002_C903_0000_03DB, "other"),  # an SRP target's GUID, which ends like Lustre's port
    ],
)
def test_the_kernels_service_is_named_by_its_port(service_id, name):
    usage = Usage()
    assert usage.identities[usage.kernel_slot(service_id)] == (Kind.KERNEL, name, None)


def test_one_user_cannot_take_the_rows_of_another():
    usage = Usage()
    for number in range(5000):
        hit(usage, Identity(Kind.PROGRAM, f"run{number}", 666))
    hit(usage, SOLVER)
    requests = {identity: tally.requests for identity, tally in usage.rows()}
    assert len(requests) == MOST_ROWS_OF_ONE + 2
    assert requests[Kind.PROGRAM, "(others)", 666] == 5000 - MOST_ROWS_OF_ONE
    assert requests[SOLVER] == 1


def test_the_rows_are_bounded_and_no_request_is_lost():
    usage = Usage()
    for number in range(3000):
        hit(usage, Identity(Kind.PROGRAM, "solver", number))
        hit(usage, Identity(Kind.REMOTE, f"10.0.{number >> 8}.{number & 255}"))
    hit(usage, IPOIB)
    assert len(usage.identities) == MOST_ROWS
    requests = {kind: tally.requests for kind, tally in usage.totals().items()}
    assert requests == {"program": 3000, "remote": 3000, "kernel": 1, "acme": 0}
    restored = Usage()
    restored.restore(json.loads(json.dumps(usage.dump())))
    assert dict(restored.rows()) == dict(usage.rows())


def test_a_later_releases_services_and_counts_are_restored_as_far_as_they_are_known():
    usage = Usage()
    usage.restore({"since": 5, "rows": [["kernel", "new", None, {"requests": 3, "new": 1}]]})
    assert list(usage.rows()) == [((Kind.KERNEL, "other", None), Tally(requests=3))]


def test_probes_and_remote_hosts_save_nothing():
    usage = Usage()
    for identity in ACME, REMOTE, SOLVER:
        hit(usage, identity)
    saved = {identity: (tally.cached, tally.queries_saved) for identity, tally in usage.rows()}
    assert saved == {ACME: (1, 0), REMOTE: (1, 0), SOLVER: (1, 1)}


OBSERVED = Tally(requests=200, declined=200, would_hit=150, audits_agreed=9)


@pytest.mark.parametrize(
    ("rows", "observing", "sentence"),
    [
        (
            {ACME: Tally(requests=9), REMOTE: Tally(requests=9)},
            False,
            "Nothing on this node uses ibacm: no program or kernel service has asked for a path"
            " in the last 7d00h.",
        ),
        (
            {IPOIB: Tally(requests=1, queries_sent=1)},
            False,
            "The kernel asked for 1 path in the last 7d00h; ibacm saved 0 SA queries.",
        ),
        (
            {SOLVER: OBSERVED, KERNEL_REPEAT: OBSERVED},
            True,
            "Programs asked for 200 paths in the last 7d00h; ibacm is only observing, its cache"
            " would have answered 150 of 200 (75%), and the SA agreed in 9 of 9 audits.",
        ),
        (
            {SOLVER: OBSERVED + Tally(audits_differed=1), IPOIB: Tally(5, 4, queries_saved=4)},
            False,
            "Programs and the kernel asked for 205 paths in the last 7d00h; ibacm saved 4 SA"
            " queries, and while it was observing, its cache would have answered 150 of 200 (75%),"
            " but the SA disagreed in 1 of 10 audits.",
        ),
    ],
)
def test_the_closing_sentence(rows, observing, sentence):
    assert summary(report_usage(usage_of(rows), observing, None, serves_kernel=True)) == sentence


def test_an_ordinary_user_sees_their_own_programs_and_a_true_sentence():
    secret = Identity(Kind.PROGRAM, "secret", 1001)
    usage = usage_of({each: Tally(requests=1) for each in (SOLVER, secret, REMOTE, IPOIB)})
    report = report_usage(usage, False, 1000, serves_kernel=True)
    assert {caller.name for caller in report.callers} == {"solver", "IPoIB"}
    *_, note, sentence = usage_lines(report)
    assert note.startswith("Only root sees")
    assert sentence.startswith("Programs and the kernel asked for 3 paths")
