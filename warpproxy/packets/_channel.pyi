from typing import Self, final

from warpproxy.packets._stage import Output

MAX_SESSIONS: int
MAX_NETWORKS: int

@final
class Channel:
    def __new__(cls, output: Output, seal: int, unseal: int, short_hash: int) -> Self: ...
