"""Reads this machine's RDMA ports and their GID tables."""

from libc.errno cimport EMFILE, ENFILE, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t

import os
from ipaddress import IPv6Address

from stepwire.transports.rdma._gids import Gid, GidKind, Port

cdef extern from "<infiniband/verbs.h>" nogil:
    cdef struct ibv_device
    cdef struct ibv_context

    cdef struct ibv_device_attr:
        uint8_t phys_port_cnt

    cdef struct ibv_port_attr:
        int state, active_mtu, gid_tbl_len
        uint16_t lid
        uint8_t link_layer

    cdef union ibv_gid:
        uint8_t raw[16]

    cdef struct ibv_gid_entry:
        ibv_gid gid
        uint32_t gid_index, port_num, gid_type

    enum:
        IBV_PORT_ACTIVE
        IBV_LINK_LAYER_ETHERNET
        IBV_GID_TYPE_ROCE_V1
        IBV_GID_TYPE_ROCE_V2

    int ibv_fork_init()
    ibv_device** ibv_get_device_list(int* count)
    void ibv_free_device_list(ibv_device** devices)
    const char* ibv_get_device_name(ibv_device* device)
    ibv_context* ibv_open_device(ibv_device* device)
    int ibv_close_device(ibv_context* context)
    int ibv_query_device(ibv_context* context, ibv_device_attr* found)
    int ibv_query_port(ibv_context* context, uint8_t port, ibv_port_attr* found)
    Py_ssize_t ibv_query_gid_table(
        ibv_context* context, ibv_gid_entry* entries, size_t count, uint32_t flags
    )

cdef enum:
    # A queue pair names its GID in 8 bits.
    GID_INDEX_MAX = 255

_KINDS = {IBV_GID_TYPE_ROCE_V1: GidKind.ROCE_V1, IBV_GID_TYPE_ROCE_V2: GidKind.ROCE_V2}

# Before Linux 5.9 a fork could take a provider's queues from under the device. This is too late,
# and fails, only if the process has registered memory already.
ibv_fork_init()


cdef int check(int cause) except -1:
    if cause:
        raise OSError(cause, os.strerror(cause))
    return 0


cdef list read_gids(ibv_context* context, size_t capacity):
    """Each entry in use, with the number of its port."""
    cdef bytearray room = bytearray(capacity * sizeof(ibv_gid_entry))
    cdef ibv_gid_entry* entries = <ibv_gid_entry*><char*>room
    cdef Py_ssize_t count = ibv_query_gid_table(context, entries, capacity, 0)
    cdef Py_ssize_t i
    check(max(-count, 0))
    gids = []
    for i in range(count):
        if entries[i].gid_index <= GID_INDEX_MAX:
            address = IPv6Address((<char*>entries[i].gid.raw)[:16])
            kind = _KINDS.get(entries[i].gid_type, GidKind.INFINIBAND)
            gids.append((entries[i].port_num, Gid(entries[i].gid_index, address, kind)))
    return gids


cdef list read_ports(str device, ibv_context* context):
    cdef ibv_device_attr whole
    cdef ibv_port_attr port
    cdef size_t capacity = 0
    check(ibv_query_device(context, &whole))
    found = []
    for number in range(1, whole.phys_port_cnt + 1):
        check(ibv_query_port(context, number, &port))
        capacity += port.gid_tbl_len
        lid = 0 if port.link_layer == IBV_LINK_LAYER_ETHERNET else port.lid
        found.append((number, port.state == IBV_PORT_ACTIVE, 128 << port.active_mtu, lid))
    gids = read_gids(context, capacity)
    return [
        Port(device, number, active, mtu, lid, [gid for at, gid in gids if at == number])
        for number, active, mtu, lid in found
    ]


def list_ports():
    """Those of every device that this process may open. Tables change, so nothing is cached."""
    cdef int count = 0, i
    cdef ibv_context* context
    cdef ibv_device** devices = ibv_get_device_list(&count)
    ports = []
    if not devices:
        return ports
    try:
        for i in range(count):
            with nogil:
                context = ibv_open_device(devices[i])
            if not context:
                check(errno if errno in (EMFILE, ENFILE) else 0)
                continue
            try:
                ports += read_ports(os.fsdecode(ibv_get_device_name(devices[i])), context)
            finally:
                with nogil:
                    ibv_close_device(context)
    finally:
        ibv_free_device_list(devices)
    return ports
