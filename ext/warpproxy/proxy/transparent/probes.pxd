# Runs the programs of ext/bpf/capture/inspect.bpf.c for a handshake.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cimport warpproxy.proxy.transparent.system as system
from warpproxy.proxy.transparent.headers cimport Ends, Segment, address_bytes, seal


cdef enum:
    PROG_TEST_RUN = 10
    ETHERNET_BYTES = 14
    FRAME_BYTES = 128
    QUESTION_BYTES = 40
    BOUND_PORT_OFFSET = 20


# The kernel's `bpf_attr.test`.
cdef struct Run:
    uint32_t program_fd
    uint32_t result
    uint32_t in_bytes
    uint32_t out_bytes
    uint64_t frame_in
    uint64_t frame_out
    uint64_t unused[4]


cdef inline bint run_program(int program_fd, uint8_t *frame, int length) noexcept nogil:
    cdef Run run
    memset(&run, 0, sizeof(run))
    run.program_fd, run.in_bytes, run.out_bytes = program_fd, length, FRAME_BYTES
    run.frame_in = run.frame_out = <size_t>frame
    return system.syscall(system.SYS_bpf, PROG_TEST_RUN, &run, sizeof(run)) == 0 and run.result == 1


cdef inline bint has_bound_port(int program_fd, const Ends *sent) noexcept nogil:
    """Whether the socket that sends such packets named a port in bind()."""
    cdef uint8_t[FRAME_BYTES] frame
    cdef uint8_t *question = &frame[<int>ETHERNET_BYTES]
    cdef uint32_t is_ipv6 = sent.version == 6
    cdef int size = address_bytes(sent)
    memset(frame, 0, sizeof(frame))
    memcpy(question, &is_ipv6, 4)
    memcpy(question + 4, sent.destination, size)
    memcpy(question + 4 + size, sent.source, size)
    system.store16(question + 4 + 2 * size, sent.destination_port)
    system.store16(question + 6 + 2 * size, sent.source_port)
    if not run_program(program_fd, frame, ETHERNET_BYTES + QUESTION_BYTES):
        return False
    return system.load32(question + <int>BOUND_PORT_OFFSET) != 0


cdef inline bint name_device(int any_fd, uint32_t device, system.ifreq *interface) noexcept nogil:
    memset(interface, 0, sizeof(system.ifreq))
    interface.ifr_ifindex = device
    return system.ioctl(any_fd, system.SIOCGIFNAME, interface) == 0


cdef inline bint arrive(int program_fd, int any_fd, Segment segment, int device) noexcept nogil:
    """Have a segment arrive at an Ethernet interface, as if from the wire."""
    cdef system.ifreq interface
    if not name_device(any_fd, device, &interface):
        return False
    if system.ioctl(any_fd, system.SIOCGIFHWADDR, &interface) < 0:
        return False
    if interface.ifr_hwaddr.sa_family != system.ARPHRD_ETHER:
        return False
    cdef uint8_t[FRAME_BYTES] frame
    cdef int end = ETHERNET_BYTES + segment.length
    # From the interface's own address, so that a bridge learns of no new neighbour.
    memcpy(frame, interface.ifr_hwaddr.sa_data, 6)
    memcpy(frame + 6, interface.ifr_hwaddr.sa_data, 6)
    system.store16(frame + 12, 0x0800 if segment.ends.version == 4 else 0x86DD)
    seal(&segment)
    memcpy(&frame[<int>ETHERNET_BYTES], segment.data, segment.length)
    memcpy(frame + end, &device, sizeof(device))
    return run_program(program_fd, frame, end + sizeof(device))
