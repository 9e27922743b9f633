"""Tunnels by programs that are not ours: between two routers, or two hosts' inner addresses."""

import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, wait_for

NEAR_INNER, FAR_INNER = "10.210.0.2", "10.210.0.1"
_WIREGUARD_PORT = 51820


@dataclass(frozen=True)
class Ends:
    near: Namespace
    near_address: str
    far: Namespace
    far_address: str
    directory: Path


@dataclass(frozen=True)
class TunnelEnd:
    router: Namespace
    address: str
    lan: str


def vxlan(one: TunnelEnd, other: TunnelEnd) -> None:
    for local, remote, here, there in ((one, other, 1, 2), (other, one, 2, 1)):
        local.router.ip(
            f"link add vx0 mtu 1450 type vxlan id 7 dstport 4789 "
            f"local {local.address} remote {remote.address}",
            f"address add 10.209.0.{here}/24 dev vx0",
            "link set vx0 up",
            f"route replace {remote.lan} via 10.209.0.{there}",
        )


def ipsec(one: TunnelEnd, other: TunnelEnd) -> None:
    """ESP in tunnel mode with AES-GCM, under policies as strongSwan installs them."""
    key = secrets.token_hex(20)
    for source, target, spi in ((one, other, 0x101), (other, one, 0x102)):
        outer = f"src {source.address} dst {target.address} proto esp"
        # The salt, the key's last bytes, must differ between the directions.
        cipher = f"aead rfc4106(gcm(aes)) 0x{key[:-4]}{spi:04x} 128"
        state = f"xfrm state add {outer} spi {spi} mode tunnel {cipher} flag af-unspec"
        policy = (
            f"xfrm policy add src {source.lan} dst {target.lan} dir {{}} tmpl {outer} mode tunnel"
        )
        try:
            source.router.ip(state, policy.format("out"))
            target.router.ip(state, policy.format("in"), policy.format("fwd"))
        except BenchError as error:
            raise BenchError(
                f"this needs a kernel with ESP, as in scripts/guest.sh ({error})"
            ) from None


def spawn_quietly(host: Namespace, command: str) -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return host.spawn(command, stdin=quiet, stdout=quiet, stderr=quiet)


def wireguard(ends: Ends) -> None:
    hosts = ends.near, ends.far
    private = [ends.near.run("wg genkey") for _ in hosts]
    public = [ends.near.run("wg pubkey", stdin=key).strip() for key in private]
    peers = (public[1], ends.far_address), (public[0], ends.near_address)
    for host, key, inner, (peer, peer_address) in zip(
        hosts, private, (NEAR_INNER, FAR_INNER), peers, strict=True
    ):
        # Its control socket is a file, which all namespaces share.
        name = f"wg{secrets.token_hex(6)}"
        spawn_quietly(host, f"wireguard-go --foreground {name}")
        wait_for(Path(f"/var/run/wireguard/{name}.sock").exists, "wireguard-go")
        (key_file := ends.directory / name).write_text(key)
        host.run(
            f"wg set {name} private-key {key_file} listen-port {_WIREGUARD_PORT} peer {peer} "
            f"endpoint {peer_address}:{_WIREGUARD_PORT} allowed-ips 10.210.0.0/24"
        )
        host.ip(f"address add {inner}/24 dev {name}", f"link set {name} up")


def esp(ends: Ends) -> None:
    """The kernel's own, in tunnel mode."""
    ends.near.ip(f"address add {NEAR_INNER} dev lo")
    ends.far.ip(f"address add {FAR_INNER} dev lo")
    for host, inner, other in (ends.near, NEAR_INNER, FAR_INNER), (ends.far, FAR_INNER, NEAR_INNER):
        host.ip(f"route add {other} {host.run('ip route show default')[8:].strip()} src {inner}")
    ipsec(
        TunnelEnd(ends.near, ends.near_address, NEAR_INNER),
        TunnelEnd(ends.far, ends.far_address, FAR_INNER),
    )


def gtp(ends: Ends) -> None:
    """sgsnemu asks osmo-ggsn for a context, whose first address is NEAR_INNER."""
    (config := ends.directory / "ggsn.cfg").write_text(
        f"ggsn bench\n gtp state-dir {ends.directory}\n gtp bind-ip {ends.far_address}\n"
        " apn internet\n  gtpu-mode tun\n  tun-device ggsn0\n  type-support v4\n"
        f"  ip prefix dynamic 10.210.0.0/24\n  ip ifconfig {FAR_INNER}/24\n  no shutdown\n"
        " default-apn internet\n no shutdown ggsn\n"
    )
    spawn_quietly(ends.far, f"osmo-ggsn -c {config}")
    ends.far.wait_for_listener(2152, "osmo-ggsn")
    spawn_quietly(
        ends.near,
        f"sgsnemu --listen {ends.near_address} --remote {ends.far_address} --createif "
        f"--tun-device sgsn0 --statedir {ends.directory} --pidfile {ends.directory}/sgsnemu.pid",
    )
    wait_for(lambda: NEAR_INNER in ends.near.run("ip address"), "sgsnemu")
    ends.near.ip("link set sgsn0 mtu 1460", f"route replace {FAR_INNER} dev sgsn0")
    ends.far.ip("link set ggsn0 mtu 1460")


BETWEEN_ROUTERS = {"vxlan": vxlan, "ipsec": ipsec}
BETWEEN_HOSTS = {"wireguard": wireguard, "esp": esp, "gtp": gtp}
