"""`PathRecord.to_qp_attr` on RC queue pairs of the kernel's Soft-RoCE, which has no LIDs or SA."""

from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

from libacm import PathRecord
from tests.waiting import wait_for

RC, RTR, LOCAL_WRITE = 2, 2, 1
EVERY_ATTRIBUTE = (1 << 21) - 1
MESSAGE = b"longer than one packet " * 100


def test_a_message_crosses_queue_pairs_connected_by_a_path():
    with Context(name="rxe0") as context:
        gid = context.query_gid(1, 1).gid  # index 1 is the interface's IPv4 address
        path = PathRecord(dgid=gid, sgid=gid, hop_limit=1, mtu=2, packet_lifetime=18)
        domain, completions = PD(context), CQ(context, 4)
        wanted = QPInitAttr(RC, scq=completions, rcq=completions, cap=QPCap(1, 1))
        sender, receiver = QP(domain, wanted), QP(domain, wanted)
        receiver.to_rtr(path.to_qp_attr(1, dest_qp_num=sender.qp_num, rq_psn=7, sgid_index=1))
        sender.to_rts(path.to_qp_attr(1, dest_qp_num=receiver.qp_num, sq_psn=7, sgid_index=1))
        receiving, sending = (qp.query(EVERY_ATTRIBUTE)[0] for qp in (receiver, sender))
        assert (receiving.qp_state, receiving.path_mtu, sending.timeout) == (RTR, 2, 19)

        size = len(MESSAGE)
        source, sink = MR(domain, size, LOCAL_WRITE), MR(domain, size, LOCAL_WRITE)
        source.write(MESSAGE, size)
        receiver.post_recv(RecvWR(num_sge=1, sg=[SGE(sink.buf, size, sink.lkey)]))
        sender.post_send(SendWR(num_sge=1, sg=[SGE(source.buf, size, source.lkey)]))
        done = []
        wait_for(lambda: done.extend(completions.poll(2)[1]) or len(done) == 2, 120)
        assert [each.status for each in done] == [0, 0]
        assert sink.read(size, 0) == MESSAGE
