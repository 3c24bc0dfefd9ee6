"""User-space RDMA resources on the guest's Soft-RoCE device, for nldev to report."""

import contextlib
import subprocess

from pyverbs.cmid import CMID, AddrInfo
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr

from tests.waiting import wait_for

UC, UD = 3, 4
TCP, UDP = 0x106, 0x111
PASSIVE = 1


@contextlib.contextmanager
def queue_pairs(types):
    """QPs on one CQ. The datagram ones are ready to send; the others have no port yet."""
    with Context(name="rxe0") as context:
        domain, completions = PD(context), CQ(context, 16)
        made = []
        for kind in types:
            wanted = QPInitAttr(kind, scq=completions, rcq=completions, cap=QPCap(1, 1))
            made.append(QP(domain, wanted))
            if kind == UD:
                made[-1].to_rts(QPAttr(port_num=1))
        yield made


def _is_listening():
    return b"LISTEN" in subprocess.check_output(["rdma", "resource", "show", "cm_id"])


@contextlib.contextmanager
def some_of_each():
    """A UD and a UC QP, two listeners, and both ends of one established RC connection."""
    with contextlib.ExitStack() as cleanup:
        made = cleanup.enter_context(queue_pairs([UD, UC]))
        command = ["rping", "-s", "-a", "192.0.2.1", "-p", "7471"]
        quiet = subprocess.DEVNULL
        server = cleanup.enter_context(subprocess.Popen(command, stdout=quiet, stderr=quiet))
        cleanup.callback(server.kill)
        wait_for(_is_listening, 120)
        address = AddrInfo(dst="192.0.2.1", dst_service="7471", port_space=TCP)
        client = CMID(creator=address, qp_init_attr=QPInitAttr(cap=QPCap(4, 4)))
        cleanup.callback(client.close)
        client.connect()
        idle = CMID(creator=AddrInfo(src="::", src_service="7472", port_space=UDP, flags=PASSIVE))
        cleanup.callback(idle.close)
        idle.listen()
        yield made
