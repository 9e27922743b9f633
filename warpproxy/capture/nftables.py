"""The system's libnftables, in this process.

The `nft` program would not do: a table with the owner flag lasts only as long as the netlink
socket that made it.
"""

import ctypes
import functools
import json
import socket
import threading
from typing import Any

from warpproxy.capture.netlink import NETLINK_NETFILTER
from warpproxy.errors import WarpproxyError

NEEDS_NET_ADMIN = "nftables needs CAP_NET_ADMIN: run as root, or grant it"

_OUTPUT_JSON = 1 << 4
# The library waits with select(), which aborts on a descriptor from here on.
_FD_SETSIZE = 1024


class NftablesError(WarpproxyError):
    """The kernel or the library refused a script. None of it was applied."""


class Nftables:
    """Runs scripts, each as one transaction. Threads take turns."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL("libnftables.so.1")
        except OSError:
            raise NftablesError("libnftables is missing: install the nftables package") from None
        _check_netlink()
        context = ctypes.c_void_p
        library.nft_ctx_new.restype = context
        library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._library = library
        self._turn = threading.RLock()
        self._context = context(library.nft_ctx_new(0))
        library.nft_ctx_buffer_output(self._context)
        library.nft_ctx_buffer_error(self._context)

    def run(self, script: str) -> None:
        self._execute(script, 0)

    def check(self, script: str) -> None:
        """Has the kernel try a script, and then abandon it."""
        with self._turn:
            self._library.nft_ctx_set_dry_run(self._context, True)
            try:
                self.run(script)
            finally:
                self._library.nft_ctx_set_dry_run(self._context, False)

    def listing(self, command: str) -> list[dict[str, Any]]:
        """What a `list` command shows: entries such as {"rule": ...}."""
        lines = self._execute(command, _OUTPUT_JSON).splitlines()
        try:
            # The library prints remarks, such as those on iptables' rules, around the document.
            document = next(line for line in reversed(lines) if '{"nftables"' in line)
            entries: list[dict[str, Any]] = json.loads(document[document.index("{") :])["nftables"]
        except (StopIteration, ValueError):
            raise NftablesError(f"cannot read the answer to `nft {command}`: try again") from None
        return entries

    def _execute(self, script: str, output_flags: int) -> str:
        library, context = self._library, self._context
        with self._turn:
            library.nft_ctx_output_set_flags(context, output_flags)
            failed = library.nft_run_cmd_from_buffer(context, script.encode())
            output: bytes = library.nft_ctx_get_output_buffer(context)
            complaint: bytes = library.nft_ctx_get_error_buffer(context)
        if failed:
            raise NftablesError(_explain(complaint.decode(errors="replace")))
        return output.decode(errors="replace")


@functools.cache
def shared_nftables() -> Nftables:
    """The process's one connection. It is never closed, since that would take its tables along."""
    return Nftables()


def _check_netlink() -> None:
    """The library calls exit() if it cannot open its socket, so try first."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as probe:
            descriptor = probe.fileno()
    except OSError as error:
        raise NftablesError(
            f"netfilter is out of reach ({error.strerror}): use a kernel with nf_tables, "
            "and allow AF_NETLINK sockets"
        ) from None
    if descriptor >= _FD_SETSIZE - 8:
        raise NftablesError("libnftables needs one of the first 1024 descriptors: restart afresh")


def _explain(complaint: str) -> str:
    lines = [line.strip() for line in complaint.splitlines() if line.strip(" \t^~")]
    if "Operation not permitted" in complaint:
        return NEEDS_NET_ADMIN
    cause = lines[0].rpartition("Error: ")[2] if lines else "no reason given"
    where = f" in `{lines[1][:120]}`" if len(lines) > 1 else ""
    return (
        f"nftables refused our rules ({cause}{where}): "
        "use nftables 1.0.6 or later, and see `warpproxy doctor`"
    )
