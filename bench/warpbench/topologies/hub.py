"""The topology `hub`: many sites -- a carrier's NAT -- one hub, on plain veth pairs.

The hub is a real proxy. The sites share one private and one public address, and each has a key.
"""

import secrets

from warpbench.namespaces import Namespace, connect
from warpbench.topologies.network import Network
from warpproxy.config.pair_keys import PairKey

PUBLIC_ADDRESS = "10.9.0.1"


class Hub(Network):
    def build(self) -> None:
        inside, carrier, hub = (self.resources.enter_context(Namespace()) for _ in range(3))
        self.client, self.carrier, self.server = inside, carrier, hub
        connect(inside, "192.168.0.2/24", carrier, "192.168.0.1/24")
        connect(carrier, "10.3.0.1/24", hub, f"{self.address()}/24", ("uplink", "wan0"))
        for host, router in (inside, "192.168.0.1"), (hub, "10.3.0.1"):
            host.ip(f"route add default via {router}")
        for router_host in (carrier, hub):
            router_host.sysctl({"net.ipv4.ip_forward": 1})
        self.translate_to(PUBLIC_ADDRESS)
        self.keys = [PairKey(secrets.token_bytes(32)) for _ in range(self.scenario.connections)]
        key_file = self.directory / "keys"
        key_file.write_text("".join(f"{k.secret.hex()} s{n}\n" for n, k in enumerate(self.keys)))
        self.add_proxy(hub, "--gateway", "wan0", "--pair", "any", "--pair-key-file", str(key_file))

    def address(self, peer: int = 0) -> str:
        return "10.3.0.2"

    def translate_to(self, address: str) -> None:
        rules = f"""table ip nat {{}}\ndelete table ip nat
        table ip nat {{ chain c {{ type nat hook postrouting priority 100;
            oifname uplink snat to {address} fully-random; }}; }}"""
        self.carrier.run("nft -f -", stdin=rules)
