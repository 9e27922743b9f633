"""Random socket behaviour on random hosts. What the ends see must not depend on the proxy."""

import contextlib
import errno
import random
import socket
import time

from support.capture import Network, captured, chain, reset, send_bulk, wait_for_quiet

CONNECTIONS = 5
_ESTABLISHED = "ct state established,related accept"
_NEIGHBOURS = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
_TCP = socket.IPPROTO_TCP
_OPTIONS = (
    (_TCP, socket.TCP_NODELAY, 1),
    (_TCP, socket.TCP_USER_TIMEOUT, 30_000),
    (_TCP, socket.TCP_MAXSEG, 500),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.SOL_SOCKET, socket.SO_RCVBUF, 32768),
    (socket.IPPROTO_IP, socket.IP_TOS, 0x48),
    (socket.IPPROTO_IP, socket.IP_TTL, 3),
)


def _stateful(host):
    opening = "tcp flags syn accept"
    chain(host, "input", _NEIGHBOURS, "iif lo accept", _ESTABLISHED, opening, "drop")
    chain(host, "forward", "iifname lan0 accept", _ESTABLISHED, "drop")


def _multi_wan(host):
    main_table = "meta mark & 0x3f00 == 0 meta mark set meta mark | 0x3f00"
    chain(host, "prerouting", "iifname lan0 meta mark set meta mark | 0x3f00", priority=-151)
    chain(host, "output", "meta mark != 0 " + main_table, priority=-151, kind="route")


def _connmark(host):
    chain(host, "prerouting", "meta mark set ct mark", priority=-152)
    chain(host, "output", "meta mark set ct mark", priority=-152, kind="route")


def _calico(host):
    for hook, kind in (("prerouting", "filter"), ("output", "route")):
        chain(host, hook, "meta mark set meta mark & 0x0000ffff", priority=-149, kind=kind)


def _rule(hook, text, priority, kind="filter"):
    return lambda host: chain(host, hook, text, priority=priority, kind=kind)


#: With these, connections must still be captured.
HARMLESS = {
    "stateful firewall": _stateful,
    "multi-WAN marks": _multi_wan,
    "connmark": _connmark,
    "Calico's mask": _calico,
    "masquerade": _rule("postrouting", "oifname wan0 masquerade", 100, "nat"),
    "MSS clamp": _rule("forward", "tcp flags syn tcp option maxseg size set 1200", -150),
    "reverse path": _rule("prerouting", "meta l4proto tcp fib saddr . iif oif missing drop", 10),
    "another proxy's divert": _rule("prerouting", "socket transparent 1 meta mark set 1", -148),
}
#: With these, they may go direct.
HOSTILE = {
    "anti-spoofing": _rule("prerouting", "iif lo fib saddr type != local drop", -300),
    "Tailscale's input": _rule("input", "iif lo fib saddr type != local drop", 1),
    "Tailscale's mark": _rule("forward", "meta mark set meta mark | 0x40000", 1),
    "no output for others": _rule("output", "meta l4proto tcp fib saddr type != local drop", 1),
}


class Twins(contextlib.ExitStack):
    """Two like networks, of which one has a proxy."""

    def __init__(self, new_namespace, start_proxy, place):
        super().__init__()
        self.place = place
        self.plain, self.proxied = (
            self.enter_context(Network(new_namespace, start_proxy)) for _ in range(2)
        )
        self.proxy = self.proxied.start(place)

    def compare(self, seed):
        """At most 200 seeds, since each has its own addresses and so its own bypasses."""
        draw = random.Random(f"{self.place} {seed}")
        names = draw.sample(sorted(HARMLESS), draw.randint(0, 4))
        is_hostile = seed % 3 == 2
        names += draw.sample(sorted(HOSTILE), int(is_hostile))
        before = captured(self.proxy)
        direct, proxied = (
            _play(network, self.place, seed, names) for network in (self.plain, self.proxied)
        )
        assert proxied == direct, f"seed {seed} with {names}"
        assert is_hostile or captured(self.proxy) > before, f"seed {seed} with {names}"


def _play(network, place, seed, names):
    host, number = network.host_of(place), 10 + seed
    addresses = [
        (f"10.1.0.{number}", f"10.2.0.{number}"),
        (f"fd00:1::{number}", f"fd00:2::{number}"),
    ]
    for index, end in enumerate((network.client, network.server)):
        v4, v6 = (pair[index] for pair in addresses)
        end.ip(f"address add {v4}/24 dev eth0", f"address add {v6}/64 dev eth0 nodad")
    host.run("nft flush ruleset")
    for name in names:
        (HARMLESS | HOSTILE)[name](host)
    draw = random.Random(seed)
    with network:
        return [
            list(_connection(network, place, draw, *draw.choice(addresses), is_plain=not index))
            for index in range(CONNECTIONS)
        ]


def _connection(network, place, draw, source, target, is_plain):
    """Yields what the ends see. A plain one is sure to be fit for capture."""
    client, listener = (
        network.socket(network.client, source),
        network.socket(network.server, target),
    )
    for sock in (client, listener):
        for option in draw.sample(_OPTIONS, draw.randint(0, 3)):
            sock.setsockopt(*option)
    port = (
        0 if is_plain else draw.choice([0, 0, draw.randint(600, 1023), draw.randint(40000, 50000)])
    )
    client.bind((source, port))
    listener.bind((target, draw.randint(2000, 9000)))
    if is_plain or draw.random() < 0.85:
        listener.listen()
    started_s = time.monotonic()
    error = client.connect_ex(listener.getsockname())
    yield errno.errorcode.get(error), time.monotonic() - started_s < 3.5
    if error:
        return
    server = network.enter_context(listener.accept()[0])
    server.settimeout(10)
    yield server.getpeername()[0]
    # The documented difference: a sidecar keeps a remote client's port only if it is privileged.
    if port and (place != "inbound" or port < 1024):
        yield server.getpeername()[1]
    yield from _converse(network, place, draw, client, server)


def _converse(network, place, draw, client, server):
    for step in draw.choices(["send", "pause", "flush"], [6, 1, 1], k=draw.randint(0, 5)):
        pair = draw.sample([client, server], 2)
        if step == "pause":
            time.sleep(draw.uniform(0, 0.1))
        elif step == "flush":
            wait_for_quiet(network, server.getsockname()[1])
            network.host_of(place).run("conntrack -F")
            # A stateful firewall lets only its own side take a connection up again.
            pair = (server, client) if place == "inbound" else (client, server)
        send_bulk(*pair, draw.choice([1, 1000, 200_000]))
    first, second = draw.sample([client, server], 2)
    if draw.random() < 0.5:
        first.shutdown(socket.SHUT_WR)
        yield _read(second)
        send_bulk(second, first, draw.choice([1, 200_000]))
        first, second = second, first
    draw.choice([reset, socket.socket.close])(first)
    yield _read(second)


def _read(sock):
    try:
        return sock.recv(1)
    except OSError as error:
        return type(error).__name__
