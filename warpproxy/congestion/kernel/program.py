"""Loads the eBPF algorithm, and owns everything that this puts in the kernel."""

import errno
import mmap
import os
import socket
from contextlib import ExitStack
from ctypes import CDLL
from importlib.resources import files
from pathlib import Path

from warpproxy.congestion.kernel import libbpf, stale
from warpproxy.congestion.kernel._board import BOARD_BYTES
from warpproxy.errors import WarpproxyError

KERNEL_TYPES = Path("/sys/kernel/btf/vmlinux")
PLACEHOLDER_NAME = b"warp_unnamed___"
# Bounds what a crash loop can leak on a kernel without links: about 3 MB each.
MOST_STALE_REGISTRATIONS = 16


class BpfUnavailableError(WarpproxyError):
    """The algorithm cannot run here. The message says why, and what would help."""


def _read_object(name: bytes) -> bytes:
    try:
        kernel_types = KERNEL_TYPES.read_bytes()
    except OSError as error:
        raise BpfUnavailableError(
            f"cannot read {KERNEL_TYPES} ({error.strerror}): use a kernel built with "
            "CONFIG_DEBUG_INFO_BTF, and mount /sys"
        ) from None
    has_hook = b"\0cwnd_event_tx_start\0" in kernel_types
    file = files(__package__) / ("warp_tx_start.bpf.o" if has_hook else "warp.bpf.o")
    try:
        return file.read_bytes().replace(PLACEHOLDER_NAME, name)
    except FileNotFoundError:
        raise BpfUnavailableError(f"{file} is missing: install warpproxy again") from None


def _refusal(error: OSError) -> BpfUnavailableError:
    if error.errno == errno.EPERM:
        return BpfUnavailableError(
            "not allowed to load eBPF: run as root, or with CAP_NET_ADMIN, CAP_BPF and CAP_PERFMON"
        )
    return BpfUnavailableError(
        f"the kernel refused the eBPF algorithm ({error.strerror}): it needs the eBPF features of "
        "Linux 6.1, and CAP_NET_ADMIN, CAP_BPF and CAP_PERFMON. WARPPROXY_DEBUG_BPF=1 shows why"
    )


def _claim_name() -> tuple[bytes, socket.socket]:
    try:
        stale.remove_stale()
        if len(stale.stale_names()) < MOST_STALE_REGISTRATIONS:
            return stale.claim_name()
    except OSError as error:
        raise BpfUnavailableError(
            f"cannot claim a name for the eBPF algorithm ({error.strerror}): "
            "mount /proc, and allow the process to bind abstract AF_UNIX sockets"
        ) from None
    raise BpfUnavailableError(
        "killed proxies have left too many eBPF algorithms registered: "
        "run `warpproxy cleanup` with CAP_SYS_ADMIN"
    )


class Program:
    """The algorithm, registered under a name of its own until `close`."""

    def __init__(self) -> None:
        try:
            library = libbpf.load()
        except (OSError, AttributeError):
            raise BpfUnavailableError(
                "libbpf 1.x is missing: install the package libbpf1"
            ) from None
        with ExitStack() as stack:
            self.name, witness = _claim_name()
            stack.enter_context(witness)
            try:
                # The second witness. It must outlast the registration at both ends.
                stack.callback(os.close, libbpf.create_named_map(self.name))
                stack.enter_context(self._register(library))
            except OSError as error:
                raise _refusal(error) from None
            self._stack = stack.pop_all()

    def _register(self, library: CDLL) -> ExitStack:
        """A link dies with the process, so that even kill -9 leaves nothing registered.

        Vendors backport links, so a version says nothing: a kernel without them refuses the flag.
        """
        try:
            return self._load(library, linked=True)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        return self._load(library, linked=False)

    def _load(self, library: CDLL, *, linked: bool) -> ExitStack:
        with ExitStack() as stack:
            self._attach(library, stack, linked=linked)
            return stack.pop_all()

    def _attach(self, library: CDLL, stack: ExitStack, *, linked: bool) -> None:
        image = _read_object(self.name)
        handle = library.bpf_object__open_mem(image, len(image), None)
        if not handle:
            raise libbpf.last_error()
        stack.callback(library.bpf_object__close, handle)
        algorithm, board, ring = (
            library.bpf_object__find_map_by_name(handle, name)
            for name in (b"warp", b"warp_board", b"warp_reports")
        )
        if linked:
            library.bpf_map__set_map_flags(algorithm, libbpf.BPF_F_LINK)
        if library.bpf_object__load(handle):
            raise libbpf.last_error()

        self.ring_fd: int = library.bpf_map__fd(ring)
        page, ring_bytes = mmap.PAGESIZE, library.bpf_map__max_entries(ring)
        self.board = stack.enter_context(mmap.mmap(library.bpf_map__fd(board), BOARD_BYTES))
        self.consumer_page = stack.enter_context(mmap.mmap(self.ring_fd, page))
        self.producer_pages = stack.enter_context(
            mmap.mmap(self.ring_fd, page + 2 * ring_bytes, prot=mmap.PROT_READ, offset=page)
        )

        attachment = library.bpf_map__attach_struct_ops(algorithm)
        if not attachment:
            raise libbpf.last_error()
        stack.callback(library.bpf_link__destroy, attachment)
        if linked and library.libbpf_minor_version() < 2:
            # This libbpf has filled the map, and does not know that a link must follow.
            stack.callback(os.close, libbpf.create_struct_ops_link(library.bpf_map__fd(algorithm)))

    def close(self) -> None:
        """Sockets that still use the algorithm keep it, under its safe law, until they close."""
        self._stack.close()
