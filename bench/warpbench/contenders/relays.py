"""Each relay in a network of its own: client -- site -- server, on plain veth pairs."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, connect, find_program
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import tune
from warpproxy.config.relay import RelayConfig

FRONT = ("10.210.0.1", 8000)
BACK = ("10.211.0.2", 8000)
FORWARD = f"{FRONT[0]}:{FRONT[1]}={BACK[0]}:{BACK[1]}"
#: What a limit of 20,000 descriptors allows, with some to spare.
MAX_FLOWS = 9100
OURS = "warpproxy"
#: warpproxy again, capturing where the others forward a port.
GATEWAY = "gateway"
#: A router, and no relay.
DIRECT = "direct"
#: The gateway, told to leave everything alone.
BYPASS = "bypass"
#: HAProxy as a transparent proxy, which is the gateway's like.
TPROXY = "tproxy"
PEERS = ("haproxy", "nginx")
#: These route, all behind the same stateful firewall.
ROUTERS = (GATEWAY, TPROXY, BYPASS, DIRECT)

_FIREWALL = """table inet firewall {
    chain input {
        type filter hook input priority 0; policy drop
        iif lo accept; ct state established,related accept; iifname lan0 accept
    }
    chain forward {
        type filter hook forward priority 0; policy drop
        ct state established,related accept; iifname lan0 accept
    }
}"""
_DIVERSION = f"""table ip diversion {{
    chain prerouting {{
        type filter hook prerouting priority -150
        meta l4proto tcp socket transparent 1 meta mark set 1 accept
        iifname lan0 tcp dport {BACK[1]} tproxy to {FRONT[0]}:{FRONT[1]} meta mark set 1
    }}
}}"""

_HAPROXY = """\
global
    nbthread {cores}
    maxconn {flows}
    maxpipes 256
    tune.pipesize {pipe_bytes}
defaults
    mode tcp
    option splice-request
    option splice-response
    timeout connect 30s
    timeout client 1h
    timeout server 1h
listen relay
    bind {front} {binding}
    server only {back} {source}
