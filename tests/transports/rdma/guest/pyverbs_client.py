"""A client written from docs/internals/protocol.md, which imports nothing of stepwire's.

Arguments: HOST PORT DEVICE TABLE ROWS. It commits one step to keys 0 to ROWS - 1, with the
gradients 1, 2, 3 ... and a learning rate of 0.5, then writes the rows that it pulls to stdout.
"""

import hashlib
import json
import secrets
import socket
import struct
import sys
import time

from pyverbs import enums
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

FRAME = struct.Struct("<IHHQQQ")
HELLO, PROOF, EXCHANGE, TABLE, PULL, OFFER, RING = 1, 2, 3, 8, 33, 256, 257
MAGIC, VERSION, TABLES, UNSET = b"stepwire", 6, 1, 0xFFFF
OFFER_BODY, RING_BODY = struct.Struct("<8s5I16s4H"), struct.Struct("<QI")
RECEIVES, GID_INDEX, WRITE_BYTES, PSN = 64, 1, 1000, 4242


def frame(op, body, request=0, table=0):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return FRAME.pack(len(body), op, 0, request, table, 0) + body


def reply(read):
    length, _, status, *_ = FRAME.unpack(read(FRAME.size))
    body = read(length)
    assert status == 0, body
    return body


def empty_receive():
    return RecvWR(num_sge=1, sg=[SGE(0, 0, 0)])  # pyverbs insists on an element.


class Rings:
    def __init__(self, host, port, device):
        self.tcp = socket.create_connection((host, port))
        read_tcp = self.tcp.makefile("rb").read
        context = Context(name=device)
        domain, self.cq = PD(context), CQ(context, 1024)
        cap = QPCap(max_send_wr=512, max_recv_wr=RECEIVES)
        self.qp = QP(domain, QPInitAttr(enums.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=cap))
        state = QPAttr()
        state.qp_access_flags = enums.IBV_ACCESS_REMOTE_WRITE
        self.qp.to_init(state)
        for _ in range(RECEIVES):
            self.qp.post_recv(empty_receive())

        gid = bytes.fromhex(str(context.query_gid(1, GID_INDEX)).replace(":", ""))
        ours = MAGIC, VERSION, self.qp.qp_num, PSN, 1024, 1 << 16, gid, 0, 0, UNSET, UNSET
        self.tcp.sendall(frame(OFFER, OFFER_BODY.pack(*ours)))
        magic, version, qp, psn, mtu, ring_bytes, gid, *_ = OFFER_BODY.unpack(reply(read_tcp))
        assert (magic, version) == (MAGIC, VERSION)
        self.size = min(1 << 16, ring_bytes)
        their_gid = GID(gid.hex(":", 2))
        route = GlobalRoute(dgid=their_gid, sgid_index=GID_INDEX, hop_limit=64)
        state.ah_attr = AHAttr(gr=route, is_global=1, port_num=1)
        state.path_mtu = getattr(enums, f"IBV_MTU_{min(1024, mtu)}")
        state.dest_qp_num, state.rq_psn, state.sq_psn = qp, psn, PSN
        state.timeout, state.retry_cnt = 18, 6
        self.qp.to_rts(state)

        access = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE
        self.inbox, self.outbox = MR(domain, self.size, access), MR(domain, self.size, access)
        self.byte_credit, self.receive_credit = self.size, RECEIVES
        self.owed_bytes = self.owed_receives = self.written = self.arrived = 0
        self.unread = b""
        self.address = self.rkey = 0
        self.tcp.sendall(frame(RING, RING_BODY.pack(self.inbox.buf, self.inbox.rkey)))
        self.post(b"")
        self.address, self.rkey = RING_BODY.unpack(reply(read_tcp))

    def post(self, data):
        at = self.written % self.size
        if data:
            self.outbox.write(data, len(data), at)
        parts = [SGE(self.outbox.buf + at, len(data), self.outbox.lkey)]
        request = SendWR(opcode=enums.IBV_WR_RDMA_WRITE_WITH_IMM, num_sge=1, sg=parts)
        request.imm_data = socket.htonl(self.owed_receives << 24 | self.owed_bytes)
        request.set_wr_rdma(self.rkey, self.address + at)
        self.qp.post_send(request)
        self.written += len(data)
        self.byte_credit -= len(data)
        self.receive_credit -= 1
        self.owed_bytes = self.owed_receives = 0

    def poll(self):
        count, completions = self.cq.poll(16)
        for completion in completions:
            assert completion.status == enums.IBV_WC_SUCCESS, completion
            if completion.opcode == enums.IBV_WC_RECV_RDMA_WITH_IMM:
                credits = socket.ntohl(completion.imm_data & 0xFFFFFFFF)
                self.receive_credit += credits >> 24
                self.byte_credit += credits & 0xFFFFFF
                if completion.byte_len:
                    at = self.arrived % self.size
                    assert at + completion.byte_len <= self.size
                    self.unread += self.inbox.read(completion.byte_len, at)
                self.arrived += completion.byte_len
                self.qp.post_recv(empty_receive())
                self.owed_receives += 1
                self.owed_bytes += completion.byte_len
        if (self.owed_bytes >= self.size // 4 or self.owed_receives >= 32) and self.receive_credit:
            self.post(b"")
        if not count:
            time.sleep(0.001)

    def write(self, data):
        while data:
            self.poll()
            size = min(WRITE_BYTES, self.byte_credit, self.size - self.written % self.size)
            if size and self.receive_credit > 1:
                self.post(data[:size])
                data = data[size:]

    def read(self, size):
        while len(self.unread) < size:
            self.poll()
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    def ask(self, *fields):
        self.write(frame(*fields))
        return reply(self.read)

    def say_hello(self):
        """Returns the server's id."""
        self.ask(HELLO, struct.pack("<8sII", MAGIC, VERSION, TABLES))
        return self.ask(PROOF, struct.pack("<32xQ32x", 1 + secrets.randbits(62)))[:16].hex()


def main(host, port, device, name, rows):
    rings, rows = Rings(host, int(port), device), int(rows)
    server = rings.say_hello()
    group = hashlib.sha256(json.dumps([server]).encode()).hexdigest()
    found = json.loads(rings.ask(TABLE, {"name": name, "group": group}, 1))
    table, dim = found["table"], found["settings"]["dim"]
    keys = struct.pack(f"<{rows}Q", *range(rows))
    grads = struct.pack(f"<{rows * dim}f", *range(1, rows * dim + 1))
    header = struct.pack("<Qq7IfII", 77, 0, 0, 1, dim, rows, 0, 1, 0, 0.5, 1, 1)
    assert rings.ask(EXCHANGE, header + keys + grads, 2, table) == struct.pack("<q", 0)
    directory = struct.pack("<QQIf", 1, table, rows, 0)
    pulled = rings.ask(PULL, directory + keys, 3)
    while len(pulled) < len(grads):
        pulled += reply(rings.read)
    sys.stdout.buffer.write(pulled)


if __name__ == "__main__":
    main(*sys.argv[1:])
