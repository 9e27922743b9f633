"""Runs the programs of ext/bpf/capture/inspect.bpf.c, which see what no system call shows."""

import ctypes
import os
import struct
import time
from importlib.resources import files
from typing import NamedTuple

from warpproxy.capture.segments import Ends

_ETHERNET_BYTES = 14
# The kernel wants a whole IP header in a frame that claims one, so a question claims none.
_QUESTION = struct.Struct(f"={_ETHERNET_BYTES}xI36s")
_OPTIONS = struct.Struct(f"={_ETHERNET_BYTES}x6I")
_CLOCK_MONOTONIC_COARSE = 6


class _Handle(ctypes.c_void_p):
    """A subclass, which ctypes does not turn into an int."""


class _Run(ctypes.Structure):
    """The start of libbpf's `struct bpf_test_run_opts`."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("data_in", ctypes.c_char_p),
        ("data_out", ctypes.c_void_p),
        ("data_size_in", ctypes.c_uint32),
        ("data_size_out", ctypes.c_uint32),
        ("context", ctypes.c_uint8 * 24),
        ("result", ctypes.c_uint32),
    )


class SocketOptions(NamedTuple):
    """What an application has set. Zero stands for the host's default."""

    user_timeout_ms: int
    has_keepalive: bool
    keepalive_idle_s: int
    keepalive_interval_s: int
    keepalive_probes: int
    #: It named a port in bind().
    has_bound_port: bool


class Inspector:
    """Raises OSError without libbpf, BTF, CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN."""

    def __init__(self) -> None:
        library = self._library = ctypes.CDLL("libbpf.so.1", use_errno=True)
        library.bpf_object__open_mem.restype = _Handle
        library.bpf_object__find_program_by_name.restype = _Handle
        if not os.environ.get("WARPPROXY_DEBUG_BPF"):
            library.libbpf_set_print(None)
        image = (files(__package__) / "inspect.bpf.o").read_bytes()
        self._object = library.bpf_object__open_mem(image, ctypes.c_size_t(len(image)), None)
        if not self._object or library.bpf_object__load(self._object):
            code = ctypes.get_errno()
            self.close()
            raise OSError(code, os.strerror(code))
        self.read_options_fd, self.receive_frame_fd = (
            library.bpf_program__fd(library.bpf_object__find_program_by_name(self._object, name))
            for name in (b"read_options", b"receive_frame")
        )
        self._jiffy_s = time.clock_getres(_CLOCK_MONOTONIC_COARSE)
        self._answer = ctypes.create_string_buffer(512)

    def options(self, sent: Ends) -> SocketOptions | None:
        """Of the connection in this namespace that sends such packets, if there is one."""
        ports = struct.pack("!HH", sent.destination_port, sent.source_port)
        question = _QUESTION.pack(sent.version == 6, sent.destination + sent.source + ports)
        if not self._run(self.read_options_fd, question):
            return None
        timeout_ms, keepalive, idle, interval, probes, bound = _OPTIONS.unpack_from(self._answer)
        idle_s, interval_s = round(idle * self._jiffy_s), round(interval * self._jiffy_s)
        return SocketOptions(timeout_ms, bool(keepalive), idle_s, interval_s, probes, bool(bound))

    def receive(self, frame: bytes, device: int) -> bool:
        """Have an Ethernet frame arrive at an interface, as if from the wire."""
        return self._run(self.receive_frame_fd, frame + struct.pack("=I", device))

    def _run(self, program: int, packet: bytes) -> bool:
        answer = self._answer
        run = _Run(ctypes.sizeof(_Run), packet, ctypes.addressof(answer), len(packet), len(answer))
        return (
            not self._library.bpf_prog_test_run_opts(program, ctypes.byref(run)) and run.result == 1
        )

    def close(self) -> None:
        self._library.bpf_object__close(self._object)
