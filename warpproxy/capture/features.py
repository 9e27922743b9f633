"""Asks the kernel for each thing that the rules use. Its version would not tell."""

from warpproxy.capture.nftables import NftablesError, shared_nftables
from warpproxy.capture.table import tables

_PREROUTING = "filter hook prerouting priority 0"
#: By the name of the kernel's option: a kind of chain, and a rule that needs it.
_PROBES = {
    "NFT_SOCKET": ("filter hook output priority 0", "socket mark 1 socket wildcard 1"),
    "NFT_TPROXY": (_PREROUTING, "meta l4proto 6 tproxy ip to 127.0.0.1:1"),
    "NFT_CT": (_PREROUTING, "ct state new"),
    "NF_CONNTRACK_ZONES": (_PREROUTING, "ct zone set 1"),
    "NF_CONNTRACK_LABELS": (_PREROUTING, "ct label set 1"),
    "NFT_NAT": ("nat hook output priority 0", "meta l4proto 6 dnat ip to ip daddr"),
    "NFT_LOG and NETFILTER_NETLINK_LOG": (_PREROUTING, "log group 1"),
    "NFT_LIMIT": (_PREROUTING, "limit rate 1/second"),
    "XFRM": (_PREROUTING, "meta ipsec exists"),
}


def missing() -> list[str]:
    """Raises NftablesError if not even an empty table can be had."""
    tables()  # Without the privilege this fails quietly, where the library would print.
    _try("")
    found = []
    for feature, (kind, rule) in _PROBES.items():
        try:
            _try(f"chain probe {{\ntype {kind};\n{rule}\n}}")
        except NftablesError:
            found.append(feature)
    return found


def _try(body: str) -> None:
    shared_nftables().check(f"table inet warpproxy_probe {{\nflags owner\n{body}\n}}\n")
