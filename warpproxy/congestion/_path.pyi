from ipaddress import IPv4Address, IPv6Address

class Path:
    id: int
    peer: bytes
    address: IPv4Address | IPv6Address
    def __init__(
        self, path_id: int, peer: bytes, now_s: float, steers: bool, forced: int
    ) -> None: ...