"""
_NGINX = """\
{load_module}
daemon off;
user root;
pid {directory}/nginx.pid;
worker_processes {cores};
events {{ worker_connections {connections}; }}
stream {{
    server {{
        listen {front} reuseport backlog=4096;
        proxy_pass {back};
        proxy_half_close on;
        proxy_buffer_size 256k;
    }}
}}
"""


@dataclass(frozen=True)
class Options:
    congestion: str = "warp"
    pipe_bytes: int = RelayConfig().pipe_bytes
    proxy_arguments: Sequence[str] = ()

    def start_proxy(self, site: Namespace, *front_end: str) -> ProxyProcess:
        arguments = [*front_end, "--congestion", self.congestion, "--drain-timeout", "0"]
        environment = {"WARPPROXY_RELAY_PIPE_BYTES": str(self.pipe_bytes)}
        return ProxyProcess(site, [*arguments, *self.proxy_arguments], environment)


@dataclass(frozen=True)
class Rig:
    """A running relay, and the two hosts that talk through it."""

    client: Namespace
    listener: socket.socket
    pid: int
    ready_after_s: float
    #: What the client dials.
    address: tuple[str, int] = FRONT
    gateway: ProxyProcess | None = None

    def connect(self) -> tuple[socket.socket, socket.socket]:
        with self.client.entered():
            client = socket.create_connection(self.address, 10)
        return client, self.listener.accept()[0]

    def captured_count(self) -> int:
        """A gateway lets connections past its capacity go direct, and those must not count."""
        assert self.gateway
        lines = self.gateway.get("/metrics")[1].splitlines()
        samples = dict(line.rsplit(" ", 1) for line in lines)
        return int(float(samples["warpproxy_flows_opened_total"]))


def _program_of(name: str) -> str:
    return "haproxy" if name == TPROXY else name


def version_of(name: str) -> str:
    program = find_program(_program_of(name))
    if program is None:
        raise BenchError(
            f"{name} is missing: apt-get install haproxy nginx libnginx-mod-stream, "
            "or leave it out with --relay"
        )
    done = subprocess.run([program, "-v"], capture_output=True, text=True)
    return (done.stdout + done.stderr).partition("\n")[0].partition(" - ")[0]


@contextmanager
def running(name: str, options: Options) -> Iterator[Rig]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client, site, server = (stack.enter_context(Namespace()) for _ in range(3))
        connect(client, "10.210.0.2/24", site, f"{FRONT[0]}/24", ("eth0", "lan0"))
        connect(server, f"{BACK[0]}/24", site, "10.211.0.1/24", ("eth0", "wan0"))
        for host in (client, site, server):
            tune(host)
            host.wait_for_devices()
        # CUBIC does not pace, which makes it the cheapest stock algorithm on this link.
        routes = [(client, "10.210.0.0/24 dev eth0"), (server, "10.211.0.0/24 dev eth0")]
        if name == TPROXY:
            site.run("nft -f -", stdin=_DIVERSION)
            site.ip(
                "rule add fwmark 1 lookup 1", "route add local default dev lo table 1 congctl cubic"
            )
        if name in ROUTERS:
            site.sysctl({"net.ipv4.ip_forward": 1})
            site.run("nft -f -", stdin=_FIREWALL)
            routes += [(client, f"default via {FRONT[0]}"), (server, "default via 10.211.0.1")]
        if name in (*PEERS, TPROXY):
            routes += [(site, "10.210.0.0/24 dev lan0"), (site, "10.211.0.0/24 dev wan0")]
        for host, route in routes:
            host.ip(f"route replace {route} congctl cubic")
        with server.entered():
            listener = stack.enter_context(socket.create_server(BACK, backlog=4096))
        listener.settimeout(10)

        started_s = time.monotonic()
        if name == DIRECT:
            yield Rig(client, listener, os.getpid(), 0, BACK)
        elif name in (*PEERS, TPROXY):
            pid = _start_peer(name, site, directory, options)
            address = BACK if name == TPROXY else FRONT
            yield Rig(client, listener, pid, time.monotonic() - started_s, address)
        else:
            front_end = ("--forward", FORWARD) if name == OURS else ("--gateway", "lan0")
            policy = ("--bypass", "0.0.0.0/0") if name == BYPASS else ()
            proxy = stack.enter_context(options.start_proxy(site, *front_end, *policy))
            proxy.wait_ready()
            rig = Rig(client, listener, proxy.process.pid, time.monotonic() - started_s)
            capturing = proxy if name == GATEWAY else None
            yield rig if name == OURS else replace(rig, address=BACK, gateway=capturing)


def _start_peer(name: str, site: Namespace, directory: Path, options: Options) -> int:
    module = Path(find_program("nginx") or "/").parent.parent / "lib/nginx/modules"
    module /= "ngx_stream_module.so"
    config, log = directory / "config", directory / "log"
    config.write_text(
        (_NGINX if name == "nginx" else _HAPROXY).format(
            cores=len(os.sched_getaffinity(0)),
            flows=MAX_FLOWS,
            connections=2 * MAX_FLOWS,
            pipe_bytes=options.pipe_bytes,
            front=f"{FRONT[0]}:{FRONT[1]}",
            back=f"{BACK[0]}:{BACK[1]}",
            binding="transparent" if name == TPROXY else "",
            source="source 0.0.0.0 usesrc clientip" if name == TPROXY else "",
            directory=directory,
            load_module=f"load_module {module};" if module.exists() else "",
        )
    )
    flags = ["-e", "stderr", "-c"] if name == "nginx" else ["-db", "-f"]
    with log.open("w") as output:
        process = site.spawn(
            [_program_of(name), *flags, str(config)], stdout=output, stderr=output, process_group=0
        )
    deadline_s = time.monotonic() + 30
    while not site.run("ss -Hltn"):
        if process.poll() is not None or time.monotonic() > deadline_s:
            raise BenchError(f"{name} did not start: {' '.join(log.read_text().split())}")
        time.sleep(0.01)
    return process.pid
