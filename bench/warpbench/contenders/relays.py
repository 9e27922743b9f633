"""HAProxy and nginx as contenders, in the place of the proxy at `near`."""

import os
from pathlib import Path

from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, find_program, wait_for
from warpbench.scenario import Scenario
from warpbench.testbed import SITE_ADDRESS
from warpbench.trial import Trial
from warpbench.workloads.plan import FIRST_PORT
from warpproxy.config.relay import RelayConfig

PROGRAMS = {"haproxy": ("-db", "-f"), "nginx": ("-e", "stderr", "-c")}
PIPE_VARIABLE = "WARPPROXY_RELAY_PIPE_BYTES"
_FRONT = f"{SITE_ADDRESS}:{FIRST_PORT}"
# What a limit of 20,000 descriptors allows, with some to spare.
_MOST_FLOWS = 9100
_DIVERSION = f"""table ip diversion {{
    chain prerouting {{
        type filter hook prerouting priority -150
        meta l4proto tcp socket transparent 1 meta mark set 1 accept
        iifname lan0 tcp dport {FIRST_PORT} tproxy to {_FRONT} meta mark set 1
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


def carries(name: str, scenario: Scenario) -> bool:
    """Both forward one port. In the place of a gateway, HAProxy is a transparent proxy."""
    modes = ("forward", "gateway") if name == "haproxy" else ("forward",)
    return scenario.wire and any(scenario.proxies == {"near": mode} for mode in modes)


def start(trial: Trial, site: Namespace, server_address: str, directory: Path) -> int:
    """Returns its process id. It ends with the site, and uses CUBIC as the hosts do."""
    name, is_transparent = trial.contender.name, trial.scenario.proxies["near"] == "gateway"
    subnets = "10.200.0.0/24 dev lan0", "10.201.0.0/24 dev wan0"
    site.ip(*(f"route replace {subnet} congctl cubic" for subnet in subnets))
    if is_transparent:
        site.run("nft -f -", stdin=_DIVERSION)
        site.ip(
            "rule add fwmark 1 lookup 1", "route add local default dev lo table 1 congctl cubic"
        )
    module = Path(find_program("nginx") or "/").parent.parent / "lib/nginx/modules"
    module /= "ngx_stream_module.so"
    config, log = directory / "config", directory / "log"
    config.write_text(
        (_NGINX if name == "nginx" else _HAPROXY).format(
            cores=len(os.sched_getaffinity(0)),
            flows=_MOST_FLOWS,
            connections=2 * _MOST_FLOWS,
            pipe_bytes=trial.proxy_environment.get(PIPE_VARIABLE, RelayConfig().pipe_bytes),
            front=_FRONT,
            back=f"{server_address}:{FIRST_PORT}",
            binding="transparent" if is_transparent else "",
            source="source 0.0.0.0 usesrc clientip" if is_transparent else "",
            directory=directory,
            load_module=f"load_module {module};" if module.exists() else "",
        )
    )
    with log.open("w") as output:
        words = [name, *PROGRAMS[name], str(config)]
        process = site.spawn(words, stdout=output, stderr=output, process_group=0)
    wait_for(lambda: process.poll() is not None or site.run("ss -Hltn"), name)
    if process.poll() is not None:
        raise BenchError(f"{name} did not start: {' '.join(log.read_text().split())}")
    return process.pid
