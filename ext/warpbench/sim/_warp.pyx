"""The shipped algorithm in the simulator: the kernel's own law, and the product's own engine."""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t

from warpbench.sim._tcp cimport Algorithm, Connection
from warpproxy.congestion.kernel._board cimport Board, decode, warp_board, warp_report

from socket import htonl

from warpproxy.congestion import Verdict
from warpproxy.congestion.engine import Engine
from warpproxy.congestion.kernel._board import BOARD_BYTES
from warpproxy.congestion.report import Introduction


cdef extern from "bpf/law.h" nogil:
    enum:
        WARP_CLOSED
        WARP_HUNGRY
        WARP_NEAR
        WARP_NEAR_RTT_US
        WARP_RECEIVER_LIMITED
        WARP_TIMED_OUT
        WARP_WINDOW_LIMITED

    const uint64_t WARP_UNPACED

    struct warp_totals:
        uint32_t sent_bytes
        uint32_t delivered_bytes
        uint32_t lost_packets
        uint32_t duplicate_packets
        uint32_t marked_packets
        uint32_t retransmitted_packets
        uint32_t reordered_packets

    struct warp_socket:
        uint64_t now_us
        uint64_t peer[2]
        warp_totals totals
        uint32_t in_flight_packets
        uint32_t in_flight_bytes
        uint32_t unrepaired_packets
        uint32_t sacked_packets
        uint32_t segment_bytes
        uint32_t srtt_us
        uint32_t patience_us
        uint32_t least_patience_ms
        uint32_t flags
        uint32_t window_packets
        uint64_t rate

    struct warp_flow:
        uint32_t id

    void warp_on_open(warp_flow *, warp_socket *, warp_board *)
    void warp_on_wake(warp_flow *, warp_socket *, warp_board *)
    void warp_on_rtt(
        warp_flow *, uint32_t now_us, uint32_t rtt_us, uint32_t srtt_us, uint32_t peer_stamp_ms
    )
    bint warp_on_ack(warp_flow *, warp_socket *, warp_board *)
    bint warp_is_stranger(warp_flow *, warp_board *)
    uint32_t warp_id_of(warp_flow *, warp_board *)
    bint warp_can_time_repairs(uint32_t, uint32_t, bint)
    void warp_write_report(warp_flow *, warp_socket *, warp_board *, warp_report *)

# The kernel's clock does not start with the link's.
CLOCK_START_US = 1000000000
cdef int64_t CLOCK_START = CLOCK_START_US
# How long a report waits for the control thread.
cdef int64_t READ_AFTER_NS = 500000
_PEERS, _HOSTS = 0xFFFF_0A00_0000, 0xFFFF_C0A8_0000


@cython.auto_pickle(False)
cdef class Proxy:
    def __init__(self, forced_verdict=None):
        self.board = Board(bytearray(BOARD_BYTES))
        self.engine = Engine(self.board, forced_verdict=forced_verdict and Verdict(forced_verdict))

    cdef int64_t next_event_ns(self) noexcept:
        return self._read_at_ns if self._waiting_count and not self.frozen else INT64_MAX

    cdef int act(self, int64_t now_ns) except -1:
        cdef int index
        for index in range(self._waiting_count):
            self.engine.take(decode(&self._waiting[index]))
        self._waiting_count = 0
        self.board.mark_read()
        return 0


