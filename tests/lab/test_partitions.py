"""Requests for two GIDs and no P_Key, on a port that is in two partitions."""

from libacm import Gid, PathRecord
from libacm.wire import Status
from tests.lab_driver import C_ACME, gid_of
from tests.lab_observe import raw_client, resolve, wait_for_path
from tests.messages import RESOLVE, exchange, message, path


def test_librdmacms_is_declined_and_the_tools_are_answered(lab):
    """host1 has no address in its second partition, and so no endpoint there."""
    lab.start_ours("host1")
    ours, theirs = Gid(gid_of("host1")), Gid(gid_of("host2"))
    wait_for_path(lab, "host1", theirs, ours, dlid=12)
    assert resolve(lab, "host1", PathRecord(sgid=ours, dgid=theirs)).pkey == 0xFFFF
    assert "dlid: 12" in lab.run("host1", C_ACME, "-f", "g", "-s", ours, "-d", theirs).stdout
    with raw_client(lab, "host1") as client:
        (reply,) = exchange(client, message(RESOLVE, path(sgid=ours, dgid=theirs)))
    assert reply.status == Status.ENODATA
