"""Loads the eBPF meter, and owns everything that this puts in the kernel."""

import ctypes
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_char_p, c_int, c_uint64, c_void_p
from importlib.resources import files
from ipaddress import IPv6Address

from warpproxy.congestion.kernel import libbpf
from warpproxy.errors import WarpproxyError
from warpproxy.gain.rules import tag
from warpproxy.gain.samples import Sample

# `struct sample` and `struct settings` of ext/bpf/gain/meter.bpf.c.
_SAMPLE = struct.Struct("16s5Q2I2?6x")
_SETTINGS = struct.Struct("3I")
# The start of libbpf's `struct bpf_test_run_opts`: its size, and a packet that nothing reads.
_RUN_OPTIONS = struct.Struct("NPPII")
_SO_ATTACH_BPF = 50
_ALL_PROTOCOLS = 3
#: A transfer is contended if this share of it ran beside one of the other group.
_OVERLAP_SHARE = 0.25
_SIGNATURES: dict[str, tuple[type, list[type]]] = {
    "bpf_object__find_program_by_name": (c_void_p, [c_void_p, c_char_p]),
    "bpf_program__fd": (c_int, [c_void_p]),
    "bpf_map_update_elem": (c_int, [c_int, c_void_p, c_void_p, c_uint64]),
    "bpf_map_lookup_and_delete_elem": (c_int, [c_int, c_void_p, c_void_p]),
    "bpf_prog_test_run_opts": (c_int, [c_int, c_void_p]),
}


class Meter:
    """Sees every packet of the network namespace until `close`, or until the process ends."""

    def __init__(self, slot: int, lan: str | None) -> None:
        self._slot, self._lan = slot, lan
        try:
            self._library = libbpf.load()
        except (OSError, AttributeError):
            raise WarpproxyError("libbpf 1.x is missing: install the package libbpf1") from None
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        with ExitStack() as stack:
            try:
                self._load(stack)
            except OSError as error:
                raise WarpproxyError(
                    f"cannot watch the packets ({error.strerror}): grant CAP_BPF, CAP_PERFMON and "
                    "CAP_NET_RAW, and allow AF_PACKET sockets"
                ) from None
            self._stack = stack.pop_all()

    def _load(self, stack: ExitStack) -> None:
        library = self._library
        image = (files(__package__) / "meter.bpf.o").read_bytes()
        handle = library.bpf_object__open_mem(image, len(image), None)
        if not handle:
            raise libbpf.last_error()
        stack.callback(library.bpf_object__close, handle)
        if library.bpf_object__load(handle):
            raise libbpf.last_error()
        watch_fd, self._sweep_fd = (
            library.bpf_program__fd(library.bpf_object__find_program_by_name(handle, name))
            for name in (b"gain_watch", b"gain_sweep")
        )
        self._settings_fd, self._samples_fd = (
            library.bpf_map__fd(library.bpf_object__find_map_by_name(handle, name))
            for name in (b"gain_settings", b"gain_samples")
        )
        self._configure()
        protocol = socket.htons(_ALL_PROTOCOLS)
        tap = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, protocol))
        tap.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_BPF, watch_fd)

    def _configure(self) -> None:
        try:
            lan_device = socket.if_nametoindex(self._lan) if self._lan else 0
        except OSError:
            return  # It is gone for now, and may come back under another number.
        tags = (tag(self._slot, is_proxied=is_proxied) for is_proxied in (True, False))
        settings = _SETTINGS.pack(lan_device, *tags)
        self._library.bpf_map_update_elem(self._settings_fd, bytes(4), settings, 0)

    def take(self, uplink_was_full_at_s: float, most: int) -> Iterator[Sample]:
        """The samples that are complete. The time is that of `time.monotonic`."""
        self._configure()
        packet = ctypes.create_string_buffer(64)
        options = _RUN_OPTIONS.pack(_RUN_OPTIONS.size, ctypes.addressof(packet), 0, len(packet), 0)
        if self._library.bpf_prog_test_run_opts(
            self._sweep_fd, ctypes.create_string_buffer(options)
        ):
            raise libbpf.last_error()
        record = ctypes.create_string_buffer(_SAMPLE.size)
        for _ in range(most):
            if self._library.bpf_map_lookup_and_delete_elem(self._samples_fd, None, record):
                return
            yield _parse(record.raw, uplink_was_full_at_s)

    def close(self) -> None:
        self._stack.close()


def _parse(record: bytes, uplink_was_full_at_s: float) -> Sample:
    packed, size_bytes, busy_us, transfers, overlapped_bytes, began_us, *rest = _SAMPLE.unpack(
        record
    )
    rtt_us, connect_us, is_proxied, is_upload = rest
    peer = IPv6Address(packed)
    # Nothing here can tell whether the link of a download was full.
    may_be_full = not is_upload or uplink_was_full_at_s >= began_us / 1e6
    return Sample(
        peer=peer.ipv4_mapped or peer,
        is_proxied=is_proxied,
        is_upload=is_upload,
        bytes=size_bytes,
        busy_us=busy_us,
        transfers=transfers,
        rtt_us=rtt_us,
        connect_us=connect_us,
        is_contended=may_be_full and overlapped_bytes >= _OVERLAP_SHARE * size_bytes,
    )
