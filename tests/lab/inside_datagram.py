"""Runs on a lab host: receive one datagram, or resolve a peer with libacm and send it one."""

import sys

from pyverbs import enums
from pyverbs.addr import AH
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

import libacm
from tests.waiting import wait_for

QKEY, GRH_SIZE, BUFFER_SIZE = 0x1234, 40, 256


class Port:
    def __init__(self):
        self.context = Context(name="ibsim0")
        self.pd = PD(self.context)
        self.cq = CQ(self.context, 4)
        self.mr = MR(self.pd, BUFFER_SIZE, enums.IBV_ACCESS_LOCAL_WRITE)
        self.qp = QP(self.pd, QPInitAttr(enums.IBV_QPT_UD, scq=self.cq, rcq=self.cq, cap=QPCap()))
        attributes = QPAttr()
        attributes.qkey = QKEY
        self.qp.to_rts(attributes)

    def completion(self):
        (done,) = wait_for(lambda: self.cq.poll()[1])
        assert done.status == enums.IBV_WC_SUCCESS
        return done

    def receive(self):
        self.qp.post_recv(RecvWR(0, 1, [SGE(self.mr.buf, BUFFER_SIZE, self.mr.lkey)]))
        print(self.qp.qp_num, flush=True)
        done = self.completion()
        text = self.mr.read(done.byte_len - GRH_SIZE, GRH_SIZE).decode()
        print(text, "from", done.slid, "with" if done.wc_flags & enums.IBV_WC_GRH else "without")

    def send(self, peer, qp_number, grh):
        handle = AH(self.pd, attr=libacm.resolve(peer).to_ah_attr(1, grh=grh == "with"))
        self.mr.write(b"hello", 5)
        request = SendWR(num_sge=1, sg=[SGE(self.mr.buf, 5, self.mr.lkey)])
        request.set_wr_ud(handle, int(qp_number), QKEY)
        self.qp.post_send(request)
        self.completion()


if __name__ == "__main__":
    getattr(Port(), sys.argv[1])(*sys.argv[2:])
