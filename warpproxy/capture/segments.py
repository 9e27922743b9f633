"""The headers of a TCP segment: read from a logged packet, and made fit to send again."""

import socket
import struct
from typing import NamedTuple

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
#: The most that an IP header without options and a TCP header with them can take.
MAX_HEADER_BYTES = 100

_IP_HEADER_BYTES = {4: 20, 6: 40}
_TCP_HEADER_BYTES = 20
_SYN, _RST, _ACK = 0x02, 0x04, 0x10
_TOO_BIG = {4: (socket.IPPROTO_ICMP, 3, 4), 6: (socket.IPPROTO_ICMPV6, 2, 0)}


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


class Segment(NamedTuple):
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
        return cls._made(ends, _SYN, hop_limit=1)

    @classmethod
    def syn(cls, ends: Ends) -> "Segment":
        return cls._made(ends, _SYN)

    @classmethod
    def _made(
        cls, ends: Ends, flags: int, sequence: int = 0, acknowledged: int = 0, hop_limit: int = 64
    ) -> "Segment":
        numbers = (sequence % (1 << 32), acknowledged % (1 << 32))
        ports = (ends.source_port, ends.destination_port)
        tcp = struct.pack("!HHIIBBH4x", *ports, *numbers, 0x50, flags, 0xFFFF)
        return cls(ends, 0, hop_limit, _ip_header(ends, socket.IPPROTO_TCP, hop_limit), tcp)

    def acknowledgment(self) -> "Segment":
        """The ACK for this SYN-ACK."""
        return self._made(self.ends.reversed(), _ACK, self.acknowledged, self.sequence + 1)

    def reset(self) -> "Segment":
        """What would end the half-open connection that this SYN has made."""
        return self._made(self.ends, _RST, self.sequence + 1)

    def keepalive(self) -> "Segment":
        """This segment's header, one byte before it, which the peer must acknowledge."""
        tcp = bytearray(self.tcp_header)
        tcp[4:8], tcp[13] = ((self.sequence - 1) % (1 << 32)).to_bytes(4), _ACK
        return self._replace(tcp_header=bytes(tcp))

    @property
    def sequence(self) -> int:
        return int.from_bytes(self.tcp_header[4:8])

    @property
    def acknowledged(self) -> int:
        return int.from_bytes(self.tcp_header[8:12])

    @property
    def packet_bytes(self) -> int:
        """With its data."""
        if self.ends.version == 4:
            return int.from_bytes(self.ip_header[2:4])
        return len(self.ip_header) + int.from_bytes(self.ip_header[4:6])

    def packet(self) -> bytes:
        """The headers with a fresh TCP checksum, since offloading leaves it unfinished.

        Data on a SYN is left out. The client sends it again, as it does after any server that
        declines Fast Open.
        """
        return _packet(self.ip_header, socket.IPPROTO_TCP, self.ends, self.tcp_header)

    def too_big(self, mtu_bytes: int) -> bytes:
        """The ICMP error that a link with this MTU would send for the segment."""
        back = self.ends.reversed()
        protocol, kind, code = _TOO_BIG[back.version]
        message = struct.pack("!BB2xI", kind, code, mtu_bytes) + self.ip_header + self.tcp_header
        return _packet(_ip_header(back, protocol, 64), protocol, back, message)


def _ip_header(ends: Ends, protocol: int, hop_limit: int) -> bytes:
    if ends.version == 4:
        start = struct.pack("!B7xBB2x", 0x45, hop_limit, protocol)
    else:
        start = struct.pack("!B5xBB", 0x60, protocol, hop_limit)
    return start + ends.source + ends.destination


def _packet(ip_header: bytes, protocol: int, ends: Ends, payload: bytes) -> bytes:
    """Sets the length and the checksums."""
    ip, body = bytearray(ip_header), bytearray(payload)
    if ends.version == 4:
        ip[2:4], ip[10:12] = (len(ip) + len(body)).to_bytes(2), bytes(2)
        ip[10:12] = (-int.from_bytes(ip) % 0xFFFF).to_bytes(2)
    else:
        ip[4:6] = len(body).to_bytes(2)
    checksum = slice(16, 18) if protocol == socket.IPPROTO_TCP else slice(2, 4)
    body[checksum] = bytes(2)
    # The one's complement sum of 16-bit words is the whole number modulo 0xFFFF.
    words = int.from_bytes(body)
    if protocol != socket.IPPROTO_ICMP:
        words += int.from_bytes(ends.source + ends.destination) + protocol + len(body)
    body[checksum] = (-words % 0xFFFF).to_bytes(2)
    return bytes(ip + body)
