"""What check_gateway.py does on the arm64 machine. It prints its findings as one line of JSON."""

import ctypes
import hashlib
import json
import os
import platform
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import urlopen

TRANSFER_BYTES = 8 << 20
CONFIG = "/etc/warpproxy/warpproxy.toml"
NETWORK = """
ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
join() {
    ip netns add $1
    ip link add $2 type veth peer name eth0 netns $1
    ip address add $3.1/24 dev $2
    ip link set $2 up
    ip -n $1 address add $3.2/24 dev eth0
    ip -n $1 link set eth0 up
    ip -n $1 route add default via $3.1
}
join client eth1 10.1.0
join server eth2 10.2.0
tc qdisc add dev eth2 root netem delay 20ms 2ms loss 0.5% rate 50mbit
"""
INSTALL_DEB = "dpkg --install /mnt/*.deb"
INSTALL_WHEEL = f"""
python3 -m venv --without-pip /opt/warpproxy
pip=$(echo /usr/share/python-wheels/pip-*.whl)/pip
/opt/warpproxy/bin/python $pip install -q --no-compile --no-index -f /mnt /mnt/warpproxy-*.whl
install -Dm644 /mnt/warpproxy.toml {CONFIG}
install -m644 /mnt/warpproxy.service /etc/systemd/system/
systemctl daemon-reload
"""


def run(script):
    print("+", script.strip().splitlines()[0], flush=True)
    return subprocess.check_output(["sh", "-ec", script], text=True)


@contextmanager
def inside(namespace):
    setns = ctypes.CDLL(None).setns
    with open("/proc/self/ns/net") as own, open(f"/run/netns/{namespace}") as other:
        assert setns(other.fileno(), 0) == 0
        yield
        assert setns(own.fileno(), 0) == 0


def transfer(source, sink):
    """The digests of what was sent and of what arrived."""
    sent = os.urandom(TRANSFER_BYTES)
    with ThreadPoolExecutor() as pool, sink.makefile("rb") as arriving:
        pool.submit(source.sendall, sent)
        return [hashlib.sha256(data).hexdigest() for data in (sent, arriving.read(len(sent)))]


def ask(path):
    with urlopen(f"http://127.0.0.1:9470{path}") as answer:
        return answer.read().decode()


def hand_over():
    main_pid = "systemctl show --property MainPID --value warpproxy"
    old = int(run(main_pid))
    run("systemctl kill --kill-whom=main -s USR2 warpproxy")
    for _ in range(120):
        if os.path.exists(f"/proc/{old}"):
            time.sleep(1)
    return old, int(run(main_pid))


def try_gateway(program):
    run("systemctl start warpproxy")
    with inside("server"):
        listener = socket.create_server(("10.2.0.2", 0))
    with inside("client"):
        client = socket.create_connection(listener.getsockname(), 120)
    with listener, client, listener.accept()[0] as server:
        server.settimeout(120)
        found = {"transfers": [transfer(client, server), transfer(server, client)]}
        found["flows"] = json.loads(ask("/api/v1/flows"))["flows"]
        found["paths"] = json.loads(ask("/api/v1/paths"))["paths"]
        found["metrics"] = ask("/metrics")
        found["pids"] = hand_over()
        found["transfers"].append(transfer(client, server))
    run("systemctl stop warpproxy")
    found["filters"] = run("tc filter show dev eth1 ingress; tc filter show dev eth1 egress")
    found["replay"] = json.loads(run(f"{program} replay --json /mnt/recording-1.jsonl"))
    return found


def main():
    # No package's own scripts have run on this system.
    run("depmod; ldconfig")
    run(NETWORK)
    findings = {"machine": platform.machine(), "kernel": platform.release()}
    try:
        run(INSTALL_DEB)
        findings["deb"] = try_gateway("warpproxy")
        findings["files"] = run("dpkg --listfiles warpproxy | grep -v ^/usr/lib/warpproxy").split()
        run("dpkg --purge warpproxy")
        findings["left"] = run("find /etc /usr /var/lib -name '*warpproxy*'").split()
        run(INSTALL_WHEEL)
        findings["wheel"] = try_gateway("/opt/warpproxy/bin/warpproxy")
    finally:
        print(run("journalctl --no-pager --unit warpproxy"))
        print("findings:", json.dumps(findings), flush=True)


main()
