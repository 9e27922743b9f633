"""The headers of a TCP segment: read from a logged packet, and made fit to send again."""

import socket
import struct
from dataclasses import dataclass
from typing import NamedTuple

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
#: The most that an IP header without options and a TCP header with them can take.
MAX_HEADER_BYTES = 100

_IP_HEADER_BYTES = {4: 20, 6: 40}
_TCP_HEADER_BYTES = 20
_DEFAULT_MSS = {4: 536, 6: 1220}
_SYN = 0x02
_END, _PADDING, _MSS = 0, 1, 2


class Ends(NamedTuple):
    """A connection, as one of its packets names it."""

    source: bytes
    source_port: int
    destination: bytes
    destination_port: int

    @classmethod
    def between(cls, source: tuple[str, int], destination: tuple[str, int]) -> "Ends":
        """From what getsockname() and its kin return."""
        family = socket.AF_INET6 if ":" in source[0] else socket.AF_INET
        packed = [
            socket.inet_pton(family, end[0].partition("%")[0]) for end in (source, destination)
        ]
        return cls(packed[0], source[1], packed[1], destination[1])

    @property
    def version(self) -> int:
        return 4 if len(self.source) == 4 else 6

    @property
    def source_address(self) -> tuple[str, int]:
        return socket.inet_ntop(FAMILIES[self.version], self.source), self.source_port

    @property
    def destination_address(self) -> tuple[str, int]:
        return socket.inet_ntop(FAMILIES[self.version], self.destination), self.destination_port

    def reversed(self) -> "Ends":
        return Ends(self.destination, self.destination_port, self.source, self.source_port)


@dataclass(frozen=True, slots=True)
class Segment:
    ends: Ends
    #: The DSCP, in the upper six bits.
    traffic_class: int
    hop_limit: int
    ip_header: bytes
    tcp_header: bytes

    @classmethod
    def parse(cls, packet: bytes) -> "Segment | None":
        """None for anything but a whole TCP header right after a plain IP header."""
        version = packet[0] >> 4 if packet else 0
        start = _IP_HEADER_BYTES.get(version, 0)
        if not start or len(packet) < start + _TCP_HEADER_BYTES:
            return None
        if version == 4:
            is_plain_tcp = packet[0] == 0x45 and packet[9] == socket.IPPROTO_TCP
            traffic_class, hop_limit = packet[1], packet[8]
            source, destination = packet[12:16], packet[16:20]
        else:
            is_plain_tcp = packet[6] == socket.IPPROTO_TCP
            traffic_class, hop_limit = (packet[0] << 4 | packet[1] >> 4) & 0xFF, packet[7]
            source, destination = packet[8:24], packet[24:40]
        end = start + (packet[start + 12] >> 4) * 4
        if not is_plain_tcp or not start + _TCP_HEADER_BYTES <= end <= len(packet):
            return None
        source_port, destination_port = struct.unpack_from("!HH", packet, start)
        ends = Ends(source, source_port, destination, destination_port)
        return cls(ends, traffic_class & 0xFC, hop_limit, packet[:start], packet[start:end])

    @classmethod
    def bare_syn(cls, ends: Ends) -> "Segment":
        """For the rules' eyes only."""
        if ends.version == 4:
            start = struct.pack("!B7xBB2x", 0x45, 1, socket.IPPROTO_TCP)
        else:
            start = struct.pack("!B5xBB", 0x60, socket.IPPROTO_TCP, 1)
        tcp = struct.pack("!HH8xBB6x", ends.source_port, ends.destination_port, 0x50, _SYN)
        return cls(ends, 0, 1, start + ends.source + ends.destination, tcp)

    @property
    def sequence(self) -> int:
        return int.from_bytes(self.tcp_header[4:8])

    @property
    def mss(self) -> int:
        """What a SYN announces, or the protocol's default."""
        options = self.tcp_header[_TCP_HEADER_BYTES:]
        while len(options) >= 4 and options[0] != _END:
            if options[0] == _MSS and options[1] == 4:
                return int.from_bytes(options[2:4])
            options = options[1 if options[0] == _PADDING else max(options[1], 2) :]
        return _DEFAULT_MSS[self.ends.version]

    def packet(self) -> bytes:
        """The headers with a fresh TCP checksum, since offloading leaves it unfinished.

        Data on a SYN is left out. The client sends it again, as it does after any server that
        declines Fast Open. The kernel sets IPv4's own checksum.
        """
        ip, tcp = bytearray(self.ip_header), bytearray(self.tcp_header)
        if self.ends.version == 4:
            ip[2:4] = (len(ip) + len(tcp)).to_bytes(2)
        else:
            ip[4:6] = len(tcp).to_bytes(2)
        tcp[16:18] = bytes(2)
        # The one's complement sum of 16-bit words is the whole number modulo 0xFFFF.
        words = int.from_bytes(self.ends.source + self.ends.destination + tcp)
        tcp[16:18] = (-(words + socket.IPPROTO_TCP + len(tcp)) % 0xFFFF).to_bytes(2)
        return bytes(ip + tcp)
