"""Asks several proxies for their paths, and finds out which peer is behind which of them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from warpproxy.admin.client import AdminClient
from warpproxy.diagnosis.job import Edge
from warpproxy.errors import WarpproxyError

_THREADS = 32
_MOST_PATHS = 1000
_ADDRESSES_A_REQUEST = 100
_FIGURES = (
    *("delivery_rate_bps", "backlogged_share", "link_loss_ratio", "loss_event_ratio"),
    *("reordered_share", "lowest_rtt_us", "lift_us", "jitter_us"),
    *("scatter_us", "standing_queue_us"),
)


@dataclass
class Member:
    client: AdminClient
    #: Why it could not be asked.
    problem: str | None = None
    paths: list[dict[str, Any]] = field(default_factory=list)
    #: The other members' peers that are this one's host, or its clients.
    addresses: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.addresses[0] if len(self.addresses) == 1 else str(self.client.address)


def survey(clients: Sequence[AdminClient]) -> tuple[list[Member], list[Edge]]:
    members = [Member(client) for client in clients]
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(_ask_for_paths, members))
        peers = sorted({path["peer"] for member in members for path in member.paths})
        list(threads.map(lambda member: _ask_for_addresses(member, peers), members))
    names = {address: member.name for member in members for address in member.addresses}
    edges = [
        Edge(
            member.name,
            names.get(path["peer"], path["peer"]),
            path["diagnosis"],
            path["finding"],
            **{name: path["recent"][name] for name in _FIGURES},
        )
        for member in members
        for path in member.paths
    ]
    return members, [edge for edge in edges if edge.source != edge.target]


def _ask_for_paths(member: Member) -> None:
    try:
        if member.client.get("/api/v1/status").get("passive"):
            member.problem = f"the proxy at {member.client.address} only watches: ask it alone"
            return
        paths = member.client.get("/api/v1/paths", limit=_MOST_PATHS)["paths"]
        member.paths = [
            path for path in paths if not path["inside"] and path["diagnosis"] != "idle"
        ]
    except WarpproxyError as error:
        member.problem = str(error)
    except (KeyError, TypeError):
        member.problem = f"the proxy at {member.client.address} is an older release: upgrade it"


def _ask_for_addresses(member: Member, peers: Sequence[str]) -> None:
    for start in range(0, 0 if member.problem else len(peers), _ADDRESSES_A_REQUEST):
        addresses = ",".join(peers[start : start + _ADDRESSES_A_REQUEST])
        try:
            member.addresses += member.client.get("/api/v1/ours", addresses=addresses)["ours"]
        except WarpproxyError as error:
            member.problem = str(error)
            return