cdef class Warp(Algorithm):
    cdef Proxy _proxy
    cdef warp_board *_board
    cdef warp_flow _flow
    cdef warp_socket _socket
    cdef tuple _ends
    cdef uint32_t _stamp_offset_ms

    def __init__(self, Proxy proxy, uint32_t peer, uint32_t host=0):
        """The peer is that many addresses after 10.0.0.0, and the LAN host after 192.168.0.0."""
        self._ends = _PEERS + peer, _HOSTS + host
        self._proxy = proxy
        self._stamp_offset_ms = (peer + 1) * 0x9E3779B1U
        self._board = proxy.board.shared
        self._socket.peer[1] = 0xFFFF0000ULL | <uint64_t>htonl(10 << 24 | peer) << 32

    cdef int open(self, Connection connection, int64_t now_ns) except -1:
        self._read(connection, now_ns)
        warp_on_open(&self._flow, &self._socket, self._board)
        self._introduce()
        self._write(connection)
        return 0

    cdef int wake(self, Connection connection, int64_t now_ns) except -1:
        self._read(connection, now_ns)
        warp_on_wake(&self._flow, &self._socket, self._board)
        self._write(connection)
        return 0

    cdef int ack(self, Connection connection, int64_t now_ns) except -1:
        cdef uint32_t stamp_ms = connection.peer_stamp_ns // 1000000
        cdef int64_t rtt_ns = connection.rtt_ns
        self._read(connection, now_ns)
        if rtt_ns < 0 and warp_can_time_repairs(
            connection.reorderings, connection.delivered, connection.timed_out
        ):
            rtt_ns = connection.rack_rtt_ns(now_ns)
        if rtt_ns >= 0:
            warp_on_rtt(
                &self._flow,
                self._socket.now_us,
                rtt_ns // 1000,
                self._socket.srtt_us,
                stamp_ms + self._stamp_offset_ms if stamp_ms else 0,
            )
        if warp_on_ack(&self._flow, &self._socket, self._board):
            self._introduce()
            self._report(now_ns)
        self._write(connection)
        return 0

    cdef int close(self, Connection connection, int64_t now_ns) except -1:
        if self._flow.id:
            self._read(connection, now_ns)
            self._socket.flags = WARP_CLOSED
            self._report(now_ns)
        return 0

    cdef int _introduce(self) except -1:
        if warp_is_stranger(&self._flow, self._board) and not self._proxy.frozen:
            flow_id = warp_id_of(&self._flow, self._board)
            self._proxy.engine.introduce(Introduction(self._socket.now_us, flow_id, *self._ends))
        return 0

    cdef void _report(self, int64_t now_ns) noexcept:
        cdef Proxy proxy = self._proxy
        if proxy._waiting_count == MOST_WAITING:
            return
        if not proxy._waiting_count:
            proxy._read_at_ns = now_ns + READ_AFTER_NS
        warp_write_report(
            &self._flow, &self._socket, self._board, &proxy._waiting[proxy._waiting_count]
        )
        proxy._waiting_count += 1

    cdef void _read(self, Connection connection, int64_t now_ns) noexcept:
        cdef warp_socket *socket = &self._socket
        socket.now_us = CLOCK_START + now_ns // 1000
        socket.totals.sent_bytes = connection.sent * connection.payload_bytes
        socket.totals.delivered_bytes = connection.delivered * connection.payload_bytes
        socket.totals.lost_packets = connection.lost
        socket.totals.duplicate_packets = connection.duplicates
        socket.totals.marked_packets = connection.marked
        socket.totals.retransmitted_packets = connection.retransmitted
        socket.totals.reordered_packets = connection.reorderings
        socket.in_flight_packets = connection.in_flight
        socket.in_flight_bytes = (
            (connection.in_flight + connection.awaiting_repair) * connection.payload_bytes
        )
        socket.unrepaired_packets = connection.awaiting_repair
        socket.sacked_packets = connection.sacked
        socket.segment_bytes = connection.segment_bytes
        socket.srtt_us = connection.srtt_ns // 1000
        socket.patience_us, socket.least_patience_ms = connection.patience_ns // 1000, 0
        socket.window_packets = <uint32_t>connection.window_packets
        socket.flags = (
            WARP_TIMED_OUT * connection.timed_out
            | WARP_NEAR * (connection.min_rtt_ns < WARP_NEAR_RTT_US * 1000)
            | WARP_WINDOW_LIMITED * (connection.in_flight * 17 // 16 + 4 >= socket.window_packets)
        )
        if connection.has_new_data() or connection.awaiting_repair > socket.window_packets // 8:
            socket.flags |= WARP_RECEIVER_LIMITED if connection.peer_is_full() else WARP_HUNGRY

    cdef void _write(self, Connection connection) noexcept:
        connection.window_packets = self._socket.window_packets
        if self._socket.least_patience_ms:
            connection.least_patience_ns = self._socket.least_patience_ms * 1000000
        connection.rate = 0 if self._socket.rate == WARP_UNPACED else self._socket.rate
